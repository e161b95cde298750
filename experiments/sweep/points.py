"""The settings that a sweep covers."""

from dataclasses import dataclass
from functools import cache
from itertools import product
from typing import Any

from omegaconf import DictConfig

from ddtree.analysis.recordings import DrafterFacts, Recorder
from ddtree.builders import Builder, check_tree, make_builder
from ddtree.engine import Engine, check_sizes
from ddtree.errors import DDTreeError
from ddtree.experiments.harness.setup import Models, load_head, plain

MAX_POINTS = 10_000


@dataclass(frozen=True)
class Point:
    tree: str
    budget: int | None
    width: int | list[int] | None
    facts: DrafterFacts
    builder: Builder

    def fields(self) -> dict[str, Any]:
        """`nodes` is the budget that the builder uses, which a chain caps at the block's depth."""
        asked = {"tree": self.tree, "budget": self.budget, "width": self.width}
        return asked | {"block_size": self.facts.block_size, "nodes": self.builder.budget}


def listed(cfg: DictConfig, key: str) -> list[Any]:
    """The values of a dotted key, without repeats. One value stands for a list of one."""
    group, name = key.split(".")
    values = plain(cfg[group][name])
    values = values if isinstance(values, list) else [values]
    return [value for place, value in enumerate(values) if value not in values[:place]]


def check_whole(key: str, value: Any, low: int = 1) -> None:
    if type(value) is not int or value < low:
        raise DDTreeError(f"{key} must be a whole number of at least {low}, not {value!r}")


def grid(cfg: DictConfig) -> list[tuple[Any, ...]]:
    """Every (tree, budget, width, block size), checked as far as that needs no drafter."""
    axes = {name: listed(cfg, f"sweep.{name}") for name in ("trees", "budgets", "widths", "block_sizes")}
    size = 1
    for name, values in axes.items():
        if not values:
            raise DDTreeError(f"sweep.{name} is empty")
        size *= len(values)
    if size > MAX_POINTS:
        raise DDTreeError(f"the sweep has {size} points, and the limit is {MAX_POINTS}")
    settings = list(product(*axes.values()))
    for tree, budget, width, block_size in [_configured(cfg), *settings]:
        check_tree(tree, budget, width)
        check_sizes(block_size=block_size)
    if cfg.tree.budget == 0:
        raise DDTreeError("tree.budget is the budget that is diagnosed, so it can't be 0")
    return settings


def _configured(cfg: DictConfig) -> tuple[Any, ...]:
    return cfg.tree.name, cfg.tree.budget, plain(cfg.tree.width), cfg.drafter.block_size


def make_points(cfg: DictConfig, recorder: Recorder) -> tuple[list[Point], Point]:
    """The sweep's points, and the configured one, which is diagnosed."""

    head = cache(lambda: load_head(cfg))

    def point(tree: str, budget: int | None, width: Any, block_size: int | None) -> Point:
        facts = recorder.facts(block_size)
        builder = make_builder(tree, facts.depth, budget, width, head() if tree == "adaptive" else None)
        return Point(tree, budget, width, facts, builder)

    points = [point(*setting) for setting in grid(cfg)]
    return list({str(p.fields()): p for p in points}.values()), point(*_configured(cfg))


def live_engine(models: Models, setting: Any, batch_size: int) -> Engine:
    """The engine for `Point.fields`. It gets the replayed size, where a null budget would be chosen anew."""
    if setting["tree"] == "plain":
        return models.engine("plain", batch_size=batch_size)
    options = {"budget": setting["nodes"], "width": setting["width"], "block_size": setting["block_size"]}
    return models.engine(setting["tree"], batch_size=batch_size, **options)
