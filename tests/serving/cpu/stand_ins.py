"""Torch versions of the CUDA extensions that vLLM calls, and repairs to Triton's interpreter."""

import inspect
from contextlib import nullcontext
from itertools import pairwise
from types import SimpleNamespace

import torch
import torch.nn.functional as F
import triton.language as tl
import vllm.v1.worker.cpu.shm  # noqa: F401  vLLM's own inert streams and events
from triton.runtime import interpreter
from vllm import _custom_ops
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import UnquantizedFusedMoEMethod
from vllm.model_executor.layers.mamba.gdn import qwen_gdn_linear_attn as gdn
from vllm.v1.attention.backends import flash_attn
from vllm.v1.sample.ops import topk_topp_sampler

from ddtree.kernels.attention.store_ref import rotate
from tests.interpreter import speed_up

from . import graphs
from .graphs import kernel


def dequantise(x, descale):
    """x is [tokens, heads, D], and a descale [requests, G] is the same for every request."""
    if x.dtype != torch.float8_e4m3fn:
        return x
    return x.float() * descale[0].repeat_interleave(x.shape[1] // descale.shape[1])[:, None]


@kernel
def attend(q, k, v, out, cu_seqlens_q, seqused_k, softmax_scale, causal, window_size, block_table, **options):
    """k and v are [pages, page size, G, D]. A request's queries are its last positions."""
    for (start, end), length, pages in zip(pairwise(cu_seqlens_q.tolist()), seqused_k.tolist(), block_table):  # noqa: B905
        if start == end:
            continue
        keys, values = (x[pages[: -(-length // k.shape[1])]].flatten(0, 1)[:length] for x in (k, v))
        group = q.shape[1] // k.shape[2]
        keys = dequantise(keys, options["k_descale"]).repeat_interleave(group, 1)
        values = dequantise(values, options["v_descale"]).repeat_interleave(group, 1)
        scores = torch.einsum("qhd,khd->hqk", dequantise(q[start:end], options["q_descale"]), keys)
        scores *= softmax_scale
        if cap := options["softcap"]:
            scores = cap * torch.tanh(scores / cap)

        back = torch.arange(length - (end - start), length)[:, None] - torch.arange(length)
        left, right = (reach if reach >= 0 else length for reach in window_size or (-1, -1))
        scores.masked_fill_((back > left) | (back < (0 if causal else -right)), -torch.inf)
        total = scores.logsumexp(-1, keepdim=True)
        if options["s_aux"] is not None:
            total = total.logaddexp(options["s_aux"][:, None, None])
        out[start:end] = torch.einsum("hqk,khd->qhd", (scores - total).exp(), values)


@kernel
def store_kv(key, value, key_cache, value_cache, slots, cache_dtype, k_scale, v_scale):
    rows = (slots >= 0).nonzero()[:, 0]
    page, offset = slots[rows] // key_cache.shape[1], slots[rows] % key_cache.shape[1]
    for new, cache, scale in ((key[rows], key_cache, k_scale), (value[rows], value_cache, v_scale)):
        if cache_dtype.startswith("fp8"):
            new = (new / scale).clamp(-448, 448).to(torch.float8_e4m3fn).view(cache.dtype)
        cache[page, offset] = new


def rms_norm(out, x, weight, eps):
    """A weight [layers, D] has a row for each leading index of x."""
    normed = x * (x.square().mean(-1, keepdim=True) + eps).rsqrt()
    out.copy_(normed * (weight if weight.dim() == 1 else weight[:, None, None]))


def gemma_add_rms_norm(x, residual, weight, eps):
    """vLLM's kernel takes no float32."""
    total = x if residual is None else residual.add_(x)
    return F.rms_norm(total, weight.shape, 1 + weight, eps)


def rotary_embedding(positions, query, key, head_size, table, neox):
    assert key is None and neox
    heads = query.unflatten(1, (-1, head_size))
    heads.copy_(rotate(heads, *table[positions].chunk(2, -1)))


def delta_prefill(q, k, v, g, beta, initial_state, cu_seqlens, **options):
    """vLLM's kernel takes no float32. States are [requests, heads, V, K]; q and k have unit length."""
    q, k = (x[0].repeat_interleave(v.shape[2] // x.shape[2], 1) for x in (q, k))
    checkpoints = options.get("checkpoint_state")
    outputs, states = [], []
    for row, (state, span) in enumerate(zip(initial_state, pairwise(cu_seqlens.tolist()), strict=True)):
        for done, t in enumerate(range(*span), 1):
            state = state * g[0, t, :, None, None].exp()
            error = v[0, t] - torch.einsum("hvk,hk->hv", state, k[t])
            state = state + torch.einsum("h,hv,hk->hvk", beta[0, t], error, k[t])
            outputs.append(torch.einsum("hvk,hk->hv", state, q[t]) / q.shape[-1] ** 0.5)
            if checkpoints is not None and done == options["checkpoint_offsets"][row]:
                checkpoints[row] = state
        states.append(state)
    return torch.stack(outputs)[None], torch.stack(states)


def route(weights, experts, rows, logits, renormalize=False, *args, **kwargs):
    top = logits.float().softmax(-1).topk(weights.shape[1])
    weights.copy_(top.values / top.values.sum(-1, keepdim=True) if renormalize else top.values)
    experts.copy_(top.indices)


def run_experts(self, layer, x, topk_weights, topk_ids, **unused):
    inner = torch.einsum("teih,th->tei", layer.w13_weight[topk_ids], x)
    if layer.activation.value == "swigluoai":  # gpt-oss, whose gate and up columns alternate
        inner = inner + layer.w13_bias[topk_ids]
        gate, up = inner[..., ::2].clamp(max=7), inner[..., 1::2].clamp(-7, 7)
        inner, bias = (up + 1) * gate * torch.sigmoid(1.702 * gate), layer.w2_bias[topk_ids]
    else:
        gate, up = inner.chunk(2, -1)
        gate = F.silu(gate) if layer.activation.value == "silu" else F.gelu(gate, approximate="tanh")
        inner, bias = gate * up, 0
    outputs = torch.einsum("tehi,tei->teh", layer.w2_weight[topk_ids], inner) + bias
    return torch.einsum("teh,te->th", outputs, topk_weights)


def repair_interpreter():
    run, patch_language, patched = interpreter.InterpretedFunction.run, interpreter._patch_lang, set()

    def run_with_own_arguments(self, *args, grid, **kwargs):
        # A grid function of vLLM's adds keys to the dictionary that the interpreter then calls with.
        return run(self, *args, grid=(lambda meta: grid({**meta})) if callable(grid) else grid, **kwargs)

    def patch_once(function):
        # Nothing compiles here, and patching again for each call takes most of the interpreter's time.
        if function.__module__ not in patched:
            patched.add(function.__module__)
            patch_language(function)
        return SimpleNamespace(restore=lambda: None)

    def with_boolean_mask(access):
        # `scalar comparison & vector` comes out as integers.
        at = list(inspect.signature(access).parameters).index("mask")

        def repaired(*args):
            mask = interpreter.TensorHandle(args[at].data != 0, tl.int1)
            return access(*args[:at], mask, *args[at + 1 :])

        return repaired

    interpreter.InterpretedFunction.run, interpreter._patch_lang = kernel(run_with_own_arguments), patch_once
    builder = interpreter.InterpreterBuilder
    builder.create_masked_load = with_boolean_mask(builder.create_masked_load)
    builder.create_masked_store = with_boolean_mask(builder.create_masked_store)


def install():
    speed_up()
    repair_interpreter()
    graphs.install()
    torch.cuda.get_device_capability = lambda *args: (9, 0)
    torch.cuda.is_current_stream_capturing = lambda: graphs.Graph.capturing is not None
    torch.accelerator.device_index = lambda *args: nullcontext()
    torch.accelerator.empty_host_cache = lambda: None

    flash_attn._FA4_DENSE_ATTENTION_KERNEL, flash_attn.reshape_and_cache_flash = attend, store_kv
    flash_attn.get_flash_attn_version = lambda *args, **kwargs: 2
    flash_attn.flash_attn_supports_kv_cache_dtype = lambda *args, **kwargs: True
    flash_attn.flash_attn_supports_sinks = lambda: True
    _custom_ops.rms_norm, _custom_ops.rotary_embedding = rms_norm, rotary_embedding
    _custom_ops.topk_softmax, UnquantizedFusedMoEMethod.forward_native = route, run_experts
    UnquantizedFusedMoEMethod.is_monolithic = False
    gdn.fla_chunk_gated_delta_rule = delta_prefill
    gdn.gather_initial_states = lambda states, slots, kept: states[slots].masked_fill(
        ~kept.view(-1, 1, 1, 1), 0
    )
    gdn.scatter_states = lambda states, new, slots: states.index_put_((slots,), new)
    sampler = topk_topp_sampler
    sampler.apply_top_k_top_p_triton = lambda logits, k, p, **_: sampler.apply_top_k_top_p_pytorch(
        logits, k, p
    )
