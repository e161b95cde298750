"""Attention's options against a naive oracle, in the reference and in every faster path."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from ddtree.kernels import backend
from ddtree.kernels.attention import attention_cpu, attention_ref
from ddtree.kernels.cases import CASES, Shape, arguments
from ddtree.kernels.errors import KernelError
from ddtree.kernels.nodes import Nodes
from ddtree.kernels.selfcheck import difference

pytest.importorskip("triton")

from ddtree.kernels.attention import attention, flash

CPU = torch.device("cpu")
DEVICE = torch.device("cuda") if torch.cuda.is_available() else CPU
SMALL = Shape(size=11, contexts=(135, 0), max_depth=5, page_size=7, heads=2, kv_heads=1, dim=24)
PATHS = {
    "reference": (attention_ref.tree_attention, CPU),
    "cpu": (attention_cpu.tree_attention, CPU),
    "triton": (attention.tree_attention, DEVICE),
}


def oracle(q, k_cache, v_cache, nodes, scale, softcap=0.0, sinks=None, kv_scales=None):
    """One node at a time, in float64."""
    out = torch.empty(q.shape, dtype=torch.float64)
    group, page_size = q.shape[2] // k_cache.shape[1], k_cache.shape[2]
    caches = [cache.cpu().double() for cache in (k_cache, v_cache)]
    if kv_scales:
        caches = [
            cache * factor.cpu().view(-1, 1, 1) for cache, factor in zip(caches, kv_scales, strict=True)
        ]
    for request, (context, depth) in enumerate(
        zip(nodes.context.tolist(), nodes.depth.tolist(), strict=True)
    ):
        for node in range(q.shape[1]):
            seen = range(node + 1) if nodes.visible is None else nodes.visible[request, node].nonzero()[:, 0]
            positions = {slot: slot for slot in range(context)}
            positions |= {context + int(other): context + depth[other] for other in seen}
            near = [s for s, p in positions.items() if abs(context + depth[node] - p) < (nodes.window or 1e9)]
            slots = torch.tensor(near)
            pages = request if nodes.table is None else nodes.table.cpu()[request, slots // page_size]
            k, v = (cache[pages, :, slots % page_size] for cache in caches)
            k, v = (t.transpose(0, 1) if nodes.table is None else t for t in (k, v))
            scores = (k.repeat_interleave(group, 1) * q[request, node].cpu()).sum(-1) * scale
            weights = (softcap * (scores / softcap).tanh() if softcap else scores).exp()
            total = weights.sum(0) + (0 if sinks is None else sinks.cpu().double().exp())
            out[request, node] = ((weights / total)[..., None] * v.repeat_interleave(group, 1)).sum(0)
    return out


def error(kernel, given, **options):
    return difference(kernel(*given, **options).double(), oracle(*given, **options))


def case(name="tree_attention", device=DEVICE, dtype=torch.float32, **changes):
    (found,) = (each for each in CASES["tree_attention"] if each.name == name)
    return found.arguments(replace(SMALL, **changes), device, dtype)


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("tree_attention", dict(window=3)),
        ("tree_attention", dict(window=130, page_size=0, contexts=(140,))),
        ("tree_attention", dict(size=1, max_depth=0, window=9)),
        ("chain_attention", dict(size=70, max_depth=69, contexts=(100, 0), heads=3)),
        ("chain_attention", dict(window=4)),
        ("capped_attention_with_sinks", dict(heads=4, kv_heads=2)),
        ("tree_attention", dict(size=3, dim=512, contexts=(40,))),
    ],
)
def test_windows_chains_caps_and_sinks(path, name, changes):
    kernel, device = PATHS[path]
    assert error(kernel, case(name, device, **changes)) < 1e-5


@pytest.mark.parametrize("path", PATHS)
def test_a_window_also_parts_nodes_that_see_later_ones(path):
    kernel, device = PATHS[path]
    q, k, v, nodes, scale = case(device=device, max_depth=10, window=3)
    assert error(kernel, (q, k, v, replace(nodes, visible=torch.ones_like(nodes.visible)), scale)) < 1e-5


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize(("fp8", "scales"), [(torch.float8_e4m3fn, 2), (torch.float8_e5m2, 1)])
def test_an_fp8_cache_is_scaled_back_and_written_to_out(path, fp8, scales):
    kernel, device = PATHS[path]
    q, k, v, nodes, scale = case(device=device, kv_heads=2)
    given = q, k.to(fp8), v.to(fp8), nodes, scale
    kv_scales = tuple(torch.tensor([[0.5, 1.5], [3.0, 0.1]], device=device)[:, :scales])
    out = torch.empty(q.shape, device=device)
    assert kernel(*given, kv_scales=kv_scales, out=out) is out
    assert difference(out.double(), oracle(*given, kv_scales=kv_scales)) < 1e-5


@pytest.mark.parametrize("fp8", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_every_finite_fp8_value_is_read_exactly(fp8):
    values = torch.arange(256, dtype=torch.uint8).view(fp8).float().nan_to_num(0, 0, 0).to(DEVICE)
    v = values.to(fp8).view(1, 1, 1, 256)
    nodes = Nodes.chain(torch.zeros(1, dtype=torch.int64, device=DEVICE), 1, 0)
    q = torch.zeros(1, 1, 1, 256, dtype=torch.float16, device=DEVICE)
    assert torch.equal(attention.tree_attention(q, v, v, nodes, 1.0).flatten().float(), values)


@pytest.mark.parametrize("wide", [True, False])
def test_both_tilings_of_16_bit_rows(wide):
    given = case(dtype=torch.float16, size=45, heads=3, contexts=(300, 0))
    assert difference(attention.tree_attention(*given, wide=wide).double(), oracle(*given)) < 2e-3


def test_a_strided_out_is_refused():
    given = case()
    with pytest.raises(KernelError, match="contiguous"):
        attention.tree_attention(*given, out=given[0])


def test_consecutive_pages_on_a_cpu():
    q, k, v, nodes, scale = case(device=CPU, window=20)
    order = nodes.table.flatten()
    ordered = replace(nodes, table=torch.arange(len(order)).view_as(nodes.table))
    assert error(attention_cpu.tree_attention, (q, k[order], v[order], ordered, scale)) < 1e-5


def varlen(
    calls, *, q, k, v, cu_seqlens_q, seqused_k, block_table, softmax_scale, softcap, fa_version, **rest
):
    """A stand-in for vLLM's function, with its checks, its layouts, and its results for no keys."""
    assert rest["return_softmax_lse"] and not rest["causal"] and seqused_k.max() <= rest["max_seqlen_k"]
    assert {t.dtype for t in (cu_seqlens_q, seqused_k, block_table)} == {torch.int32}
    assert len(block_table) == len(seqused_k) == len(cu_seqlens_q) - 1
    assert fa_version == 3 or (k.shape[1] % 16 == 0 and rest["num_splits"] <= 1)
    calls.append(fa_version)
    out, log_sum = torch.empty_like(q), q.new_empty(q.shape[1], len(q), dtype=torch.float32)
    for request, length in enumerate(seqused_k.tolist()):
        rows = slice(*cu_seqlens_q[request : request + 2].tolist())
        keys, values = (
            cache[block_table[request]].flatten(0, 1)[:length].repeat_interleave(q.shape[1] // k.shape[2], 1)
            for cache in (k, v)
        )
        scores = torch.einsum("nhd,shd->hns", q[rows].float(), keys.float()) * softmax_scale
        scores = softcap * (scores / softcap).tanh() if softcap else scores
        out[rows] = torch.einsum("hns,shd->nhd", scores.softmax(-1), values.float())
        log_sum[:, rows] = scores.logsumexp(-1)
    if fa_version == 2 and not seqused_k.all():
        log_sum.fill_(torch.inf)  # it writes them to rows of other requests
    return out, log_sum


@pytest.mark.parametrize(
    ("version", "name", "changes", "used"),
    [
        (3, "tree_attention", {}, True),
        (3, "tree_attention", dict(page_size=0, size=1, max_depth=0), True),
        (3, "capped_attention_with_sinks", dict(heads=4, kv_heads=2), True),
        (2, "chain_attention", dict(page_size=16, size=33, max_depth=32), True),
        (2, "chain_attention", dict(page_size=7, size=33, max_depth=32), False),
        (2, "tree_attention", dict(page_size=16), False),
        (3, "tree_attention", dict(window=3), False),
        (3, "tree_attention", dict(dim=20), False),
        (3, "tree_attention", dict(contexts=(0,)), False),
    ],
)
def test_flash_attention_takes_the_context_where_it_can(monkeypatch, version, name, changes, used):
    monkeypatch.setattr(flash, "VERSION_2_LEAST_NODES", 32)
    calls = []
    given = case(name, dtype=torch.float16, **changes)
    out = flash.FlashAttention(partial(varlen, calls), version)(*given)
    assert calls == [version] * used
    assert difference(out.double(), oracle(*given)) < 2e-3


def test_the_self_check_reaches_both_versions_of_flash_attention():
    given = [
        each.arguments(shape, torch.device("meta"), torch.bfloat16)[:4]
        for each in CASES["tree_attention"]
        for shape in each.checked
    ]
    for version in (2, 3):
        assert any(flash.FlashAttention(varlen, version).takes(*each) for each in given)


def test_the_self_check_reaches_our_own_tiles_beside_flash_attention(monkeypatch):
    launched = set()

    def note(kernel, grid, ROWS=None, context_out_ptr=None, visible_ptr=None, **others):
        form = "after flash" if context_out_ptr is not None else "chain" if visible_ptr is None else "tree"
        launched.add("merge" if kernel is attention.merge else (ROWS, form))

    def shapes_only(q, **others):
        return q, q.new_empty(q.shape[1], len(q), dtype=torch.float32)

    monkeypatch.setattr(attention, "launch", note)
    for each in CASES["tree_attention"]:
        for shape in each.checked:
            flash.FlashAttention(shapes_only, 3)(*each.arguments(shape, torch.device("meta"), torch.bfloat16))
    assert launched >= {(16, "after flash"), (64, "after flash"), (128, "tree"), (128, "chain"), "merge"}


def test_flash_attention_is_checked_first_and_narrow_tiles_last(monkeypatch):
    with_flash, offered = flash.FlashAttention(varlen, 3), {}
    monkeypatch.setattr(flash, "find", lambda device: with_flash)
    monkeypatch.setattr(
        backend, "first_that_works", lambda name, kernels, *rest: offered.setdefault(name, kernels)
    )
    backend.checked(backend.triton_kernels(), DEVICE, torch.float16)
    first, second, last = offered["tree_attention"]
    assert (first, second, last.keywords) == (with_flash, attention.tree_attention, {"wide": False})


@pytest.mark.skipif(DEVICE == CPU, reason="needs a GPU")
def test_real_flash_attention_follows_the_context_in_a_graph():
    if not (kernel := flash.find(DEVICE)):
        pytest.skip("needs vLLM")
    shape = Shape(size=260, contexts=(900, 0), page_size=16, dim=256)
    q, k, v, nodes, scale = arguments("tree_attention", shape, DEVICE, torch.bfloat16)
    kernel(q, k, v, nodes, scale)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = kernel(q, k, v, nodes, scale)
    nodes.context[0] = 333
    graph.replay()
    assert difference(out.double(), oracle(q, k, v, nodes, scale)) < 2e-2
