"""Each Triton kernel against its reference: on a GPU if there is one, else in the interpreter."""

from dataclasses import replace

import pytest
import torch

from ddtree.kernels.backend import TORCH, triton_kernels
from ddtree.kernels.cases import CASES, QWEN36_27B, Shape, arguments
from ddtree.kernels.selfcheck import TOLERANCE, compare, difference

pytest.importorskip("triton")

TRITON = triton_kernels()
CPU = torch.device("cpu")
DEVICE = torch.device("cuda") if torch.cuda.is_available() else CPU
NAMES = list(TORCH.by_name())
on_gpu = pytest.mark.skipif(DEVICE == CPU, reason="needs a GPU")

TINY = Shape(
    contexts=(5,), hidden=16, mlp=16, heads=1, kv_heads=1, dim=16, rotary=16, stack=1, value_heads=1,
    key_dim=16, value_dim=16, experts=2, top_k=1, expert_hidden=16, expert_width=16,
)  # fmt: skip
SHAPES = {
    "awkward": Shape(
        size=35, contexts=(131, 0, 7, 20), page_size=7, hidden=50, mlp=50, heads=3, kv_heads=1, dim=24,
        rotary=12, key_dim=24, value_dim=40, index=torch.int32, experts=5, top_k=2,
        expert_hidden=70, expert_width=34,
    ),
    "dense": Shape(
        size=18, contexts=(3, 40), page_size=0, heads=4, dim=32, head_norms=False, key_heads=2, value_heads=4,
        key_dim=16, value_dim=16, states=1,
    ),
    "served": replace(
        TINY, size=35, contexts=(131, 0, 7, 20, 3), heads=3, value_heads=2, served=True, index=torch.int32
    ),
    "served_roots": replace(TINY, size=1, max_depth=0, contexts=(9, 0, 7, 20), served=True),
    "one_node": Shape(size=1, max_depth=0),
    "chain": replace(TINY, size=70, max_depth=69),
    "largest": replace(TINY, size=1025, max_depth=24, width=40),
}  # fmt: skip


def error(name, shape, dtype=torch.float32):
    return compare(name, getattr(TRITON, name), getattr(TORCH, name), shape, DEVICE, dtype)


def edited_error(name, shape, edit):
    """The error on arguments that `edit` has changed."""
    ours, theirs = (edit(*arguments(name, shape, device, torch.float32)) for device in (DEVICE, CPU))
    return difference((getattr(TRITON, name)(*ours), ours), (getattr(TORCH, name)(*theirs), theirs))


OWN_TESTS = {"draw_tokens", "top_tokens"}  # they vary with the vocabulary, not with the tree
RAGGED = {
    "tree_attention",
    "tree_conv",
    "tree_delta",
    "commit_tails",
    "commit_states",
    "move_kv",
    "accept_walk",
}
# The others' loops have all turned twice in "chain", and would take a minute at the largest size.
BOUNDED_BY_THE_BUDGET = {"best_prefixes", "ancestor_mask", "accept_walk"}


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        (name, shape)
        for name in NAMES
        for shape in SHAPES
        if name not in OWN_TESTS and (shape != "largest" or name in BOUNDED_BY_THE_BUDGET)
        if name in RAGGED or not SHAPES[shape].served
    ],
)
def test_float32(name, shape):
    assert error(name, SHAPES[shape]) < 1e-5


@pytest.mark.parametrize("dtype", [torch.float16, pytest.param(torch.bfloat16, marks=on_gpu)], ids=str)
@pytest.mark.parametrize("name", NAMES)
def test_16_bits_pass_the_self_check_with_room_to_spare(name, dtype):
    if DEVICE == CPU and name in ("tree_attention", "draw_tokens"):
        pytest.skip("slow in the interpreter, and it has a test file of its own")
    for case in CASES[name]:
        for shape in case.shapes():
            worst = compare(case, getattr(TRITON, name), getattr(TORCH, name), shape, DEVICE, dtype)
            assert worst < TOLERANCE[dtype] / 2, (case.name, shape)


