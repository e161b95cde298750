"""The settings that choose a tree, and the table of built-in trees."""

import pkgutil
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from inspect import signature
from typing import Any

from ..errors import DDTreeError, whole_number
from ..tree import DEFAULT_BUDGET, MAX_BUDGET
from .adaptive import Adaptive, AdaptiveHead
from .base import Builder
from .best_first import BestFirst
from .fixed import Fixed
from .user import UserBuilder

# Each is called with `depth`, `budget` and `width`, as a user's class is. `adaptive` also takes `head`.
BUILT_IN: dict[str, Callable[..., Builder]] = {
    "chain": BestFirst.chain,
    "fixed": Fixed.make,
    "ddtree": BestFirst.make,
    "adaptive": Adaptive.make,
}
TREES = tuple(BUILT_IN)
IMPORT_PATH = re.compile(r"\w+(\.\w+)*[.:]\w+(\.\w+)*")


@dataclass(frozen=True)
class TreeSpec:
    """Which tree, and how large. A size of None is the tree's or the drafter's own.

    Making one imports nothing, so it may hold a name from a stored file. `factory` and `builder` import a
    user's class, and are only for a name that the user has given.
    """

    name: str = "adaptive"  # one of TREES, or the import path of a user's class
    budget: int | None = None  # drafted nodes, without the root
    width: int | Sequence[int] | None = None  # the most children of a node; `fixed` takes one per depth
    block_size: int | None = None  # rows of the drafter's block
    instance: Builder | None = None  # a builder that the user has made; see `of`
    options: Mapping[str, Any] = field(default_factory=dict, hash=False)  # further keywords of a user's class

    def __post_init__(self) -> None:
        is_path = isinstance(self.name, str) and IMPORT_PATH.fullmatch(self.name)
        if self.instance is None and self.name not in TREES and not is_path:
            raise DDTreeError(
                f"unknown tree {self.name!r}; choose from {', '.join(TREES)}, "
                "or give the import path of a builder class, such as my_trees.Entropy"
            )
        if self.instance is not None and self.width is not None:
            raise DDTreeError(f"tree {self.name} is a builder object with its own width; leave `width` out")
        if not isinstance(self.options, Mapping):
            raise DDTreeError(f"a tree's options are names and values, not {self.options!r}")
        if self.options and (self.name in TREES or self.instance is not None):
            raise DDTreeError(f"options are for a builder class of your own, and {self.name} takes none")
        # The class is frozen, so the checked values are stored through `object`.
        if self.budget is not None:
            object.__setattr__(self, "budget", whole_number("budget", self.budget, 0, MAX_BUDGET))
        if self.width is not None:
            object.__setattr__(self, "width", self._checked_width())
        if self.block_size is not None:
            object.__setattr__(self, "block_size", whole_number("block_size", self.block_size, 1, MAX_BUDGET))

    @classmethod
    def of(
        cls,
        tree: "str | Builder | TreeSpec",
        budget: int | None = None,
        width: int | Sequence[int] | None = None,
        block_size: int | None = None,
    ) -> "TreeSpec":
        """From the API's `tree` argument, which may also be a builder object or a whole spec."""
        if isinstance(tree, TreeSpec):
            if (budget, width, block_size) != (None, None, None):
                raise DDTreeError("a TreeSpec holds its own budget, width and block_size")
            return tree
        if isinstance(tree, type):
            raise DDTreeError(f"tree {tree.__name__} is a class; give an instance of it, or its import path")
        if not callable(tree):
            return cls(tree, budget, width, block_size)
        name = tree.name if isinstance(tree, UserBuilder) else type(tree).__name__
        return cls(name, budget, width, block_size, instance=tree)

    @property
    def is_adaptive(self) -> bool:
        """Whether it takes a fitted head, and can choose its budget by cost."""
        return self.instance is None and self.name == "adaptive"

    @property
    def is_built_in(self) -> bool:
        """Built-in builders never wait for the device, so they can always be captured in a CUDA graph."""
        return self.instance is None and self.name in BUILT_IN

    def factory(self) -> Callable[..., Builder]:
        """What makes the builder. Calling this early refuses a wrong import path before any model loads."""
        if (instance := self.instance) is not None:
            return lambda depth, budget, width: instance
        if self.name in BUILT_IN:
            return BUILT_IN[self.name]
        try:
            factory: Callable[..., Builder] = pkgutil.resolve_name(self.name)
        except (ImportError, AttributeError, ValueError, SyntaxError) as error:
            raise DDTreeError(f"can't import tree {self.name}: {error}") from error
        try:
            signature(factory).bind(depth=1, budget=1, width=1, **self.options)
        except (TypeError, ValueError) as error:
            raise DDTreeError(
                f"tree {self.name} must be a class that takes depth, budget and width, and then its "
                f"options: {error}"
            ) from error
        return factory

    def builder(self, depth: int, head: AdaptiveHead | None = None, vocab_size: int | None = None) -> Builder:
        """The builder for lattices of `depth` positions.

        Only `adaptive` uses `head`, and is unfitted without one. `vocab_size` bounds the tokens.
        """
        factory = self.factory()
        budget = DEFAULT_BUDGET if self.budget is None else self.budget
        if self.is_adaptive:
            head = head or AdaptiveHead.unfitted(vocab_size)
            return factory(depth=depth, budget=budget, width=self.width, head=head)
        if self.is_built_in:
            return factory(depth=depth, budget=self.budget, width=self.width)
        builder = factory(depth=depth, budget=budget, width=self.width, **self.options)
        allowed = budget if self.instance is None else self.budget
        return UserBuilder(self.name, builder, allowed, vocab_size)

    def _checked_width(self) -> int | tuple[int, ...]:
        if not isinstance(self.width, Sequence) or isinstance(self.width, str):
            return whole_number("width", self.width)
        if self.name != "fixed":
            raise DDTreeError(f"only the fixed tree takes a width per depth; {self.name} takes one number")
        if not self.width:
            raise DDTreeError("width must list at least one depth")
        return tuple(whole_number("width", width) for width in self.width)
