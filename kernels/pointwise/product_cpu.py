"""x @ weight.T in float32 for the few rows of a tree, on a CPU.

BLAS libraries first wait for the weights and then compute, so 16 rows cost over twice what one does. Here the
next panel of weights is fetched while the rows pass over this one, and a small tree is almost free.
"""

import ctypes
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import psutil
import torch
import torch.nn.functional as F
from llvmlite import ir
from numba import carray, cfunc, types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic
from torch import Tensor

from ..compiling import cached
from . import rows_ref

# Packing keeps a second copy of the weight, which only small models can afford.
PACKED_UP_TO_INPUTS = 3072
SPARE_BYTES = 2**30  # of free memory, which packing leaves alone

# numba's cache is keyed by these, so compiled code always has the tile that weights are packed for.
_, _, FEATURES = cpu_target.target_context.codegen().magic_tuple()
# A tile's rows by its outputs. Their sums fill 24 of AVX-512's 32 registers, or 12 of AVX2's 16.
ROWS, LANES = (12, 32) if "+avx512f" in FEATURES else (6, 16)
LINE = 4 * LANES  # the bytes of one input of a panel
CACHE_LINE = 64

FLOAT = ir.FloatType()
INT32 = ir.IntType(32)
INT64 = ir.IntType(64)
VECTOR = ir.VectorType(FLOAT, LANES)
Job = ctypes.c_int64 * 8  # the next share to take, shares, rows, inputs, outputs, and three addresses


def linear(weight: Tensor, bias: Tensor | None) -> rows_ref.Linear:
    """The function x @ weight.T + bias: this file's product where it suits, else torch's."""
    outputs, inputs = weight.shape
    suits_weight = weight.is_cpu and weight.dtype == torch.float32 and outputs % LANES == 0
    suits_machine = torch.backends.cpu.get_cpu_capability().startswith("AVX") and launcher() is not None
    if suits_weight and suits_machine and inputs <= PACKED_UP_TO_INPUTS:
        return PackedLinear(weight, bias)
    return rows_ref.linear(weight, bias)


@dataclass
class PackedLinear:
    """It packs the weight at the first call, if there is memory to spare."""

    weight: Tensor
    bias: Tensor | None

    @cached_property
    def packed(self) -> Tensor | None:
        room = psutil.virtual_memory().available - SPARE_BYTES
        return pack(self.weight.detach()) if room > 2 * self.weight.nbytes else None

    def __call__(self, x: Tensor) -> Tensor:
        if x.requires_grad or self.packed is None:
            return F.linear(x, self.weight, self.bias)
        out = product(x, self.packed)
        return out if self.bias is None else out.add_(self.bias)


def pack(weight: Tensor) -> Tensor:
    """[outputs, inputs] to panels [outputs / LANES, inputs, LANES]."""
    return weight.unflatten(0, (-1, LANES)).mT.contiguous()


def product(x: Tensor, packed: Tensor) -> Tensor:
    """[..., inputs] to [..., outputs]."""
    panels, inputs, _ = packed.shape
    if x.shape[-1] != inputs or x.dtype != torch.float32 or not x.is_cpu:  # the kernel sees only addresses
        raise ValueError(f"expected float32 [..., {inputs}] on the CPU, got {x.dtype} {list(x.shape)}")
    x = x.contiguous()
    threads = torch.get_num_threads()
    out = x.new_empty((*x.shape[:-1], panels * LANES))
    sizes = x.numel() // inputs, inputs, panels * LANES
    job = Job(0, threads, *sizes, x.data_ptr(), packed.data_ptr(), out.data_ptr())
    launcher()(_work.address, job, threads, 0)
    return out


@cache
def launcher() -> Any:
    """OpenMP's entry point as torch links it, or None. A second thread pool would fight torch's for cores."""
    function = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    if function is not None:
        function.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint
        function.restype = None
    return function


