"""What a step costs in vLLM, for predicting speeds from replayed rounds."""

import warnings
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from ddtree.analysis.points import PLAIN, Point, Setting
from ddtree.analysis.prices import Cost, Load
from ddtree.analysis.statistics import Estimate
from ddtree.errors import DDTreeError
from ddtree.experiments.harness.settings import Settings
from ddtree.files import read_stored, write_stored
from ddtree.recordings.stored import digest
from ddtree.sampling import SamplingParams
from ddtree.serving.offline import launch

from .vllm_backend import engine_arguments

COST_FORMAT = 1
STOP_RULES = ("max_tokens", "min_tokens", "stop", "stop_token_ids", "ignore_eos")  # Timed steps have none.
USUAL_STEP_TOKENS = 8192


@dataclass(frozen=True)
class Timings:
    device: str | None
    costs: list[Cost]


def time_steps(
    settings: Settings,
    points: Sequence[Point],
    loads: Sequence[Load],
    params: SamplingParams,
    repeats: int,
    folder: Path,
) -> Timings:
    """The costs of plain decoding and of each point.

    Each tree and block size takes an engine of its own, whose times are saved in `folder`. Rounds need no
    plugin and times do, so a failure here costs the speeds and nothing else.
    """
    if not loads:
        return Timings(None, [])
    if settings.drafter.min_confidence:
        warnings.warn("no speed is predicted: the vLLM plugin has no drafter.min_confidence", stacklevel=1)
        return Timings(None, [])
    groups: dict[tuple[str, int | None], list[Setting]] = {}
    by_width = sorted(points, key=lambda point: point.builder.width)
    for setting in (*(point.setting for point in by_width if point.builder.budget), PLAIN):
        groups.setdefault((setting.tree, setting.block_size), []).append(setting)

    parts = []
    for group in groups.values():
        shapes = sorted({setting.shape for setting in group})
        file = folder / f"vllm-{digest([shapes, loads])}.json"
        if not file.exists():
            try:
                write_stored(file, _time_group(settings, group, loads, params, repeats), COST_FORMAT)
            except DDTreeError as error:
                warnings.warn(f"no speed is predicted, and accept lengths stand: {error}", stacklevel=1)
                return Timings(None, [])
        parts.append(read_stored(file, Timings, COST_FORMAT))

    fitting = set.intersection(*({cost.load for cost in part.costs} for part in parts))
    for requests, context in sorted(set(loads) - fitting):
        warnings.warn(
            f"no speed is predicted for {requests} requests of {context} tokens, which don't fit in vLLM's "
            "cache, its max_model_len or its max_num_batched_tokens",
            stacklevel=1,
        )
    return Timings(parts[0].device, [cost for part in parts for cost in part.costs if cost.load in fitting])


def _time_group(
    settings: Settings, group: Sequence[Setting], loads: Sequence[Load], params: SamplingParams, repeats: int
) -> Timings:
    """The settings share a tree and a block size, and the widest comes last."""
    widest = group[-1]
    sizes = sorted({setting.nodes for setting in group})
    purpose = "time plain steps" if widest is PLAIN else f"time {widest.tree} at block {widest.block_size}"
    # The plugin has graphs for a size up to the largest batch that takes it. So each size gets a batch size
    # of its own, none of them below the largest load.
    most_requests = max(requests for requests, _ in loads)
    table = [(1, most_requests, sizes[-1])]
    table += [(batch, batch, size) for batch, size in enumerate(reversed(sizes[:-1]), most_requests + 1)]
    batch = table[-1][1]
    arguments: dict[str, Any] = {"max_num_batched_tokens": max(USUAL_STEP_TOKENS, batch * (sizes[-1] + 1))}
    arguments |= engine_arguments(settings)
    arguments |= {"max_num_seqs": batch, "worker_extension_cls": "ddtree.serving.offline.timer.StepTimer"}
    if widest is not PLAIN:
        kernels = settings.target.kernels
        by_load = {"num_speculative_tokens": sizes[-1], "num_speculative_tokens_per_batch_size": table}
        arguments["speculative_config"] = speculation(settings, widest, kernels=kernels) | by_load

    llm = launch.engine(arguments, purpose)
    sampling = {name: value for name, value in asdict(params).items() if name not in STOP_RULES}
    costs = []
    for requests, context in loads:
        asked = sizes, requests, context, sampling, repeats
        with launch.failures_named(purpose):
            by_size = llm.collective_rpc("step_seconds", args=asked)[0]  # None if the load doesn't fit
        for nodes, seconds in zip(sizes, by_size or (), strict=False):
            ms = Estimate.spread([1000 * each for each in seconds])
            costs.append(Cost(requests, context, widest.tree, nodes, widest.block_size, ms))
    devices = llm.collective_rpc("device_name")
    dtype = str(llm.llm_engine.model_config.dtype).removeprefix("torch.")
    return Timings(f"vLLM {launch.installed_version()} on {len(devices)} x {devices[0]}, {dtype}", costs)


def speculation(settings: Settings, setting: Setting, **options: Any) -> dict[str, Any]:
    """The `--speculative-config` that serves a setting of this run, with further `speculator_options`."""
    sizes = {"width": setting.width, "block_size": setting.block_size}
    return settings.plugin_config(setting.nodes, setting.tree, **options, **sizes)
