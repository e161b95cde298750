"""`+experiment=round_work`: the launches and bytes of one round, by tree, sampling and phase."""

from contextlib import ExitStack
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

import torch
from pydantic import Field

from ddtree.analysis.report import RESULT_FORMAT
from ddtree.analysis.report.tables import Table
from ddtree.builders import Builder
from ddtree.drafters.block import BlockDrafter, BlockState
from ddtree.engine.batch import Batch, Speculation
from ddtree.experiments.harness.schema import Count, Section
from ddtree.experiments.harness.settings import Settings
from ddtree.files import write_json
from ddtree.kernels.backend import triton_kernels
from ddtree.kernels.static_report import swapped
from ddtree.sampling import SamplingParams, Stages
from ddtree.target import Target
from ddtree.tree import MAX_BUDGET

from ..random_models import SAMPLING, builders_to_compare, random_pair, real_shapes
from .counter import Counter, Work


class WorkSection(Section):
    model: str
    nodes: int = Field(ge=2, le=MAX_BUDGET + 1)
    context: Count
    requests: Count


class RoundWorkSettings(Settings):
    work: WorkSection


def run(settings: RoundWorkSettings, folder: Path) -> None:
    work = settings.work
    shapes = real_shapes(work.model)
    target, drafter = random_pair(shapes, triton_kernels(), torch.device("meta"), torch.bfloat16)
    builders = builders_to_compare(target, drafter, work.nodes - 1)
    rounds = {
        tree: {name: count_round(target, drafter, builder, params, work) for name, params in SAMPLING.items()}
        for tree, builder in builders.items()
    }
    file = folder / "round_work.json"
    write_json(file, {"format": RESULT_FORMAT, "work": work.model_dump(), "rounds": rounds})

    totals = [
        {"tree": tree, "sampling": sampling, **_columns(total)}
        for tree, by_sampling in rounds.items()
        for sampling, total in by_sampling.items()
    ]
    by_phase = rounds["ddtree"]["qwen"]["phases"]
    phases = [{"phase": name, **_columns(phase)} for name, phase in by_phase.items()]
    print(f"One round at the shapes of {work.model}\n{Table(totals).text()}")
    print(f"The phases of ddtree with Qwen's sampling\n{Table(phases).text()}")
    print(f"Results are in {file}")


@torch.no_grad()  # In inference mode, the counter would see composite operations and not what they launch.
def count_round(
    target: Target, drafter: BlockDrafter, builder: Builder | None, params: SamplingParams, work: WorkSection
) -> dict[str, Any]:
    """The `Work` of the round that the engine captures, and of its phases. No builder is plain decoding."""
    speculation = Speculation(drafter, builder, drafter.block_size) if builder else None
    batch = Batch(target, speculation, work.requests, work.context + 1, Stages.needed_by([params]))
    counter = Counter(stack.pool for stack in batch.room.pages.stacks)

    steps: list[tuple[object, str, str, str, bool]] = [
        (target, "verify", "verify", "accept", True),
        (target, "commit", "commit", "bookkeeping", True),
        (drafter, "lattice", "draft", "build", False),
        (BlockState, "draft", "draft", "build", True),
        (BlockState, "commit", "draft commit", "bookkeeping", True),
    ]
    with ExitStack() as patches:
        for owner, method, name, then, layers in steps:
            counted = counter.in_phase(name, then, layers)(getattr(owner, method))
            patches.enter_context(swapped(owner, method, counted))
        patches.enter_context(counter.counting())
        for _ in range(2):  # The first round also makes constants, which a graph would not make again.
            counter.phases.clear()
            counter.phase = "bookkeeping"
            batch.round(work.context)
    phases = {name: asdict(phase) for name, phase in counter.phases.items()}
    totals = {key.name: sum(phase[key.name] for phase in phases.values()) for key in fields(Work)}
    return totals | {"phases": phases}


def _columns(work: dict[str, Any]) -> dict[str, Any]:
    """Its figures under their keys in the file, with bytes as gigabytes."""
    launches = {key: work[key] for key in ("launches", "triton_launches")}
    return launches | {f"{key}, GB": size / 1e9 for key, size in work.items() if key.endswith("_bytes")}
