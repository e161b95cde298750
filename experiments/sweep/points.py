"""The settings that a sweep covers."""

from collections.abc import Sequence
from functools import cache

from ddtree.analysis.speeds import Setting
from ddtree.analysis.sweep.prompt import Point
from ddtree.builders import TreeSpec
from ddtree.engine import Engine
from ddtree.experiments.record.models import Models, load_head
from ddtree.experiments.record.recorder import Recorder

from .settings import SweepSettings

DIAGNOSIS_WIDTH = 16  # for top-k recall, however narrow the trees are


def make_points(settings: SweepSettings, recorder: Recorder) -> tuple[list[Point], Point]:
    """The sweep's points, and the configured one, which is diagnosed."""
    head = cache(lambda: load_head(settings))

    def point(spec: TreeSpec) -> Point:
        facts = recorder.facts(spec.block_size)
        return Point(spec, facts, spec.builder(facts.depth, head() if spec.is_adaptive else None))

    diagnosed = point(settings.tree_spec)
    specs = settings.grid()
    if tokens := settings.sweep.served_chain:
        # vLLM drafts a chain with the smallest block that holds it.
        block_size = tokens + diagnosed.facts.block_size - diagnosed.facts.depth
        specs.append(TreeSpec("chain", tokens, None, block_size))
    # A block size of null and the drafter's own are the same point.
    distinct = {each.setting: each for each in map(point, specs)}
    return list(distinct.values()), diagnosed


def served_chain(settings: SweepSettings, points: Sequence[Point]) -> Setting | None:
    """The chain that the user has named, or else the longest, at the smallest block that has it."""
    chains = [point.setting for point in points if point.spec.name == "chain" and point.builder.budget]
    if tokens := settings.sweep.served_chain:
        chains = [chain for chain in chains if chain.nodes == tokens]
    return min(chains, key=lambda chain: (-chain.nodes, chain.block_size or 0), default=None)


def recorded_widths(points: Sequence[Point], diagnosed: Point) -> dict[int, int]:
    """For each block size, how many candidates its points need."""
    widths = {diagnosed.facts.block_size: DIAGNOSIS_WIDTH}
    for point in (diagnosed, *points):
        size = point.facts.block_size
        widths[size] = max(widths.get(size, 1), point.builder.width)
    return widths


def live_engine(models: Models, setting: Setting, batch_size: int) -> Engine:
    """For a setting of this run. It gets the replayed size, where a null budget would be chosen anew."""
    if setting.tree == "plain":
        return models.engine("plain", batch_size=batch_size)
    # A user's class is called as it was for replay, since it may take less than the budget that it is given.
    budget = setting.nodes if TreeSpec(setting.tree).is_built_in else setting.budget
    sizes = {"budget": budget, "width": setting.width, "block_size": setting.block_size}
    return models.engine(setting.tree, batch_size=batch_size, **sizes)
