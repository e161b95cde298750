"""Cases of the kernels that read and write the KV cache."""

from dataclasses import replace

import torch

from ..attention.attention_ref import Scoring
from ..attention.store_ref import HeadNorms
from .maker import FOUR_REQUESTS, Arguments, Maker, case

SHARPNESS = 3  # of the scores. A row then rests on a few keys, so a lost one shows even in a long context.


# Only a pass that fills half a GPU adds its nodes to FlashAttention's result in tiles of 64 rows.
@case(dict(), dict(size=1), dict(size=70, contexts=(9, 3) * 3))
def tree_attention(make: Maker) -> Arguments:
    shape = make.shape
    q = (make.flat_rows if shape.served else make.rows)(shape.heads, shape.dim).mul_(SHARPNESS)
    caches = make.cache(2)
    kv_scales = q_scale = None
    if shape.fp8:
        caches = caches.to(shape.fp8)
        kv_scales = tuple(make.normal(2, 1, dtype=torch.float32).sigmoid() + 0.5)
    if shape.rounds_q:  # This q loses nothing by it, which keeps the tolerance tight.
        q_scale = torch.tensor(0.5).to(make.device)
        q.copy_(q.to(torch.float8_e4m3fn))
    sinks = make.normal(shape.heads) + 2 * SHARPNESS if shape.sinks else None
    scoring = Scoring(shape.dim**-0.5, shape.softcap, sinks, kv_scales, q_scale)
    return q, *caches, make.nodes, scoring, q.new_zeros(q.shape)


@case(dict(size=16, contexts=(3000, 40, 0, 700)), kernel="tree_attention", in_graph=True)
def long_attention(make: Maker) -> Arguments:
    return tree_attention(make)


# The first is long enough for FlashAttention 2. The second has no context, so it is all our kernel's.
@case(
    dict(size=260, max_depth=259, contexts=(0, 150)),
    dict(size=150, max_depth=149, contexts=(0,), page_size=0),
    kernel="tree_attention",
)
def chain_attention(make: Maker) -> Arguments:
    q, k_cache, v_cache, tree, *rest = tree_attention(make)
    depth = torch.arange(tree.size).repeat(make.batch, 1).to(make.device)
    return q, k_cache, v_cache, replace(tree, parent=depth - 1, depth=depth, visible=None), *rest


@case()
def rotate_and_store(make: Maker) -> Arguments:
    shape = make.shape
    q, k, v = (make.rows(heads, shape.dim) for heads in (shape.heads, shape.kv_heads, shape.kv_heads))
    q_weight, k_weight = make.normal(2, shape.dim, dtype=torch.float32)
    angle = make.normal(make.batch, shape.size, shape.rotary // 2, dtype=torch.float32)
    norms = HeadNorms(q_weight, k_weight, 1e-6) if shape.head_norms else None
    return q, k, v, norms, (angle.cos(), angle.sin()), make.cache(2), make.nodes


@case(kernel="rotate_and_store")
def store_alone_with_normed_values(make: Maker) -> Arguments:
    q, k, v, norms, *others = rotate_and_store(make)
    return q[:, :, :0], k, v, norms and norms._replace(of_v=True), *others


@case(FOUR_REQUESTS)
def move_kv(make: Maker) -> Arguments:
    return make.layers(make.cache(make.shape.stack)), make.nodes, *make.accepted()


@case(dict(contexts=(150,)), kernel="move_kv")
def overlapping_move(make: Maker) -> Arguments:
    """Every destination is the source of the step before."""
    path = torch.tensor([[0, *range(2, make.shape.size)]] * make.batch).to(make.device)
    return *move_kv(make)[:2], path, make.indices([path.shape[1]] * make.batch)
