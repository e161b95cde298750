"""Whether a server with no tree named keeps `adaptive`, whose builder is much of a small model's step."""

import statistics
import time
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import torch
from vllm.distributed import get_tp_group
from vllm.logger import init_logger

from ddtree.builders import Builder
from ddtree.costs import StepCosts
from ddtree.graphs import can_capture, capture
from ddtree.kernels.adaptive.grow_inputs import WINDOW

if TYPE_CHECKING:
    from ..drafting.speculator import TreeSpeculator
    from ..runner import TreeRunner

logger = init_logger(f"vllm.{__name__}")

# What `adaptive` adds to `ddtree`'s accept length on agents' text, near the low end of docs/adaptive.md.
GAIN = 0.08
REPEATS = 9


@torch.inference_mode()
def drop_dear_builder(runner: "TreeRunner", costs: StepCosts) -> bool:
    """Switch to `ddtree` if a lone request is faster with it, and say whether it did. All ranks call this."""
    speculator = runner.speculator
    config = speculator.config
    size = max(costs.seconds, default=0)
    if not (config.may_change_tree and config.sizing == "auto" and size):
        return False
    plain_builder = replace(config.tree, name="ddtree").builder(config.depth)
    added = _build_seconds(speculator, speculator.builder) - _build_seconds(speculator, plain_builder)
    share = get_tp_group().broadcast_object(added / costs.at(size, 1))
    if (1 + GAIN) * (1 - share) >= 1:
        return False
    logger.info(
        "The adaptive tree takes %.0f%% of a step here, and adds about %.0f%% to the accept length, "
        'so ddtree is served. "tree": "adaptive" keeps it, which pays where answers copy a lot.',
        100 * share,
        100 * GAIN,
    )
    with runner.draft_context():
        speculator.switch_to_ddtree()
    return True


def _build_seconds(speculator: "TreeSpeculator", builder: Builder) -> float:
    """For a confident draft after a long text, in a graph. Only a GPU's builders are timed."""
    if not can_capture(speculator.device):
        return 0.0
    lattice = speculator.drafted(1)
    ranks = torch.arange(lattice.logq.shape[-1], device=speculator.device, dtype=torch.float32)
    lattice = replace(lattice, logq=(0.8 * 0.2**ranks).log().expand_as(lattice.logq).contiguous())
    history = speculator.histories.first(1)
    history = replace(history, position=torch.full_like(history.position, min(history.max_position, WINDOW)))
    build = capture(partial(builder, lattice, history, speculator.kernels), speculator.device)
    seconds = []
    for _ in range(REPEATS):
        start = time.perf_counter()
        build()
        torch.accelerator.synchronize()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds)
