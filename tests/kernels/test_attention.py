"""Attention's options against a naive oracle, in the reference and in every faster path."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from ddtree.kernels import backend
from ddtree.kernels.attention import attention_cpu, attention_ref
from ddtree.kernels.attention.attention_ref import Scoring
from ddtree.kernels.cases import CASES, QWEN36_27B, Shape, arguments
from ddtree.kernels.errors import KernelError
from ddtree.kernels.nodes import Nodes
from ddtree.kernels.selfcheck import difference

pytest.importorskip("triton")

from ddtree.kernels.attention import attention, flash

CPU = torch.device("cpu")
DEVICE = torch.device("cuda") if torch.cuda.is_available() else CPU
SMALL = Shape(size=11, contexts=(135, 0), max_depth=5, page_size=7, heads=2, kv_heads=1, dim=24)
RAGGED = dict(served=True, contexts=(20, 300, 9, 0, 140), index=torch.int32)
FP8 = dict(fp8=torch.float8_e4m3fn, dim=32, heads=4, kv_heads=2)
PATHS = {
    "reference": (attention_ref.tree_attention, CPU),
    "cpu": (attention_cpu.tree_attention, CPU),
    "triton": (attention.tree_attention, DEVICE),
}


def oracle(q, k_cache, v_cache, nodes, scoring, *others):
    """One node at a time, in float64. Rows that are no node's stay 0, as in a case's `out`."""
    scale, softcap, sinks, kv_scales, _ = scoring
    result = torch.zeros(q.shape, dtype=torch.float64)
    q, out = q.flatten(0, -3), result.flatten(0, -3)
    starts = range(0, len(q) + 1, nodes.size) if nodes.starts is None else nodes.starts.tolist()
    group, page_size = q.shape[1] // k_cache.shape[1], k_cache.shape[2]
    caches = [cache.cpu().double() for cache in (k_cache, v_cache)]
    if kv_scales:
        caches = [
            cache * factor.cpu().view(-1, 1, 1) for cache, factor in zip(caches, kv_scales, strict=True)
        ]
    for request, (context, depth) in enumerate(
        zip(nodes.context.tolist(), nodes.depth.tolist(), strict=True)
    ):
        for node, row in enumerate(range(starts[request], starts[request + 1])):
            seen = range(node + 1) if nodes.visible is None else nodes.visible[request, node].nonzero()[:, 0]
            positions = {slot: slot for slot in range(context)}
            positions |= {context + int(other): context + depth[other] for other in seen}
            near = [s for s, p in positions.items() if abs(context + depth[node] - p) < (nodes.window or 1e9)]
            slots = torch.tensor(near)
            pages = request if nodes.table is None else nodes.table.cpu()[request, slots // page_size]
            k, v = (cache[pages, :, slots % page_size] for cache in caches)
            k, v = (t.transpose(0, 1) if nodes.table is None else t for t in (k, v))
            scores = (k.repeat_interleave(group, 1) * q[row].cpu()).sum(-1) * scale
            weights = (softcap * (scores / softcap).tanh() if softcap else scores).exp()
            total = weights.sum(0) + (0 if sinks is None else sinks.cpu().double().exp())
            out[row] = ((weights / total)[..., None] * v.repeat_interleave(group, 1)).sum(0)
    return result


def error(kernel, given, **options):
    return difference(kernel(*given, **options).double(), oracle(*given, **options))


def case(name="tree_attention", device=DEVICE, dtype=torch.float32, **changes):
    (named,) = (each for each in CASES["tree_attention"] if each.name == name)
    return named.arguments(replace(SMALL, **changes), device, dtype)


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("tree_attention", dict(window=3)),
        ("tree_attention", dict(window=130, page_size=0, contexts=(140,))),
        ("tree_attention", dict(size=1, max_depth=0, window=9)),
        ("chain_attention", dict(size=70, max_depth=69, contexts=(100, 0), heads=3)),
        ("chain_attention", dict(window=4)),
        ("tree_attention", dict(heads=4, kv_heads=2, softcap=2.0, sinks=True)),
        ("tree_attention", dict(size=3, dim=512, contexts=(40,))),
        ("tree_attention", RAGGED),
        ("tree_attention", RAGGED | dict(window=70, sinks=True, heads=6, kv_heads=2)),
        ("chain_attention", RAGGED | dict(size=40, max_depth=39, contexts=(20, 150))),
    ],
)
def test_windows_chains_caps_and_sinks(path, name, changes):
    kernel, device = PATHS[path]
    assert error(kernel, case(name, device, **changes)) < 1e-5


@pytest.mark.parametrize("path", PATHS)
def test_a_window_also_parts_nodes_that_see_later_ones(path):
    kernel, device = PATHS[path]
    q, k, v, nodes, scoring, _ = case(device=device, max_depth=10, window=3)
    assert error(kernel, (q, k, v, replace(nodes, visible=torch.ones_like(nodes.visible)), scoring)) < 1e-5


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize(("fp8", "scales"), [(torch.float8_e4m3fn, 2), (torch.float8_e5m2, 1)])
def test_an_fp8_cache_is_scaled_back_and_written_to_out(path, fp8, scales):
    kernel, device = PATHS[path]
    q, k, v, nodes, scoring, _ = case(device=device, kv_heads=2)
    kv_scales = tuple(torch.tensor([[0.5, 1.5], [3.0, 0.1]], device=device)[:, :scales])
    given = q, k.to(fp8), v.to(fp8), nodes, scoring._replace(kv_scales=kv_scales)
    out = torch.empty(q.shape, device=device)
    assert kernel(*given, out=out) is out
    assert difference(out.double(), oracle(*given)) < 1e-5


@pytest.mark.parametrize("fp8", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_every_finite_fp8_value_is_read_exactly(fp8):
    values = torch.arange(256, dtype=torch.uint8).view(fp8).float().nan_to_num(0, 0, 0).to(DEVICE)
    v = values.to(fp8).view(1, 1, 1, 256)
    nodes = Nodes.chain(torch.zeros(1, dtype=torch.int64, device=DEVICE), 1, 0)
    q = torch.zeros(1, 1, 1, 256, dtype=torch.float16, device=DEVICE)
    assert torch.equal(attention.tree_attention(q, v, v, nodes, Scoring(1.0)).flatten().float(), values)


@pytest.mark.parametrize("wide", [True, False])
def test_both_tilings_of_16_bit_rows(wide):
    given = case(dtype=torch.float16, size=45, heads=3, contexts=(300, 0))
    assert difference(attention.tree_attention(*given, wide=wide).double(), oracle(*given)) < 2e-3


def test_a_long_request_gets_more_programs_than_its_short_neighbours(monkeypatch):
    launches = []
    launch = attention.launch
    monkeypatch.setattr(attention, "launch", lambda *a, **k: launches.append(k) or launch(*a, **k))
    monkeypatch.setattr(attention, "processors", lambda device: 8)  # 16 programs at a time
    given = case(size=2, max_depth=1, contexts=(30, 30, 1270, 30, 30), page_size=64)
    assert error(attention.tree_attention, given) < 1e-5
    assert launches[0]["scratch"].spans[::2, 1].tolist() == [0, 0, 10, 0, 0]  # An even share would be 3.


def test_a_strided_out_is_refused():
    given = case()[:5]
    with pytest.raises(KernelError, match="contiguous"):
        attention.tree_attention(*given, out=given[0])


def test_consecutive_pages_on_a_cpu():
    q, k, v, nodes, scoring, _ = case(device=CPU, window=20)
    order = nodes.table.flatten()
    ordered = replace(nodes, table=torch.arange(len(order)).view_as(nodes.table))
    assert error(attention_cpu.tree_attention, (q, k[order], v[order], ordered, scoring)) < 1e-5


def varlen(
    calls, *, q, k, v, cu_seqlens_q, seqused_k, block_table, softmax_scale, softcap, fa_version, **rest
):
    """A stand-in for vLLM's function, with its checks, its layouts, and its results for no keys."""
    assert rest["return_softmax_lse"] and not rest["causal"] and seqused_k.max() <= rest["max_seqlen_k"]
    assert {t.dtype for t in (cu_seqlens_q, seqused_k, block_table)} == {torch.int32}
    assert len(block_table) == len(seqused_k) == len(cu_seqlens_q) - 1
    assert fa_version == 3 or (k.shape[1] % 16 == 0 and rest["num_splits"] <= 1)
    calls.append(fa_version)
    assert q.dtype == k.dtype and cu_seqlens_q.diff().max() <= rest["max_seqlen_q"]
    if q.dtype == torch.float8_e4m3fn:
        assert {rest[f"{name}_descale"].shape for name in "qkv"} == {(len(seqused_k), k.shape[2])}
        q = q.half() * rest["q_descale"][0].repeat_interleave(q.shape[1] // k.shape[2])[:, None].half()
        k, v = k.float() * rest["k_descale"][0, :, None], v.float() * rest["v_descale"][0, :, None]
    out, log_sum = torch.full_like(q, torch.nan), torch.full((q.shape[1], len(q)), torch.nan, device=q.device)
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
        (3, "tree_attention", dict(heads=4, kv_heads=2, softcap=2.0, sinks=True), True),
        (3, "tree_attention", RAGGED, True),
        (3, "tree_attention", FP8 | RAGGED | dict(rounds_q=True), True),
        (3, "tree_attention", FP8, False),
        (3, "tree_attention", FP8 | dict(rounds_q=True, fp8=torch.float8_e5m2), False),
        (2, "chain_attention", FP8 | dict(rounds_q=True, page_size=16, size=33, max_depth=32), False),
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
        for shape in each.shapes()
    ]
    for version in (2, 3):
        assert any(flash.FlashAttention(varlen, version).takes(*each) for each in given)


def test_the_self_check_reaches_our_own_tiles_beside_flash_attention(monkeypatch):
    launched = set()

    def note(kernel, grid, *given, form=None, context_part=None, visible_ptr=None, **others):
        kind = "after flash" if context_part else "chain" if visible_ptr is None else "tree"
        launched.add("merge" if kernel is attention.merge else (form.ROWS.value, kind))

    def shapes_only(q, **others):
        return q, q.new_empty(q.shape[1], len(q), dtype=torch.float32)

    monkeypatch.setattr(attention, "launch", note)
    for each in CASES["tree_attention"]:
        for shape in (*each.shapes(QWEN36_27B), *each.shapes(replace(QWEN36_27B, window=270))):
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
    q, k, v, nodes, scoring, _ = arguments("tree_attention", shape, DEVICE, torch.bfloat16)
    kernel(q, k, v, nodes, scoring)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = kernel(q, k, v, nodes, scoring)
    nodes.context[0] = 333
    graph.replay()
    assert difference(out.double(), oracle(q, k, v, nodes, scoring)) < 2e-2
