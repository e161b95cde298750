# mypy: allow-untyped-defs
"""The noise that vLLM's sampler will add, for builders that rank candidates with it."""

from functools import partial

import torch
from torch import Tensor
from vllm.triton_utils import tl, triton
from vllm.v1.worker.gpu.sample.gumbel import _log1p_neg_stable, murmur3_uniform32, murmur3_uniform64

from ddtree.builders.adaptive import Noise

BLOCK = 256


@triton.jit
def noise_32(seed, position, token):
    return -tl.log(-_log1p_neg_stable(murmur3_uniform32(seed, position, token)))


@triton.jit
def noise_64(seed, position, token):
    return (-tl.log(-tl.log(murmur3_uniform64(seed, position, token)))).to(tl.float32)


@triton.jit(do_not_specialize=["size"])
def _fill(seed_ptr, position_ptr, token_ptr, out_ptr, size, NOISE: tl.constexpr, BLOCK: tl.constexpr):
    request = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    tokens = tl.load(token_ptr + request * size + column, column < size, 0)
    noise = NOISE(tl.load(seed_ptr + request), tl.load(position_ptr + request), tokens)
    tl.store(out_ptr + request * size + column, noise, column < size)


def vllm_noise(seed: Tensor, position: Tensor, token: Tensor, fp64: bool = False) -> Tensor:
    """Standard Gumbel noise for token [B, ...] after `position`. That and `seed` hold B values."""
    batch = len(token)
    size = token[0].numel()
    out = token.new_empty(token.shape, dtype=torch.float32)
    _fill[batch, triton.cdiv(size, BLOCK)](
        seed_ptr=seed.reshape(batch).contiguous(),
        position_ptr=position.reshape(batch).contiguous(),
        token_ptr=token.contiguous(),
        out_ptr=out,
        size=size,
        NOISE=noise_64 if fp64 else noise_32,
        BLOCK=BLOCK,
    )
    return out


def sampler_noise(fp64: bool) -> Noise:
    """`fp64` is vLLM's `use_fp64_gumbel`."""
    return Noise(partial(vllm_noise, fp64=fp64), f"{__name__}:noise_{64 if fp64 else 32}")
