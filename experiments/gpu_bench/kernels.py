"""Single kernels at batch 1: against their references, then against their rivals."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn.attention.bias import causal_lower_right
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from ddtree.kernels.backend import TORCH, triton_kernels
from ddtree.kernels.cases import QWEN36_27B, Shape, arguments
from ddtree.kernels.delta_ref import DeltaInputs
from ddtree.kernels.selfcheck import TOLERANCE, compare, difference

from .settings import BenchSection
from .timing import first_line, microseconds, ratio

Rows = Iterator[dict[str, Any]]


def _shape(bench: BenchSection, **changes: Any) -> Shape:
    depth = min(QWEN36_27B.max_depth, bench.nodes - 1)
    return replace(QWEN36_27B, **{"size": bench.nodes, "max_depth": depth, **bench.kernel_shape, **changes})


def check(bench: BenchSection, device: torch.device, dtype: torch.dtype) -> Rows:
    shape, references = _shape(bench, contexts=(bench.contexts[0],)), TORCH.by_name()
    for name, kernel in triton_kernels().by_name().items():
        try:
            error = compare(name, kernel, references[name], shape, device, dtype)
        except Exception as failure:  # compilers and drivers raise many kinds
            yield {"kernel": name, "ok": False, "failure": first_line(failure)}
            continue
        work = partial(kernel, *arguments(name, shape, device, dtype))
        timed = microseconds({"microseconds": work}, device, bench.repeats)
        yield {"kernel": name, "ok": error <= TOLERANCE[dtype], "relative error": error, **timed}


def attention(bench: BenchSection, device: torch.device, dtype: torch.dtype) -> Rows:
    for context in bench.contexts:
        work = _attention_rivals(_shape(bench, contexts=(context,), page_size=0), device, dtype)
        paged = arguments("tree_attention", _shape(bench, contexts=(context,)), device, dtype)
        work["tree, paged"] = partial(triton_kernels().tree_attention, *paged)
        times = microseconds(work, device, bench.repeats)
        ratios = {
            "tree / causal": ratio(times, "tree", "causal"),
            "dense mask / tree": ratio(times, "dense mask", "tree"),
        }
        yield {"context": context, **{f"{name}, microseconds": t for name, t in times.items()}, **ratios}


def _attention_rivals(shape: Shape, device: torch.device, dtype: torch.dtype) -> dict[str, Callable[[], Any]]:
    given = q, k, v, nodes, scale = arguments("tree_attention", shape, device, dtype)
    span = nodes.max_context + shape.size
    q, k, v = (t.contiguous() for t in (q.transpose(1, 2), k[:, :, :span], v[:, :, :span]))
    causal, bias, seen = causal_lower_right(shape.size, span), nodes.bias.to(dtype), nodes.bias[0, 0] == 0
    # With a mask, SDPA's fused kernel takes no grouped heads. The repeat is done here, outside the timing.
    wide_k, wide_v = (t.repeat_interleave(shape.heads // shape.kv_heads, 1) for t in (k, v))
    blocks = create_block_mask(lambda b, h, i, j: seen[i, j], None, None, shape.size, span, device.type)
    flex = torch.compile(flex_attention, dynamic=False) if device.type == "cuda" else flex_attention
    return {
        "tree": partial(triton_kernels().tree_attention, *given),
        "causal": lambda: F.scaled_dot_product_attention(q, k, v, causal, scale=scale, enable_gqa=True),
        "dense mask": lambda: F.scaled_dot_product_attention(q, wide_k, wide_v, bias, scale=scale),
        "flex": lambda: flex(q, k, v, block_mask=blocks, scale=scale, enable_gqa=True),
    }


def deltanet(bench: BenchSection, device: torch.device, dtype: torch.dtype) -> Rows:
    from .node_states import with_node_states  # needs Triton

    x, state, slots, nodes = arguments("tree_delta", _shape(bench), device, dtype)
    x = DeltaInputs(*(t.contiguous() for t in x))
    work = {
        "tree": partial(triton_kernels().tree_delta, x, state, slots, nodes),
        "state per node": partial(with_node_states, x, state[int(slots[0])], nodes.parent[0]),
    }
    row = {"ok": difference(work["tree"](), work["state per node"]()) <= TOLERANCE[dtype]}
    times = microseconds(work, device, bench.repeats)
    sizes = {f"{name}, MiB": _peak_mib(step) for name, step in work.items()} if device.type == "cuda" else {}
    timed = {f"{name}, microseconds": t for name, t in times.items()}
    yield row | timed | sizes | {"times faster": ratio(times, "state per node", "tree")}


def _peak_mib(step: Callable[[], Any]) -> float:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step()
    return (torch.cuda.max_memory_allocated() - before) / 2**20
