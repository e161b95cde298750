"""Which batches get full CUDA graphs: all that the ladder admits, unless the user has set capture sizes.

vLLM's own default stops at 512 rows of the widest tree, for the drafter's graphs too.
"""

import copy
from typing import Any

from vllm.platforms import current_platform

CAPTURE_SETTINGS = (
    "cudagraph_capture_sizes",
    "max_cudagraph_capture_size",
    "decode_cudagraph_capture_request_sizes",
    "max_decode_cudagraph_capture_requests",
    "max_decode_cudagraph_capture_tokens",
)
FOLLOWS_LADDER = "ddtree_graphs_follow_ladder"  # a key of `additional_config`


def note_capture_settings(vllm_config: Any) -> None:
    """Call before vLLM fills in its defaults, which can't be told from a user's choice afterwards."""
    unset = all(getattr(vllm_config.compilation_config, name) is None for name in CAPTURE_SETTINGS)
    if unset and isinstance(vllm_config.additional_config, dict):
        vllm_config.additional_config = vllm_config.additional_config | {FOLLOWS_LADDER: True}


def allow_small_cache(compilation: Any) -> None:
    """Call just before vLLM resolves its graph mode, which refuses a hybrid with fewer blocks than requests.

    Its default --max-num-seqs is that large for a 27B model on 80 GB. No step can have more requests than
    blocks, so it is enough that no graph has.
    """

    def resolve_once(*args: Any, **kwargs: Any) -> Any:
        del compilation.resolve_cudagraph_mode_and_sizes
        return compilation.resolve_cudagraph_mode_and_sizes(*args, **kwargs | {"max_num_reqs": None})

    compilation.resolve_cudagraph_mode_and_sizes = resolve_once


def covering(vllm_config: Any, requests: int, rows: int) -> Any:
    """A copy of the config under which graph managers capture batches of up to `requests` and `rows`.

    The engine's own config keeps its bound, because FlashAttention 3 gives each step within it scratch
    memory for 32 splits, prefills included.
    """
    additional = vllm_config.additional_config
    if not (isinstance(additional, dict) and additional.get(FOLLOWS_LADDER)):
        return vllm_config
    compilation = copy.copy(vllm_config.compilation_config)
    grid = current_platform.get_decode_cudagraph_capture_grid(requests)
    compilation.decode_cudagraph_capture_request_sizes = grid
    compilation.max_cudagraph_capture_size = rows
    compilation.max_decode_cudagraph_capture_tokens = None
    config = copy.copy(vllm_config)
    config.compilation_config = compilation
    return config
