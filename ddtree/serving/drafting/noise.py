# mypy: allow-untyped-defs
"""The noise that vLLM's sampler will add, from vLLM's own functions: `VLLM_NOISE` in Triton."""

from vllm.triton_utils import tl, triton
from vllm.v1.worker.gpu.sample.gumbel import _log1p_neg_stable, murmur3_uniform32, murmur3_uniform64


@triton.jit
def noise_32(seed, position, token):
    return -tl.log(-_log1p_neg_stable(murmur3_uniform32(seed, position, token)))


@triton.jit
def noise_64(seed, position, token):
    return (-tl.log(-tl.log(murmur3_uniform64(seed, position, token)))).to(tl.float32)