@pytest.mark.parametrize("page_size", [0, 16])
@pytest.mark.parametrize("window", [1, 4, 150])
def test_attention_window(window, page_size):
    shape = replace(TINY, size=9, contexts=(200, 2), window=window, page_size=page_size)
    assert error("tree_attention", shape) < 1e-5


def test_attention_ignores_pages_before_the_window():
    def free_first_page(q, k, v, nodes, scoring, _):
        k[nodes.table[0, 0]] = v[nodes.table[0, 0]] = torch.nan
        return q, k, v, nodes, scoring

    shape = replace(TINY, size=5, contexts=(40,), window=17)
    assert edited_error("tree_attention", shape, free_first_page) < 1e-5


@pytest.mark.parametrize("dim", [80, 128, 256])
def test_attention_head_sizes(dim):
    assert error("tree_attention", replace(TINY, size=7, heads=3, dim=dim, contexts=(70,))) < 1e-5


def test_attention_with_a_loose_bound_on_the_context():
    """Most splits are then empty for the short request, and over 16 hold keys for the long one."""

    def loosen(q, k, v, nodes, scoring, _):
        return q, k, v, replace(nodes, max_context=2000), scoring

    assert edited_error("tree_attention", replace(TINY, size=3, contexts=(1200, 9)), loosen) < 1e-5


def test_attention_lets_nodes_see_later_nodes():
    """As a block drafter's do."""

    def open_up(q, k, v, nodes, scoring, _):
        return q, k, v, replace(nodes, visible=torch.ones_like(nodes.visible)), scoring

    assert edited_error("tree_attention", replace(TINY, size=70), open_up) < 1e-5


def test_rows_wider_than_a_tile():
    shape = replace(TINY, size=3, hidden=1030, mlp=1030)
    assert max(error("silu_gate", shape), error("add_norm", shape)) < 1e-5


def test_norm_without_an_update():
    assert edited_error("add_norm", TINY, lambda x, update, *rest: (x, None, *rest)) < 1e-5


def test_move_across_blocks_of_steps():
    _, overlapping = CASES["move_kv"]
    assert (
        compare(overlapping, TRITON.move_kv, TORCH.move_kv, replace(TINY, size=40), DEVICE, torch.float32)
        == 0
    )


def test_walk_down_a_whole_chain():
    def agree(tokens, parent, drawn, max_depth):
        return tokens, parent, tokens.roll(-1, 1), max_depth

    assert edited_error("accept_walk", replace(TINY, size=130, max_depth=129), agree) == 0


def test_builder_with_more_edges_than_an_offer_holds():
    assert error("best_prefixes", replace(TINY, size=9, max_depth=2, states=1, width=5000)) == 0


def test_builder_refuses_a_budget_that_it_cannot_index():
    with pytest.raises(ValueError, match="at most 1024"):
        TRITON.best_prefixes(*arguments("best_prefixes", replace(TINY, size=1026), DEVICE, torch.float32))


@on_gpu
@pytest.mark.parametrize("size", [1, 16, 32, 64, 256])
@pytest.mark.parametrize("name", NAMES)
def test_real_shapes(name, size):
    shape = replace(QWEN36_27B, size=size, max_depth=size - 1 if size != 64 else 15, stack=2, delta_layers=2)
    assert error(name, shape, torch.bfloat16) < TOLERANCE[torch.bfloat16]


@on_gpu
@pytest.mark.parametrize("name", NAMES)
def test_graph_replay_equals_eager(name):
    eager, captured = (arguments(name, Shape(), DEVICE, torch.bfloat16) for _ in range(2))
    expected = getattr(TRITON, name)(*eager)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got = getattr(TRITON, name)(*captured)
    graph.replay()
    assert difference((got, captured), (expected, eager)) == 0
