"""Single kernels at batch 1: against their references, and attention against its rivals."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from timeit import timeit
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn.attention.bias import causal_lower_right

from ddtree.analysis.statistics import spread
from ddtree.graphs import capture
from ddtree.kernels.backend import TORCH, triton_kernels
from ddtree.kernels.cases import QWEN36_27B, Shape, arguments
from ddtree.kernels.selfcheck import TOLERANCE, compare

from .part import BenchSection, Row, first_line

Contenders = dict[str, Callable[[], Any]]
FLUSH_BYTES = 1 << 28  # above any L2 cache; in a model, other layers have run since the last call


def _shape(bench: BenchSection, **changes: Any) -> Shape:
    return replace(QWEN36_27B.with_nodes(bench.nodes), **(bench.kernel_shape | changes))


def check(bench: BenchSection, device: torch.device, dtype: torch.dtype) -> Iterator[Row]:
    shape = _shape(bench, contexts=(bench.contexts[0],))
    for name, kernel in triton_kernels().by_name().items():
        try:
            error = compare(name, kernel, getattr(TORCH, name), shape, device, dtype)
        except Exception as failure:  # Compilers and drivers raise many kinds.
            yield {"kernel": name, "ok": False, "failure": first_line(failure)}
            continue
        call = partial(kernel, *arguments(name, shape, device, dtype))
        timed = microseconds({"microseconds": call}, device, bench.repeats)
        yield {"kernel": name, "ok": error <= TOLERANCE[dtype], "relative error": error, **timed}


def attention(bench: BenchSection, device: torch.device, dtype: torch.dtype) -> Iterator[Row]:
    for context in bench.contexts:
        contenders = _paged_attention(_shape(bench, contexts=(context,), index=torch.int32), device, dtype)
        contenders["causal"] = _causal(_shape(bench, contexts=(context,), page_size=0), device, dtype)
        times = microseconds(contenders, device, bench.repeats)
        row: Row = {"context": context, **{f"{name}, microseconds": time for name, time in times.items()}}
        for above, below in [("tree", "causal"), ("tree with flash 3", "flash 3")]:
            if isinstance(times.get(above), dict) and isinstance(times[below], dict):  # Neither failed.
                row[f"{above} / {below}"] = times[above]["value"] / times[below]["value"]
        yield row


def _causal(shape: Shape, device: torch.device, dtype: torch.dtype) -> Callable[[], Any]:
    """torch's attention for a chain of as many rows, on a cache without pages."""
    q, k, v, nodes, scoring, _ = arguments("tree_attention", shape, device, dtype)
    span = nodes.max_context + shape.size
    q, k, v = (tensor.contiguous() for tensor in (q.transpose(1, 2), k[:, :, :span], v[:, :, :span]))
    mask = causal_lower_right(shape.size, span)
    return partial(F.scaled_dot_product_attention, q, k, v, mask, scale=scoring.scale, enable_gqa=True)


def _paged_attention(shape: Shape, device: torch.device, dtype: torch.dtype) -> Contenders:
    """Ours, and where vLLM has it, FlashAttention 3: under our tree, and causal as for a chain."""
    from ddtree.kernels.attention import flash  # needs Triton

    given = arguments("tree_attention", shape, device, dtype)
    contenders: Contenders = {"tree": partial(triton_kernels().tree_attention, *given)}
    with_flash = flash.find(device)
    if with_flash is None or with_flash.version != 3:
        return contenders
    q, k, v, nodes, scoring, _ = given
    contenders["tree with flash 3"] = partial(with_flash, *given)
    contenders["flash 3"] = partial(
        with_flash.varlen,
        q=q[0],
        k=k.transpose(1, 2),
        v=v.transpose(1, 2),
        max_seqlen_q=shape.size,
        cu_seqlens_q=nodes.context.new_tensor([0, shape.size]),
        max_seqlen_k=nodes.max_context + shape.size,
        seqused_k=nodes.context + shape.size,
        block_table=nodes.table,
        softmax_scale=scoring.scale,
        causal=True,
        fa_version=3,
    )
    return contenders


def microseconds(work: Mapping[str, Callable[[], Any]], device: torch.device, repeats: int) -> Row:
    """Each contender's median, lowest and highest, or why it failed. On CUDA all replay as graphs."""
    failures: dict[str, Any] = {}
    steps = {}
    for name, step in work.items():
        try:
            step()
            steps[name] = capture(step, device) if device.type == "cuda" else step
        except Exception as error:  # A rival that this device or shape lacks must not hide the others.
            failures[name] = f"failed: {first_line(error)}"
    flush = torch.empty(FLUSH_BYTES if device.type == "cuda" else 0, dtype=torch.uint8, device=device)
    times: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(repeats):
        for name, step in steps.items():
            flush.zero_()
            times[name].append(_once(step, device))
    return failures | {name: spread(runs) for name, runs in times.items()}


def _once(step: Callable[[], Any], device: torch.device) -> float:
    if device.type != "cuda":
        return 1e6 * timeit(step, number=1)
    start = torch.cuda.Event(enable_timing=True)
    end = torch.cuda.Event(enable_timing=True)
    start.record()
    step()
    end.record()
    end.synchronize()
    return 1e3 * start.elapsed_time(end)
