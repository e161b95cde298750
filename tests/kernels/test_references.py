"""The torch references against naive oracles that follow one path, or one node, at a time."""

from dataclasses import replace
from itertools import product

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from ddtree.kernels.attention import attention_cpu
from ddtree.kernels.backend import TORCH
from ddtree.kernels.cases import CASES, QWEN36_27B, Shape, arguments
from ddtree.kernels.experts.experts_ref import chosen_experts, every_expert

SHAPE = Shape(
    size=13, contexts=(30, 0, 5, 9), max_depth=5, page_size=7, dim=16, rotary=8, key_heads=2, value_heads=4
)


def case(name, **changes):
    return arguments(name, replace(SHAPE, **changes), torch.device("cpu"), torch.float32)


def close(got, expected):
    assert_close(got.double(), expected.double(), atol=2e-5, rtol=1e-5, equal_nan=True)


def paths(parent):
    """(request, the nodes from the root down) for every node."""
    for request, above in enumerate(parent.tolist()):
        for node in range(len(above)):
            path = [node]
            while above[path[0]] >= 0:
                path.insert(0, above[path[0]])
            yield request, path


def cached(cache, nodes, request, slot):
    """A view [..., G, D] of one slot."""
    if nodes.table is None:
        return cache[..., request, :, slot, :]
    column, offset = divmod(int(slot), cache.shape[-2])
    return cache[..., int(nodes.table[request, column]), :, offset, :]


def rowed_paths(nodes):
    """(request, the rows from the root down) for every node that has a row."""
    starts = first_rows(nodes)
    for request, path in paths(nodes.parent):
        if starts[request] + path[-1] < starts[request + 1]:
            yield request, [starts[request] + node for node in path]


def first_rows(nodes):
    return range(0, nodes.parent.numel() + 1, nodes.size) if nodes.starts is None else nodes.starts.tolist()


dense_and_ragged = pytest.mark.parametrize("served", [False, True])


def rms(x, weight, eps):
    return x / (x.square().mean(-1, keepdim=True) + eps).sqrt() * weight


