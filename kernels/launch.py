"""Host-side helpers of the Triton launchers. They read shapes only, never values."""

from typing import Any

import torch
from torch import Tensor

H100_PROCESSORS = 132


def launch(kernel: Any, grid: tuple[int, ...], first: Tensor, *args: Any, **options: Any) -> None:
    """Launch on the device of the first argument; Triton alone would use the current device."""
    with torch.cuda.device_of(first):
        kernel[grid](first, *args, **options, enable_fp_fusion=True)  # Triton 3.9 warns if it is left open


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
