"""Cases of the kernels that read and write the KV cache."""

from dataclasses import replace

import torch

from ..nodes import Nodes
from .maker import Arguments, Maker, case
from .shape import CHECKED

# This is long enough for FlashAttention 2, whose pages come in sixteens. One context is empty.
CHUNK = replace(CHECKED, size=260, max_depth=259, contexts=(0, 150), page_size=16, heads=2, kv_heads=1)
# FlashAttention takes neither of these, so the widest tiles and the merge are checked where it runs too.
FIRST_CHUNK = replace(CHUNK, size=70, max_depth=69, contexts=(0,))
WINDOWED = replace(CHECKED, size=24, contexts=(300,), window=270)
# Only a pass that fills half a GPU adds its nodes to FlashAttention's result in tiles of 64 rows.
MANY_REQUESTS = replace(CHECKED.with_nodes(6), contexts=(9, 3) * 17)


@case(CHECKED, CHECKED.with_nodes(1), WINDOWED, MANY_REQUESTS)
def tree_attention(make: Maker) -> Arguments:
    shape = make.shape
    return make.rows(shape.heads, shape.dim), *make.cache(2), make.nodes, shape.dim**-0.5


@case(CHUNK, FIRST_CHUNK, kernel="tree_attention")
def chain_attention(make: Maker) -> Arguments:
    q, k_cache, v_cache, tree, scale = tree_attention(make)
    chain = Nodes.chain(tree.context, make.shape.size, tree.max_context, tree.table, tree.window)
    return q, k_cache, v_cache, chain, scale


@case(kernel="tree_attention")
def capped_attention_with_sinks(make: Maker) -> Arguments:
    softcap = 2.0
    sinks = make.normal(make.shape.heads) + 3
    return *tree_attention(make), softcap, sinks


@case(replace(CHECKED, window=5), kernel="tree_attention")
def fp8_attention(make: Maker) -> Arguments:
    shape = make.shape
    q = make.rows(shape.heads, shape.dim)
    k_cache, v_cache = make.cache(2).to(torch.float8_e4m3fn)
    k_scale, v_scale = make.normal(2, shape.kv_heads, dtype=torch.float32).sigmoid()
    return (
        q,
        k_cache,
        v_cache,
        make.nodes,
        shape.dim**-0.5,
        0.0,
        None,
        (k_scale, v_scale),
        q.new_zeros(q.shape),
    )


@case()
def rotate_and_store(make: Maker) -> Arguments:
    shape = make.shape
    q, k, v = (make.rows(heads, shape.dim) for heads in (shape.heads, shape.kv_heads, shape.kv_heads))
    q_weight, k_weight = make.normal(2, shape.dim, dtype=torch.float32)
    angle = make.normal(make.batch, shape.size, shape.rotary // 2, dtype=torch.float32)
    norms = (q_weight, k_weight, 1e-6) if shape.head_norms else None
    return q, k, v, norms, angle.cos(), angle.sin(), *make.cache(2), make.nodes


@case(kernel="rotate_and_store")
def store_alone_with_normed_values(make: Maker) -> Arguments:
    q, *others = rotate_and_store(make)
    return q[:, :, :0], *others, True
