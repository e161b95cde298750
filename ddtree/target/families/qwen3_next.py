"""Qwen3-Next and Qwen3-Coder-Next: Qwen3.5's layers, with the DeltaNet inputs stored by key head."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch

from ...kernels.backend import Kernels
from ..projection import Projection
from . import qwen3_5


def grouped_inputs(module: Any, kernels: Kernels) -> Projection:
    """Each key head has its q, k, v and gate in a row in one projection, and its b and a in another."""
    stored = Projection(module.in_proj_qkvz, module.in_proj_ba, kernels=kernels)
    columns = torch.arange(sum(stored.sizes), device=module.A_log.device)
    qkvz, ba = (part.view(module.num_k_heads, -1) for part in columns.split(stored.sizes))
    values = module.value_dim // module.num_k_heads
    q, k, v, gate = (part.flatten() for part in qkvz.split([module.head_k_dim] * 2 + [values] * 2, 1))
    b, a = (part.flatten() for part in ba.chunk(2, 1))
    del module.in_proj_qkvz, module.in_proj_ba  # so that the weights are not held twice
    return stored.reordered([torch.cat([q, k, v]), gate, a, b])


FAMILY = replace(
    qwen3_5.FAMILY, model_types=("qwen3_next",), describe=partial(qwen3_5.describe, inputs=grouped_inputs)
)
