"""Compare kernels with their references, on the device that will run them."""

import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import fields, is_dataclass
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor

from .cases import CASES, CHECKED, Case, Shape
from .errors import KernelError
from .nodes import Nodes

Kernel = Callable[..., Any]

# Limits of `difference` by a tensor's dtype: several roundings, and far below what a wrong index gives.
TOLERANCE = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 2e-2}
FP8_TOLERANCE = 8e-2  # of attention that rounds its weights to FP8
WAY_OUT = 'Pass kernels="torch" to run on the torch references instead.'


def difference(got: Any, expected: Any) -> float:
    """The largest error in any pair of tensors, over the largest expected magnitude in that pair.

    Shapes, dtypes, integers and non-finite values must match exactly, or the result is inf.
    """
    pairs = zip(_tensors(got), _tensors(expected), strict=True)
    return max((_error(*pair) for pair in pairs), default=0.0)


def compare(
    case: Case | str,
    kernel: Kernel,
    reference: Kernel,
    shape: Shape,
    device: torch.device,
    dtype: torch.dtype,
) -> float:
    """The `difference` in results and arguments, which kernels may write. A name means its first case."""
    case = CASES[case][0] if isinstance(case, str) else case
    return max(error for error, _ in _errors(case, kernel, reference, shape, device, dtype))


def fault(
    name: str,
    kernel: Kernel,
    reference: Kernel,
    device: torch.device,
    dtype: torch.dtype,
    unused: Collection[str] = (),
    models: Sequence[Shape] = (CHECKED,),
) -> str | None:
    """What is wrong with `kernel` in the first of its cases that fails, if one does.

    `models` has a shape for each kind of attention layer. All other kernels are checked on the first.
    """
    cases = [case for case in CASES[name] if case.name not in unused]
    for model, case in product(models if name == "tree_attention" else models[:1], cases):
        for shape in case.shapes(model):
            where = f"{case.name}, {shape.size} nodes, {dtype}, {device}"
            try:
                errors = _errors(case, kernel, reference, shape, device, dtype)
            except Exception as cause:  # compilers and drivers raise many kinds
                return f"failed to run ({where}): {error_summary(cause)}"
            for error, limit in errors:
                if error > limit:
                    return f"differs from its reference by {error:.2g}, limit {limit} ({where})"
    return None


def first_that_works(
    name: str, candidates: Sequence[Kernel], reference: Kernel, device: torch.device, *settings: Any
) -> Kernel:
    """The first candidate with no `fault` under its further `settings`, else the reference.

    A warning names each one that fails.
    """
    for kernel, next_best in zip(candidates, [*candidates[1:], reference], strict=True):
        failure = fault(name, kernel, reference, device, *settings)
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


def _errors(
    case: Case, kernel: Kernel, reference: Kernel, shape: Shape, device: torch.device, dtype: torch.dtype
) -> list[tuple[float, float]]:
    """The error and the limit of each result and argument. The reference runs on the CPU."""
    ours = case.arguments(shape, device, dtype)
    theirs = case.arguments(shape, torch.device("cpu"), dtype)
    with torch.device("cpu"):  # whatever the caller's default device
        expected = reference(*theirs)
    if case.in_graph:  # A replay must follow the lengths on the device, and not those of its capture.
        context = next(argument for argument in ours if isinstance(argument, Nodes)).context
        lengths = context.clone()
        context //= 2
        run = captured(partial(kernel, *ours), device)
        context.copy_(lengths)
        got = run()
    else:
        got = kernel(*ours)
    least = FP8_TOLERANCE if shape.rounds_q and case in CASES["tree_attention"] else case.tolerance
    pairs = zip(_tensors((got, ours)), _tensors((expected, theirs)), strict=True)
    return [(_error(actual, wanted), max(TOLERANCE.get(wanted.dtype, 0), least)) for actual, wanted in pairs]


def captured(call: Callable[[], Any], device: torch.device) -> Callable[[], Any]:
    """A function that replays `call` as a CUDA graph and returns its result, or without a GPU `call` itself.

    `torch.cuda.graph` would empty the allocator's cache, which fails in the pool of vLLM's sleep mode.
    """
    if device.type != "cuda":
        return call
    call()  # This compiles the kernels.
    torch.cuda.synchronize(device)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.device(device), torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin(capture_error_mode="relaxed")
        try:
            result = call()
        finally:
            graph.capture_end()

    def replay() -> Any:
        graph.replay()
        return result

    return replay


def _error(actual: Tensor, wanted: Tensor) -> float:
    if actual.shape != wanted.shape or actual.dtype != wanted.dtype:
        return torch.inf
    if not wanted.is_floating_point():
        return 0.0 if torch.equal(actual, wanted) else torch.inf
    actual, wanted = actual.float(), wanted.float()
    differs = (actual != wanted) & ~(actual.isnan() & wanted.isnan())
    if not differs.any():
        return 0.0
    error = (actual[differs] - wanted[differs]).abs().max()
    return float(error / wanted.nan_to_num(0, 0, 0).abs().max()) if error.isfinite() else torch.inf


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
