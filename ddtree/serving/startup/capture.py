"""Which batches get full CUDA graphs: all that the ladder admits, within the user's capture settings.

vLLM itself would count every request at the whole budget, for the drafter's graphs too.
"""

import copy

from vllm.config import CompilationConfig, VllmConfig
from vllm.config.compilation import (
    CUDAGraphMode,
    decode_cudagraph_capture_max_tokens,
    decode_cudagraph_capture_shapes,
)
from vllm.platforms import current_platform

from ..scheduling.sizing import Ladder

GRAPH_LIMITS = "ddtree_graph_limits"  # a key of `additional_config`


def note_capture_settings(config: VllmConfig) -> None:
    """Keep the user's limits. Call before vLLM fills in its defaults, which look the same afterwards."""
    if not isinstance(config.additional_config, dict):
        return
    compilation = config.compilation_config
    row_limits = (
        compilation.max_cudagraph_capture_size,
        max(compilation.cudagraph_capture_sizes or (), default=None),
        compilation.max_decode_cudagraph_capture_tokens,
    )
    request_settings = (
        compilation.decode_cudagraph_capture_request_sizes,
        compilation.max_decode_cudagraph_capture_requests,
    )
    limits = {
        "rows": min(filter(None, row_limits), default=None),
        "sets_requests": any(setting is not None for setting in request_settings),
    }
    # A config that is resolved a second time keeps its first note.
    config.additional_config = {GRAPH_LIMITS: limits} | config.additional_config


def covering(config: VllmConfig, requests: int, rows: int) -> VllmConfig:
    """A copy of the config under which graph managers capture batches of up to `requests` and `rows`.

    The engine's own config keeps its bound, because FlashAttention 3 gives each step within it scratch
    memory for 32 splits, prefills included.
    """
    if not isinstance(config.additional_config, dict):
        return config
    limits = config.additional_config[GRAPH_LIMITS]
    compilation = copy.copy(config.compilation_config)
    if not limits["sets_requests"]:
        grid = current_platform.get_decode_cudagraph_capture_grid(requests)
        compilation.decode_cudagraph_capture_request_sizes = grid
    compilation.max_cudagraph_capture_size = min(rows, limits["rows"] or rows)
    compilation.max_decode_cudagraph_capture_tokens = None
    covered = copy.copy(config)
    covered.compilation_config = compilation
    return covered


def target_graphs(config: VllmConfig, ladder: Ladder, cache_blocks: int) -> tuple[VllmConfig, dict[int, int]]:
    """What the target's graph manager takes: a config, and the most requests by the rows of each."""
    requests_by_rows = {size + 1: most for size, most in ladder.most_requests.items()}
    if 1 in requests_by_rows:  # Plain decoding runs on vLLM's backends, whose buffers end at this bound.
        bound = config.compilation_config.max_cudagraph_capture_size
        requests_by_rows[1] = min(requests_by_rows[1], bound, cache_blocks)
    rows = max(ladder.max_rows, requests_by_rows.get(1, 0))
    return covering(config, max(ladder.most_requests.values()), rows), requests_by_rows


def drafter_graphs(config: VllmConfig, ladder: Ladder) -> VllmConfig:
    """The config for the drafter's attention backends and graph manager, which size their graphs alike."""
    block_size = config.speculative_config.speculator_config.num_query_tokens
    return covering(config, ladder.most_drafted, ladder.most_drafted * block_size)


def most_in_graphs(config: VllmConfig, ladder: Ladder) -> dict[int, int]:
    """By size, the most requests whose step replays full graphs, of the target and of the drafter."""
    if config.compilation_config.cudagraph_mode.decode_mode() != CUDAGraphMode.FULL:
        return dict.fromkeys(ladder.most_requests, 0)
    block_size = config.speculative_config.speculator_config.num_query_tokens
    drafter = drafter_graphs(config, ladder).compilation_config
    drafted = _largest_graph(drafter, block_size, ladder.most_drafted)
    target, requests_by_rows = target_graphs(config, ladder, config.scheduler_config.max_num_seqs)
    most = {}
    for rows, requests in requests_by_rows.items():
        verified = _largest_graph(target.compilation_config, rows, requests)
        most[rows - 1] = min(verified, drafted) if rows > 1 else verified
    return most


def _largest_graph(compilation: CompilationConfig, rows: int, most_requests: int) -> int:
    """The requests in the largest graph that vLLM captures for `rows` a request."""
    shapes = decode_cudagraph_capture_shapes(
        compilation.decode_cudagraph_capture_request_sizes or (),
        {rows: most_requests},
        decode_cudagraph_capture_max_tokens(compilation),
    )
    return max((requests for requests, _ in shapes), default=0)


def describe_sizes(config: VllmConfig, ladder: Ladder) -> str:
    """A line for each size, with the loads at which it can be chosen and those at which it has graphs."""
    in_graphs = most_in_graphs(config, ladder)
    lines = []
    for size, most in sorted(ladder.most_requests.items(), reverse=True):
        name = f"{size} nodes" if size else "plain"
        graphs = f"full graphs up to {in_graphs[size]}" if in_graphs[size] else "no full graphs"
        lines.append(f"{name:>10}: up to {most} requests, {graphs}")
    return "\n".join(lines)