def _emit_tile(builder: ir.IRBuilder, rows: int, arguments: list[ir.Value]) -> None:
    inputs, outputs, x, panel, out, ahead, pace = arguments

    def element(base: ir.Value, index: ir.Value, step: ir.Value, kind: ir.Type) -> ir.Value:
        return builder.inttoptr(builder.add(base, builder.mul(index, step)), kind.as_pointer())

    def declare(name: str, result: ir.Type, *parameters: ir.Type) -> Callable[..., ir.Value]:
        function = cgutils.get_or_insert_function(builder.module, ir.FunctionType(result, parameters), name)
        return lambda *values: builder.call(function, values)

    multiply_add = declare(f"llvm.fmuladd.v{LANES}f32", VECTOR, VECTOR, VECTOR, VECTOR)
    prefetch = declare("llvm.prefetch.p0", ir.VoidType(), FLOAT.as_pointer(), INT32, INT32, INT32)
    starts = [element(x, INT64(4 * row), inputs, FLOAT) for row in range(rows)]
    sums = [cgutils.alloca_once_value(builder, VECTOR(None)) for _ in range(rows)]
    everywhere = ir.VectorType(INT32, LANES)(None)
    with cgutils.for_range(builder, inputs) as loop:
        for offset in range(0, LINE, CACHE_LINE):
            coming = element(builder.add(ahead, INT64(offset)), loop.index, pace, FLOAT)
            prefetch(coming, INT32(0), INT32(2), INT32(1))  # to read, into L2
        weights = builder.load(element(panel, loop.index, INT64(LINE), VECTOR), align=4)
        for start, total in zip(starts, sums, strict=True):
            value = builder.insert_element(
                VECTOR(None), builder.load(builder.gep(start, [loop.index])), INT32(0)
            )
            spread = builder.shuffle_vector(value, value, everywhere)
            builder.store(multiply_add(spread, weights, builder.load(total)), total)
    for row, total in enumerate(sums):
        builder.store(builder.load(total), element(out, INT64(4 * row), outputs, VECTOR), align=4)


@intrinsic
def _tile(
    context: Any, rows: Any, inputs: Any, outputs: Any, x: Any, panel: Any, out: Any, ahead: Any, pace: Any
) -> Any:
    """Up to ROWS rows by one panel, prefetching `pace` bytes per input from `ahead`."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, arguments: list[ir.Value]) -> None:
        for count in range(1, ROWS + 1):
            with builder.if_then(builder.icmp_signed("==", arguments[0], INT64(count))):
                _emit_tile(builder, count, arguments[1:])

    return types.void(*[types.int64] * 8), emit


@intrinsic
def _take(context: Any, counter: Any) -> Any:
    def emit(context: Any, builder: ir.IRBuilder, signature: Any, arguments: list[ir.Value]) -> ir.Value:
        return builder.atomic_rmw("add", arguments[0], INT64(1), "monotonic")

    return types.int64(counter), emit


@cached(cfunc, types.void(types.CPointer(types.int64)))
def _work(address: Any) -> None:
    """What each thread runs. A share is a run of panels, so it is read in one stream."""
    shares, rows, inputs, outputs, x, packed, out = carray(address, 8)[1:]
    panels = outputs // LANES
    size = inputs * LINE  # of a panel, in bytes
    tiles = (rows + ROWS - 1) // ROWS
    for _ in range(shares):
        share = _take(address)
        if share >= shares:
            return
        for index in range(panels * share // shares, panels * (share + 1) // shares):
            panel = packed + index * size
            for tile in range(tiles):
                first = rows * tile // tiles
                end = rows * (tile + 1) // tiles
                source = x + 4 * first * inputs
                result = out + 4 * first * outputs + index * LINE
                ahead = panel + size + size * tile // tiles
                _tile(end - first, inputs, outputs, source, panel, result, ahead, (LINE + tiles - 1) // tiles)
