"""The register of cases, and the seeded tensors that they are made of."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..layered import Layered, Scattered
from ..nodes import Nodes
from ..tree.build_ref import ancestor_mask
from .shape import CHECKED, Shape

Arguments = tuple[Any, ...]
Recipe = Callable[["Maker"], Arguments]
Changes = dict[str, Any]  # fields of a `Shape` that replace the model's

FOUR_REQUESTS: Changes = dict(contexts=(150, 3, 0, 20))  # They have every kind of row count and of path.
SPARE_ROWS = 3  # after the last request's, where requests differ in rows


@dataclass(frozen=True)
class Case:
    """One way to call a kernel."""

    recipe: Recipe
    passes: tuple[Changes, ...] = ()  # what the self-check runs: one for each variant that the launcher picks
    tolerance: float = 0.0  # if a float32 result comes of coarser products
    in_graph: bool = False  # On a GPU it is checked as a graph's replay.

    @property
    def name(self) -> str:
        return self.recipe.__name__

    def shapes(self, model: Shape = CHECKED) -> list[Shape]:
        shapes = (replace(model, **changes) for changes in self.passes or ({},))
        return [shape.with_nodes(shape.size) for shape in shapes]

    def arguments(self, shape: Shape, device: torch.device, dtype: torch.dtype) -> Arguments:
        """Fresh arguments, with the same values on every device."""
        with torch.device("cpu"):  # whatever the caller's default device
            return self.recipe(Maker(shape, device, dtype))


CASES: dict[str, list[Case]] = {}  # by field of `Kernels`, the usual call first


def case(*passes: Changes, kernel: str | None = None, **options: Any) -> Callable[[Recipe], Recipe]:
    """Register a recipe for `kernel`, by default the kernel of the recipe's own name."""

    def register(recipe: Recipe) -> Recipe:
        CASES.setdefault(kernel or recipe.__name__, []).append(Case(recipe, passes, **options))
        return recipe

    return register


class Maker:
    """Activations are views of wider tensors, as a fused projection gives them."""

    def __init__(self, shape: Shape, device: torch.device, dtype: torch.dtype) -> None:
        self.shape = shape
        self.device = device
        self.dtype = dtype
        self.batch = len(shape.contexts)
        self.generator = torch.Generator().manual_seed(0)
        size = shape.size
        counts = (size, size // 3 + 1, 0, 1) if shape.served else (size,)
        self.counts = [counts[request % len(counts)] for request in range(self.batch)]  # of rows
        self.row_count = sum(self.counts) + SPARE_ROWS * shape.served

    def normal(self, *size: int, dtype: torch.dtype | None = None) -> Tensor:
        if self.device.type == "meta":
            return torch.empty(size, device=self.device, dtype=dtype or self.dtype)
        values = torch.randn(size, generator=self.generator, dtype=torch.float32)
        return values.to(self.device, dtype or self.dtype)

    def integers(self, high: int, *size: int) -> Tensor:
        """On the CPU."""
        return torch.randint(high, size, generator=self.generator)

    def rows(self, *size: int) -> Tensor:
        """[B, N, *size], not contiguous."""
        return self.normal(self.batch, self.shape.size, 2, *size)[:, :, 1]

    def flat_rows(self, *size: int, dtype: torch.dtype | None = None) -> Tensor:
        """[R, *size], not contiguous, with NaN in the spare rows."""
        rows = self.normal(self.row_count, 2, *size, dtype=dtype)[:, 1]
        rows[sum(self.counts) :] = torch.nan
        return rows

    def layers(self, stack: Tensor) -> Layered:
        return Scattered([layer.clone() for layer in stack]) if self.shape.served else stack

    def indices(self, values: Any) -> Tensor:
        return torch.as_tensor(values).to(self.device, self.shape.index)

    @cached_property
    def tree(self) -> tuple[Tensor, Tensor]:
        """parent and depth [B, N], on the CPU."""
        size, max_depth = self.shape.size, self.shape.max_depth
        is_chain = max_depth >= size - 1
        parents, depths = [], []
        for draws in self.integers(1 << 30, self.batch, size).tolist():
            parent, depth = [-1], [0]
            for node in range(1, size):
                above = node - 1 if is_chain or draws[node] % 3 else draws[node] // 3 % node
                while depth[above] >= max_depth:
                    above = draws[node] // 3 % above
                parent.append(above)
                depth.append(depth[above] + 1)
            parents.append(parent)
            depths.append(depth)
        return torch.tensor(parents), torch.tensor(depths)

    @cached_property
    def nodes(self) -> Nodes:
        shape = self.shape
        spare = 5 * shape.served  # A server's trees are corners of larger buffers.
        parent, depth = (F.pad(column, (0, spare)).to(self.device) for column in self.tree)
        return Nodes(
            parent=parent[:, : shape.size],
            depth=depth[:, : shape.size],
            visible=ancestor_mask(parent, shape.max_depth)[:, : shape.size, : shape.size],
            context=self.indices(shape.contexts),
            max_context=max(shape.contexts),
            table=self.indices(self.table) if shape.page_size else None,
            window=shape.window,
            starts=self.indices([0, *accumulate(self.counts)]) if shape.served else None,
        )

    @cached_property
    def table(self) -> Tensor:
        """[B, pages per request], shuffled, on the CPU."""
        pages = (max(self.shape.contexts) + self.shape.size) // self.shape.page_size + 1
        return torch.randperm(self.batch * pages, generator=self.generator).view(self.batch, pages)

    def cache(self, stack: int) -> Tensor:
        """[stack, pages, G, page size, D]. A paged one is stored slot-major, with NaN past each end."""
        shape = self.shape
        if not shape.page_size:
            capacity = max(shape.contexts) + shape.size + 3
            return self.normal(stack, self.batch, shape.kv_heads, capacity, shape.dim)
        slot = torch.arange(self.table.shape[1] * shape.page_size).view(-1, shape.page_size)
        unused = torch.empty(self.table.numel(), shape.page_size, dtype=torch.bool)
        unused[self.table] = slot >= (torch.tensor(shape.contexts) + torch.tensor(self.counts))[:, None, None]
        cache = self.normal(len(unused), stack, shape.page_size, shape.kv_heads, shape.dim)
        cache.masked_fill_(unused.to(self.device)[:, None, :, None, None], torch.nan)
        return cache.permute(1, 0, 3, 2, 4)

    def accepted(self) -> tuple[Tensor, Tensor]:
        """path [B, P] to each last deepest node, and count [B]: all of it, then 2 nodes, none, 1 node."""
        path = torch.zeros(self.batch, self.shape.max_depth + 1, dtype=torch.int64)
        counts = []
        parents, depths = (column.tolist() for column in self.tree)
        for request, (parent, depth) in enumerate(zip(parents, depths, strict=True)):
            ends = [(level + 1, index) for index, level in enumerate(depth[: self.counts[request]])]
            length, node = max(ends, default=(0, -1))
            counts.append(min(length, (length, 2, 0, 1)[request % 4]))
            while node >= 0:
                path[request, depth[node]] = node
                node = parent[node]
        return path[:, : self.shape.size].to(self.device), self.indices(counts)
