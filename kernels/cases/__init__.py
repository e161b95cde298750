"""Seeded arguments for every kernel, shared by the self-check, the tests and the static report.

Each module here has the cases of one area, and registers them with `@case`.
"""

import torch

from . import attention, deltanet, layers, rounds  # noqa: F401
from .maker import CASES, Arguments, Case
from .shape import CHECKED, QWEN36_27B, Shape

__all__ = ["CASES", "CHECKED", "QWEN36_27B", "Case", "Shape", "arguments"]


def arguments(kernel: str, shape: Shape, device: torch.device, dtype: torch.dtype) -> Arguments:
    """Fresh arguments of the first case of `kernel`, which is a field of `Kernels`."""
    return CASES[kernel][0].arguments(shape, device, dtype)
