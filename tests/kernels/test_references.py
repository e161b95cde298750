"""The torch references against naive oracles that follow one path, or one node, at a time."""

from dataclasses import replace
from itertools import product

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from ddtree.kernels.backend import TORCH
from ddtree.kernels.cases import CASES, QWEN36_27B, Shape, arguments
from ddtree.kernels.deltanet.delta_ref import DeltaInputs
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


def rms(x, weight, eps):
    return x / (x.square().mean(-1, keepdim=True) + eps).sqrt() * weight


def recurrence(x, state, request, path):
    """The state after `path` and its last output, in float64."""
    state, out = state.double(), None
    group = x.v.shape[2] // x.k.shape[2]
    for node in path:
        q, k, v, a, b = (t[request, node].double() for t in x[:5])
        q, k = (t / (t.square().sum(-1, keepdim=True) + 1e-6).sqrt() for t in (q, k))
        out = torch.empty_like(v)
        for head, memory in enumerate(state):
            key = k[head // group]
            memory *= torch.exp(-x.a_log[head].exp() * F.softplus(a[head] + x.dt_bias[head]))
            memory += b[head].sigmoid() * torch.outer(key, v[head] - key @ memory)
            out[head] = q[head // group] @ memory / len(key) ** 0.5
    return state, out


@pytest.mark.parametrize(("page_size", "window"), [(7, 0), (0, 0), (7, 8), (0, 8)])
def test_attention(page_size, window):
    q, k_cache, v_cache, nodes, scale = args = case("tree_attention", page_size=page_size, window=window)
    out = TORCH.tree_attention(*args)
    for request, path in paths(nodes.parent):
        context = int(nodes.context[request])
        slots = [*range(context), *(context + node for node in path)][-window:]
        k, v = (torch.stack([cached(c, nodes, request, s) for s in slots]) for c in (k_cache, v_cache))
        k, v = k.repeat_interleave(3, 1), v.repeat_interleave(3, 1)
        weights = ((k * q[request, path[-1]]).sum(-1, keepdim=True) * scale).softmax(0)
        close(out[request, path[-1]], (weights * v).sum(0))


@pytest.mark.parametrize("page_size", [7, 0])
def test_rotate_and_store(page_size):
    q, k, v, norms, cos, sin, k_cache, v_cache, nodes = args = case("rotate_and_store", page_size=page_size)

    def turned(x):
        z = torch.complex(x[..., :4], x[..., 4:8]) * torch.complex(cos, sin)[:, :, None]
        return torch.cat([z.real, z.imag, x[..., 8:]], -1)

    k_expected, v_expected, k = k_cache.clone(), v_cache.clone(), turned(rms(k, *norms[1:]))
    for request, (*_, node) in paths(nodes.parent):
        cached(k_expected, nodes, request, nodes.context[request] + node).copy_(k[request, node])
        cached(v_expected, nodes, request, nodes.context[request] + node).copy_(v[request, node])
    close(TORCH.rotate_and_store(*args), turned(rms(q, norms[0], norms[2])))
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


def test_conv():
    x, weight, tail, slots, parent, saving = args = case("tree_conv")
    out = TORCH.tree_conv(*args)
    for request, path in paths(parent):
        line = torch.cat([tail[slots[request]], x[request, path].T], 1)
        close(out[request, path[-1]], F.silu(F.conv1d(line, weight[:, None], groups=len(line))[:, -1]))
    replay = saving.replay
    assert torch.equal(replay.raw, x) and torch.equal(replay.mixed, out)
    close(replay.log_decay, -saving.a_log.exp() * F.softplus(saving.a + saving.dt_bias))
    close(replay.beta, saving.b.sigmoid())


def test_commit_tails():
    raw, tails, slots, path, count = args = case("commit_tails")
    expected = tails.clone()
    for layer, request in product(range(len(tails)), range(len(path))):
        accepted = raw[layer, request, path[request, : count[request]]]
        tail = expected[layer, slots[layer, request]]
        tail.copy_(torch.cat([tail, accepted.T], 1)[:, -3:])
    TORCH.commit_tails(*args)
    assert torch.equal(tails, expected)


def test_delta():
    x, state, slots, nodes = args = case("tree_delta")
    out = TORCH.tree_delta(*args)
    for request, path in paths(nodes.parent):
        close(out[request, path[-1]], recurrence(x, state[slots[request]], request, path)[1])


def test_chain_delta():
    x, state, slots = args = case("chain_delta", size=70, contexts=(0, 0))
    before = state.clone()
    out = TORCH.chain_delta(*args)
    for request, slot in enumerate(slots):
        close(out[request, 40], recurrence(x, before[slot], request, range(41))[1])
        last_state, last_out = recurrence(x, before[slot], request, range(70))
        close(out[request, -1], last_out)
        close(state[slot], last_state)


def test_commit_states():
    replay, states, slots, path, count = args = case("commit_states")
    expected = states.clone()
    for layer, request in product(range(len(states)), range(len(path))):
        saved = replay.select(layer)
        a = (-saved.log_decay.double()).expm1().log()  # whose softplus is the saved decay
        x = DeltaInputs(*saved.heads(), a, saved.beta.double().logit(), *torch.zeros(2, a.shape[-1]))
        state = expected[layer, slots[layer, request]]
        state.copy_(recurrence(x, state, request, path[request, : count[request]])[0])
    TORCH.commit_states(*args)
    close(states, expected)


@pytest.mark.parametrize("name", ["mix_experts", "clamped_experts_with_biases"])
def test_running_every_expert_equals_running_the_chosen(name):
    """The first is the reference on a GPU. The families' tests compare the second with transformers."""
    (found,) = (case for case in CASES["mix_experts"] if case.name == name)
    x, weights, chosen, *_ = found.arguments(SHAPE, torch.device("cpu"), torch.float32)
    given = x.flatten(0, 1), weights, chosen.flatten(0, 1).long()
    close(every_expert(*given), chosen_experts(*given))


@pytest.mark.parametrize("page_size", [7, 0])
def test_move(page_size):
    cache, nodes, path, count = args = case("move_kv", page_size=page_size, size=40)
    before, expected = cache.clone(), cache.clone()
    for request, context in enumerate(nodes.context):
        for step in range(count[request]):
            source = cached(before, nodes, request, context + path[request, step])
            cached(expected, nodes, request, context + step).copy_(source)
    TORCH.move_kv(*args)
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
    tokens, parent, drawn, max_depth = args = case("accept_walk", contexts=(0,) * 40)
    path, count = TORCH.accept_walk(*args)
    for request in range(len(path)):
        walk = [0]
        for node in range(1, parent.shape[1]):
            if parent[request, node] == walk[-1] and tokens[request, node] == drawn[request, walk[-1]]:
                walk.append(node)
        assert count[request] == len(walk)
        assert path[request].tolist() == walk + [0] * (max_depth + 1 - len(walk))
    assert {1, max_depth + 1} <= set(count.tolist())


@pytest.mark.parametrize("name", TORCH.by_name())
def test_no_host_sync(name):
    """Meta tensors have no values for the host to read."""
    result = getattr(TORCH, name)(*arguments(name, QWEN36_27B, torch.device("meta"), torch.bfloat16))
    if name.startswith(("commit", "move")):
        assert result is None
    else:
        assert all(t.is_meta for t in (result if isinstance(result, tuple) else [result]))
