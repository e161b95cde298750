"""Both tree builders against a best-first heap."""

import heapq
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ddtree.kernels.backend import TORCH, triton_kernels


@st.composite
def lattices(draw):
    """tokens, logq and next_state [depth, M, K]. Edges come in any order; sums of quarters tie exactly."""
    shape = draw(st.tuples(st.integers(1, 4), st.integers(1, 3), st.integers(1, 4)))
    size = math.prod(shape)
    logq = st.sampled_from([-0.25, -0.5, -1.0, -2.75, 0.0, -math.inf])
    logq, states = (
        draw(st.lists(values, min_size=size, max_size=size))
        for values in (logq, st.integers(0, shape[1] - 1))
    )
    return (
        torch.arange(1, size + 1).view(shape),
        torch.tensor(logq).view(shape),
        torch.tensor(states).view(shape),
    )


def best_first(tokens, logq, next_state, anchor, budget):
    """(token, parent, depth, score) of each node."""
    nodes, heap = [], [(0.0, 0, -1, 0, anchor, 0)]
    while heap and len(nodes) <= budget:
        cost, depth, parent, _, token, state = heapq.heappop(heap)
        if depth < len(logq):
            edges = zip(logq[depth][state], tokens[depth][state], next_state[depth][state], strict=True)
            for edge, (step, *child) in enumerate(edges):
                if step > -math.inf:
                    heapq.heappush(heap, (cost - step, depth + 1, len(nodes), edge, *child))
        nodes.append((token, parent, depth, -cost))
    return nodes + [(0, -1, 0, -math.inf)] * (budget + 1 - len(nodes))


def assert_equals_heap(kernels, device, lattice, budget):
    anchor = torch.tensor([99], device=device)
    tree = kernels.best_prefixes(*(t[None].to(device) for t in lattice), anchor, budget)
    expected = best_first(*(t.tolist() for t in lattice), 99, budget)
    assert list(zip(*(t[0].tolist() for t in tree), strict=True)) == expected


@settings(max_examples=200, deadline=None, derandomize=True)
@given(lattices(), st.integers(0, 40))
def test_reference_equals_heap(lattice, budget):
    assert_equals_heap(TORCH, "cpu", lattice, budget)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(lattices(), st.integers(0, 20))
def test_triton_equals_heap(lattice, budget):
    pytest.importorskip("triton")
    assert_equals_heap(triton_kernels(), "cuda" if torch.cuda.is_available() else "cpu", lattice, budget)