def recurrence(x, state, rows):
    """The state after `rows` of one layer's replay and their last output, in float64."""
    state, out = state.double(), None
    for row in rows:
        q, k, v = (t[row].double() for t in x.heads())
        q, k = (t / (t.square().sum(-1, keepdim=True) + 1e-6).sqrt() for t in (q, k))
        group = len(v) // len(k)
        out = torch.empty_like(v)
        for head, memory in enumerate(state):
            key = k[head // group]
            memory *= x.log_decay[row, head].exp()
            memory += x.beta[row, head] * torch.outer(key, v[head] - key @ memory)
            out[head] = q[head // group] @ memory / len(key) ** 0.5
    return state, out


@pytest.mark.parametrize(("page_size", "window"), [(7, 0), (0, 0), (7, 8), (0, 8)])
def test_attention(page_size, window):
    q, k_cache, v_cache, nodes, scoring, _ = args = case("tree_attention", page_size=page_size, window=window)
    out = TORCH.tree_attention(*args)
    for request, path in paths(nodes.parent):
        context = int(nodes.context[request])
        slots = [*range(context), *(context + node for node in path)][-window:]
        k, v = (torch.stack([cached(c, nodes, request, s) for s in slots]) for c in (k_cache, v_cache))
        k, v = k.repeat_interleave(3, 1), v.repeat_interleave(3, 1)
        weights = ((k * q[request, path[-1]]).sum(-1, keepdim=True) * scoring.scale).softmax(0)
        close(out[request, path[-1]], (weights * v).sum(0))


@pytest.mark.parametrize("page_size", [7, 0])
def test_rotate_and_store(page_size):
    q, k, v, norms, (cos, sin), (k_cache, v_cache), nodes = args = case(
        "rotate_and_store", page_size=page_size
    )

    def turned(x):
        z = torch.complex(x[..., :4], x[..., 4:8]) * torch.complex(cos, sin)[:, :, None]
        return torch.cat([z.real, z.imag, x[..., 8:]], -1)

    k_expected, v_expected, k = k_cache.clone(), v_cache.clone(), turned(rms(k, norms.k, norms.eps))
    for request, (*_, node) in paths(nodes.parent):
        cached(k_expected, nodes, request, nodes.context[request] + node).copy_(k[request, node])
        cached(v_expected, nodes, request, nodes.context[request] + node).copy_(v[request, node])
    close(TORCH.rotate_and_store(*args), turned(rms(q, norms.q, norms.eps)))
    close(k_cache, k_expected)
    close(v_cache, v_expected)


def test_norms_and_gates():
    x, update, weight, eps = case("add_norm")
    close(
        torch.stack(TORCH.add_norm(x, update, weight, eps)),
        torch.stack([x + update, rms(x + update, weight, eps)]),
    )
    close(TORCH.add_norm(x, None, weight, eps)[1], rms(x, weight, eps))
    x, gate, weight, eps = case("gated_norm")
    sigmoid = 1 / (1 + (-gate).exp())
    close(TORCH.gated_norm(x, gate, weight, eps), rms(x, weight, eps) * gate * sigmoid)
    close(TORCH.silu_gate(x, gate), x * gate * sigmoid)
    close(TORCH.sigmoid_gate(x, gate), x * sigmoid)


@dense_and_ragged
def test_conv(served):
    (x, a, b), weights, tail, slots, nodes, out = args = case("tree_conv", served=served)
    TORCH.tree_conv(*args)
    for request, rows in rowed_paths(nodes):
        line = torch.cat([tail[slots[request]], x[rows].T], 1)
        close(out.mixed[rows[-1]], F.silu(F.conv1d(line, weights.conv[:, None], groups=len(line))[:, -1]))
    close(out.raw, x)
    close(out.log_decay, -weights.a_log.exp() * F.softplus(a + weights.dt_bias))
    close(out.beta, b.sigmoid())


@dense_and_ragged
def test_commit_tails(served):
    raw, tails, slots, nodes, path, count = args = case("commit_tails", served=served)
    expected, slots = torch.stack(list(tails)), list(slots)
    for layer, request in product(range(len(tails)), range(len(path))):
        accepted = raw[layer, first_rows(nodes)[request] + path[request, : count[request]]]
        tail = expected[layer, slots[layer][request]]
        tail.copy_(torch.cat([tail, accepted.T], 1)[:, -3:])
    TORCH.commit_tails(*args)
    assert torch.equal(torch.stack(list(tails)), expected)


@dense_and_ragged
def test_delta(served):
    x, state, slots, nodes, out = args = case("tree_delta", served=served)
    TORCH.tree_delta(*args)
    for request, rows in rowed_paths(nodes):
        close(out[rows[-1]], recurrence(x, state[slots[request]], rows)[1])
    assert not out[first_rows(nodes)[-1] :].any()


def test_chain_delta():
    x, state, slots, _, out = args = case("chain_delta", size=70, contexts=(0, 0))
    before = state.clone()
    TORCH.chain_delta(*args)
    for first, slot in zip((0, 70), slots, strict=True):
        close(out[first + 40], recurrence(x, before[slot], range(first, first + 41))[1])
        last_state, last_out = recurrence(x, before[slot], range(first, first + 70))
        close(out[first + 69], last_out)
        close(state[slot], last_state)


@dense_and_ragged
def test_commit_states(served):
    replay, states, slots, nodes, path, count = args = case("commit_states", served=served)
    expected, slots = torch.stack(list(states)), list(slots)
    for layer, request in product(range(len(states)), range(len(path))):
        rows = first_rows(nodes)[request] + path[request, : count[request]]
        state = expected[layer, slots[layer][request]]
        state.copy_(recurrence(replay.select(layer), state, rows)[0])
    TORCH.commit_states(*args)
    close(torch.stack(list(states)), expected)


@pytest.mark.parametrize("name", ["mix_experts", "clamped_experts_with_biases"])
def test_running_every_expert_equals_running_the_chosen(name):
    """The first is the reference on a GPU. The families' tests compare the second with transformers."""
    (named,) = (case for case in CASES["mix_experts"] if case.name == name)
    x, weights, chosen, *_ = named.arguments(SHAPE, torch.device("cpu"), torch.float32)
    given = x.flatten(0, 1), weights, chosen.flatten(0, 1).long()
    close(every_expert(*given), chosen_experts(*given))


@pytest.mark.parametrize("move_kv", [TORCH.move_kv, attention_cpu.move_kv])
@pytest.mark.parametrize("page_size", [7, 0])
def test_move(page_size, move_kv):
    cache, nodes, path, count = args = case("move_kv", page_size=page_size, size=40)
    before, expected = cache.clone(), cache.clone()
    for request, context in enumerate(nodes.context):
        for step in range(count[request]):
            source = cached(before, nodes, request, context + path[request, step])
            cached(expected, nodes, request, context + step).copy_(source)
    move_kv(*args)
    close(cache, expected)
    assert not torch.equal(cache.nan_to_num(), before.nan_to_num())


@pytest.mark.parametrize("max_depth", [1, 4, 7, 12])
def test_ancestor_mask(max_depth):
    parent, _ = case("ancestor_mask", max_depth=max_depth)
    parent[0, -1] = -1  # padding
    mask = TORCH.ancestor_mask(parent, max_depth)
    for request, path in paths(parent):
        assert mask[request, path[-1]].nonzero().flatten().tolist() == path


def test_walk():
    tokens, parent, drawn, max_depth = args = case("accept_walk", contexts=(0,) * 80)
    path, count = TORCH.accept_walk(*args)
    for request, draws in enumerate(drawn):
        walk = [0]
        for node in range(1, len(draws)):
            if parent[request, node] == walk[-1] and tokens[request, node] == draws[walk[-1]]:
                walk.append(node)
        assert count[request] == len(walk)
        assert path[request].tolist() == walk + [0] * (max_depth + 1 - len(walk))
    assert {1, max_depth + 1} <= set(count.tolist())


@dense_and_ragged
@pytest.mark.parametrize("name", TORCH.by_name())
def test_no_host_sync(name, served):
    """Meta tensors have no values for the host to read."""
    shape = replace(QWEN36_27B, served=served)
    result = getattr(TORCH, name)(*arguments(name, shape, torch.device("meta"), torch.bfloat16))
    if name.startswith(("commit", "move")) or name.endswith(("conv", "delta")):
        assert result is None
    else:
        assert all(t.is_meta for t in (result if isinstance(result, tuple) else [result]))
