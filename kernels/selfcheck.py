"""Compare a set of kernels with the references, on the device that will run them."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .cases import Shape, arguments
from .errors import KernelError

Kernel = Callable[..., Any]

# Limits of `difference`: several roundings of the dtype, and far below what a wrong index gives.
TOLERANCE = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 3e-2}
# Few heads, but of Qwen3.6's sizes, since those decide the tiles.
SHAPE = Shape(dim=256, rotary=64, key_dim=128, value_dim=128)
WAY_OUT = 'Pass kernels="torch" to run on the torch references instead.'


def difference(got: Any, expected: Any) -> float:
    """The largest error in any pair of tensors, over the largest expected magnitude in that pair.

    Shapes, dtypes, integers and non-finite values must match exactly, or the result is inf.
    """
    worst = 0.0
    for a, b in zip(_tensors(got), _tensors(expected), strict=True):
        if a.shape != b.shape or a.dtype != b.dtype:
            return torch.inf
        differs = (a != b) & ~(a.isnan() & b.isnan())
        if not differs.any():
            continue
        error = (a[differs].float() - b[differs].float()).abs().max()
        if not (b.is_floating_point() and error.isfinite()):
            return torch.inf
        worst = max(worst, float(error / b.float().nan_to_num(0, 0, 0).abs().max()))
    return worst


def compare(
    name: str, kernel: Kernel, reference: Kernel, shape: Shape, device: torch.device, dtype: torch.dtype
) -> float:
    """The `difference` in results and arguments, which kernels may write. The reference runs on the CPU."""
    ours, theirs = arguments(name, shape, device, dtype), arguments(name, shape, torch.device("cpu"), dtype)
    return difference((kernel(*ours), ours), (reference(*theirs), theirs))


def check(
    kernels: Mapping[str, Kernel], references: Mapping[str, Kernel], device: torch.device, dtype: torch.dtype
) -> None:
    """Raise a KernelError that names the first kernel that fails or differs from its reference."""
    single = replace(SHAPE, size=1, max_depth=0)
    # These two launch other code for a single node.
    runs = [(name, SHAPE) for name in kernels] + [(name, single) for name in ("tree_attention", "tree_delta")]
    for name, shape in runs:
        what = f"The Triton kernel {name} ({shape.size} nodes, {dtype}, {device})"
        try:
            error = compare(name, kernels[name], references[name], shape, device, dtype)
        except Exception as cause:  # compilers and drivers raise many kinds
            raise KernelError(f"{what} failed to run: {cause}\n{WAY_OUT}") from cause
        if error > TOLERANCE[dtype]:
            raise KernelError(
                f"{what} differs from its reference by {error:.2g} (limit {TOLERANCE[dtype]}). {WAY_OUT}"
            )


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value.cpu()
    elif isinstance(value, tuple):
        for item in value:
            yield from _tensors(item)
