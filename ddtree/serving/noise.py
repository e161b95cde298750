# mypy: allow-untyped-defs
"""The noise that vLLM's sampler will add, for builders that rank candidates with it."""

import torch
from torch import Tensor
from vllm.triton_utils import tl, triton
from vllm.v1.worker.gpu.sample.gumbel import _log1p_neg_stable, murmur3_uniform32, murmur3_uniform64

BLOCK = 256


@triton.jit(do_not_specialize=["size"])
def _noise(seed, position, token, out, size, FP64: tl.constexpr, BLOCK: tl.constexpr):
    request = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    keys = tl.load(token + request * size + column, column < size, 0)
    own_seed, own_position = tl.load(seed + request), tl.load(position + request)
    if FP64:
        noise = -tl.log(-tl.log(murmur3_uniform64(own_seed, own_position, keys)))
    else:
        noise = -tl.log(-_log1p_neg_stable(murmur3_uniform32(own_seed, own_position, keys)))
    tl.store(out + request * size + column, noise.to(tl.float32), column < size)


def vllm_noise(seed: Tensor, position: Tensor, token: Tensor, fp64: bool = False) -> Tensor:
    """Standard Gumbel noise for token [B, ...] after `position`. That and `seed` hold B values."""
    batch, size = len(token), token[0].numel()
    out = token.new_empty(token.shape, dtype=torch.float32)
    seed, position = (x.reshape(batch).contiguous() for x in (seed, position))
    _noise[batch, triton.cdiv(size, BLOCK)](seed, position, token.contiguous(), out, size, fp64, BLOCK)
    return out
