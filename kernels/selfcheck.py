"""Compare kernels with their references, on the device that will run them."""

import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import fields, is_dataclass
from typing import Any

import torch
from torch import Tensor

from .cases import CASES, Case, Shape
from .errors import KernelError

Kernel = Callable[..., Any]

# Limits of `difference`: several roundings of the dtype, and far below what a wrong index gives.
TOLERANCE = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 3e-2}
WAY_OUT = 'Pass kernels="torch" to run on the torch references instead.'


def difference(got: Any, expected: Any) -> float:
    """The largest error in any pair of tensors, over the largest expected magnitude in that pair.

    Shapes, dtypes, integers and non-finite values must match exactly, or the result is inf.
    """
    worst = 0.0
    for actual, wanted in zip(_tensors(got), _tensors(expected), strict=True):
        if actual.shape != wanted.shape or actual.dtype != wanted.dtype:
            return torch.inf
        is_float = wanted.is_floating_point()
        if is_float:
            actual, wanted = actual.float(), wanted.float()
        differs = (actual != wanted) & ~(actual.isnan() & wanted.isnan())
        if not differs.any():
            continue
        if not is_float:
            return torch.inf
        error = (actual[differs] - wanted[differs]).abs().max()
        if not error.isfinite():
            return torch.inf
        worst = max(worst, float(error / wanted.nan_to_num(0, 0, 0).abs().max()))
    return worst


def compare(
    case: Case | str,
    kernel: Kernel,
    reference: Kernel,
    shape: Shape,
    device: torch.device,
    dtype: torch.dtype,
) -> float:
    """The `difference` in results and arguments, which kernels may write. The reference runs on the CPU.

    A kernel's name stands for its first case.
    """
    if isinstance(case, str):
        case = CASES[case][0]
    ours = case.arguments(shape, device, dtype)
    theirs = case.arguments(shape, torch.device("cpu"), dtype)
    with torch.device("cpu"):  # whatever the caller's default device
        expected = reference(*theirs)
    return difference((kernel(*ours), ours), (expected, theirs))


def fault(
    name: str,
    kernel: Kernel,
    reference: Kernel,
    device: torch.device,
    dtype: torch.dtype,
    unused: Collection[str] = (),
) -> str | None:
    """What is wrong with `kernel` in the first of its checked cases that fails, if one does."""
    for case in CASES[name]:
        for shape in () if case.name in unused else case.shapes():
            where = f"{case.name}, {shape.size} nodes, {dtype}, {device}"
            try:
                error = compare(case, kernel, reference, shape, device, dtype)
            except Exception as cause:  # compilers and drivers raise many kinds
                return f"failed to run ({where}): {error_summary(cause)}"
            if error > TOLERANCE[dtype]:
                return f"differs from its reference by {error:.2g}, limit {TOLERANCE[dtype]} ({where})"
    return None


def first_that_works(
    name: str,
    candidates: Sequence[Kernel],
    reference: Kernel,
    device: torch.device,
    dtype: torch.dtype,
    unused: Collection[str] = (),
) -> Kernel:
    """The first candidate that passes, else the reference. A warning names each one that fails."""
    for kernel, next_best in zip(candidates, [*candidates[1:], reference], strict=True):
        failure = fault(name, kernel, reference, device, dtype, unused)
        if failure is None:
            return kernel
        problem = f"The Triton kernel {name} {failure}."
        try:
            torch.ones(1, device=device).cpu()
        except RuntimeError as cause:  # after an illegal address, CUDA refuses all further work
            raise KernelError(f"{problem} It left the device unusable. {WAY_OUT}") from cause
        replacement = "its torch reference" if next_best is reference else "its simpler form"
        warnings.warn(f"{problem} Using {replacement}, which is slower.", stacklevel=2)
    return reference


def error_summary(error: Exception) -> str:
    """The last line, since Triton's messages quote the source before they give the cause."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[-1].strip()}" if lines else type(error).__name__


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value.cpu()
    elif isinstance(value, (tuple, list)):
        for item in value:
            yield from _tensors(item)
    elif is_dataclass(value):
        for field in fields(value):
            if field.compare:
                yield from _tensors(getattr(value, field.name))
