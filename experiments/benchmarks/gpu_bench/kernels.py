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
from ddtree.kernels.deltanet.delta_ref import DeltaInputs
from ddtree.kernels.selfcheck import TOLERANCE, compare, difference

from .settings import BenchSection
from .timing import Row, first_line, microseconds, ratio

Contenders = dict[str, Callable[[], Any]]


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
        contenders = _dense_attention(_shape(bench, contexts=(context,), page_size=0), device, dtype)
        contenders |= _paged_attention(_shape(bench, contexts=(context,), index=torch.int32), device, dtype)
        times = microseconds(contenders, device, bench.repeats)
        row: Row = {"context": context, **{f"{name}, microseconds": time for name, time in times.items()}}
        for above, below in [("tree", "causal"), ("dense mask", "tree"), ("tree with flash 3", "flash 3")]:
            if above in times:
                row[f"{above} / {below}"] = ratio(times, above, below)
        yield row


def _dense_attention(shape: Shape, device: torch.device, dtype: torch.dtype) -> Contenders:
    """Ours, and torch's three ways, on a cache without pages."""
    given = arguments("tree_attention", shape, device, dtype)
    q, k, v, nodes, scale = given
    span = nodes.max_context + shape.size
    q, k, v = (tensor.contiguous() for tensor in (q.transpose(1, 2), k[:, :, :span], v[:, :, :span]))
    causal = causal_lower_right(shape.size, span)
    bias = nodes.bias.to(dtype)
    seen = bias[0, 0] == 0
    # With a mask, SDPA's fused kernel takes no grouped heads. The repeat is done here, outside the timing.
    wide_k, wide_v = (cache.repeat_interleave(shape.heads // shape.kv_heads, 1) for cache in (k, v))
    blocks = create_block_mask(lambda b, h, i, j: seen[i, j], None, None, shape.size, span, device.type)
    flex = torch.compile(flex_attention, dynamic=False) if device.type == "cuda" else flex_attention
    return {
        "tree": partial(triton_kernels().tree_attention, *given),
        "causal": lambda: F.scaled_dot_product_attention(q, k, v, causal, scale=scale, enable_gqa=True),
        "dense mask": lambda: F.scaled_dot_product_attention(q, wide_k, wide_v, bias, scale=scale),
        "flex": lambda: flex(q, k, v, block_mask=blocks, scale=scale, enable_gqa=True),
    }


def _paged_attention(shape: Shape, device: torch.device, dtype: torch.dtype) -> Contenders:
    """Ours, and where vLLM has it, FlashAttention 3: under our tree, and causal as for a chain."""
    from ddtree.kernels.attention import flash  # needs Triton

    given = arguments("tree_attention", shape, device, dtype)
    contenders: Contenders = {"tree, paged": partial(triton_kernels().tree_attention, *given)}
    with_flash = flash.find(device)
    if with_flash is None or with_flash.version != 3:
        return contenders
    q, k, v, nodes, scale = given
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
        softmax_scale=scale,
        causal=True,
        fa_version=3,
    )
    return contenders


def deltanet(bench: BenchSection, device: torch.device, dtype: torch.dtype) -> Iterator[Row]:
    from .node_states import with_node_states  # needs Triton

    inputs, state, slots, nodes = arguments("tree_delta", _shape(bench), device, dtype)
    inputs = DeltaInputs(*(tensor.contiguous() for tensor in inputs))
    contenders: Contenders = {
        "tree": partial(triton_kernels().tree_delta, inputs, state, slots, nodes),
        "state per node": partial(with_node_states, inputs, state[int(slots[0])], nodes.parent[0]),
    }
    row: Row = {"ok": difference(contenders["tree"](), contenders["state per node"]()) <= TOLERANCE[dtype]}
    times = microseconds(contenders, device, bench.repeats)
    row |= {f"{name}, microseconds": time for name, time in times.items()}
    if device.type == "cuda":
        row |= {f"{name}, MiB": _peak_mib(step) for name, step in contenders.items()}
    yield row | {"times faster": ratio(times, "state per node", "tree")}


def _peak_mib(step: Callable[[], Any]) -> float:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step()
    return (torch.cuda.max_memory_allocated() - before) / 2**20
