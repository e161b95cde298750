"""Host-side helpers of the Triton launchers. They read shapes only, never values."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

H100_PROCESSORS = 132
H100_SHARED_MEMORY = 227 * 1024


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, **keywords: Any) -> None:
    """Launch on the device of the first tensor; Triton alone would use the current device."""
    with torch.cuda.device_of(next(_tensors((*args, *keywords.values())))):
        kernel[grid](*args, **keywords, enable_fp_fusion=True)  # Triton 3.9 warns if it is left open


def _tensors(values: tuple[Any, ...]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, tuple):
            yield from _tensors(value)


def takes_wide_tiles(device: torch.device) -> bool:
    """Whether this is a GPU like the H100, which is what is planned for without one.

    Attention needs its shared memory for 128 rows and two stages of 64 keys, at a head size of 256.
    """
    shared_memory = H100_SHARED_MEMORY
    if device.type == "cuda":
        properties: Any = torch.cuda.get_device_properties(device)  # its type stub lacks this attribute
        shared_memory = properties.shared_memory_per_block_optin
    return shared_memory >= 200 * 1024


def processors(device: torch.device) -> int:
    """The number of SMs. Without a GPU, plan as for an H100."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).multi_processor_count
    return H100_PROCESSORS


def blocks(size: int, block: int) -> int:
    return -(-size // block)


def padded(size: int, least: int = 16) -> int:
    """The power of two that holds `size`. A side of a `tl.dot` must be at least 16."""
    return max(least, 1 << (size - 1).bit_length())


def four_dims(x: Tensor) -> Tensor:
    """A view with leading dimensions of 1, so that one kernel serves [B, N, width] and [B, N, H, D]."""
    return x[(None,) * (4 - x.dim())]
