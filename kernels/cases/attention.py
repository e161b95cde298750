"""Cases of the kernels that read and write the KV cache."""

import torch

from .maker import Arguments, Maker, case
from .shape import CHECKED


@case(CHECKED, CHECKED.with_nodes(1))
def tree_attention(make: Maker) -> Arguments:
    shape = make.shape
    return make.rows(shape.heads, shape.dim), *make.cache(2), make.nodes, shape.dim**-0.5


@case()
def rotate_and_store(make: Maker) -> Arguments:
    shape = make.shape
    q, k, v = (make.rows(heads, shape.dim) for heads in (shape.heads, shape.kv_heads, shape.kv_heads))
    q_weight, k_weight = make.normal(2, shape.dim, dtype=torch.float32)
    angle = make.normal(make.batch, shape.size, shape.rotary // 2, dtype=torch.float32)
    norms = (q_weight, k_weight, 1e-6) if shape.head_norms else None
    return q, k, v, norms, angle.cos(), angle.sin(), *make.cache(2), make.nodes
