import heapq

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ddtree import DDTreeError
from ddtree.builders import TreeSpec
from ddtree.kernels.backend import TORCH
from ddtree.tree import History, Lattice

HISTORY = History(torch.tensor([[5]]), torch.tensor([0]), 0, torch.tensor([0]), torch.tensor([0.0]))


def build(name, logits, budget=None, width=None):
    """The token paths of the tree's real nodes."""
    builder = TreeSpec(name, budget, width).builder(len(logits))
    tree = builder(Lattice.from_logits(logits[None], builder.width), HISTORY, TORCH)
    assert tree.tokens.shape == (1, builder.budget + 1)
    paths = {0: ()}
    for node, parent in enumerate(tree.parent[0].tolist()):
        if parent >= 0:
            paths[node] = (*paths[parent], int(tree.tokens[0, node]))
            assert len(paths[node]) == tree.depth[0, node] <= tree.max_depth
    return list(paths.values())[1:]


@settings(deadline=None, derandomize=True)
@given(st.integers(1, 6), st.integers(1, 80), st.integers(1, 8), st.floats(0.5, 5), st.integers(0, 2**31))
def test_ddtree_equals_a_best_first_heap(depth, budget, width, sharpness, seed):
    logits = sharpness * torch.randn(depth, 8, generator=torch.Generator().manual_seed(seed))
    logq, tokens = logits.log_softmax(-1).topk(width)
    heap, expected = [(0.0, ())], []
    while heap and len(expected) <= budget:
        cost, path = heapq.heappop(heap)
        expected.append(path)
        for rank in range(width if len(path) < depth else 0):
            heapq.heappush(heap, (float(cost - logq[len(path), rank]), (*path, int(tokens[len(path), rank]))))
    assert sorted(build("ddtree", logits, budget, width)) == sorted(expected[1:])


def test_the_chain_is_the_top_path():
    logits = torch.randn(6, 20)
    top = tuple(logits.argmax(-1).tolist())
    assert build("chain", logits, width=4) == [top[:n] for n in range(1, 7)]
    assert build("chain", logits, budget=2) == [top[:1], top[:2]]


def test_a_fixed_tree_has_the_given_widths():
    logits = -torch.arange(5.0).repeat(4, 1)
    expected = {(a,) for a in range(3)} | {(a, b, *c) for a in range(3) for b in range(2) for c in ((), (0,))}
    assert set(build("fixed", logits, width=[3, 2, 1])) == expected
    assert build("fixed", logits, budget=3, width=[3, 2, 1]) == [(0,), (0, 0), (0, 0, 0)]


def test_the_largest_budget():
    assert len(set(build("ddtree", torch.randn(15, 200), 1024))) == 1024


@pytest.mark.parametrize(
    ("name", "budget", "width", "message"),
    [
        ("oak", 4, None, "unknown tree"),
        ("ddtree", -1, None, "budget"),
        ("ddtree", 1025, None, "1024"),
        ("ddtree", 4, 0, "width"),
        ("ddtree", 4, [2, 2], "only the fixed tree"),
        ("fixed", None, [9, 9, 9, 9], "set a budget"),
    ],
)
def test_bad_settings_are_refused(name, budget, width, message):
    with pytest.raises(DDTreeError, match=message):
        TreeSpec(name, budget, width).builder(4)
