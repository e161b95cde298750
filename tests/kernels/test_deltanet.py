"""The Triton DeltaNet and expert kernels on the inputs that are hardest for them."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from ddtree.kernels.backend import TORCH, triton_kernels
from ddtree.kernels.cases import CASES, Shape, arguments
from ddtree.kernels.errors import KernelError
from ddtree.kernels.layered import Scattered
from ddtree.kernels.selfcheck import difference

pytest.importorskip("triton")

from ddtree.kernels.deltanet import delta_blocks

TRITON = triton_kernels()
CPU = torch.device("cpu")
DEVICE = torch.device("cuda") if torch.cuda.is_available() else CPU
SMALL = Shape(contexts=(5,), value_heads=1, key_dim=16, value_dim=16)


def chain(kernel, size, device, dtype=torch.float32, **changes):
    return arguments(kernel, replace(SMALL, size=size, max_depth=size - 1, **changes), device, dtype)


def with_similar_keys(x, *rest):
    """Off-diagonal entries near 1 are the worst case for the inverse."""
    return x._replace(k=x.k[:, :1] + 0.05 * x.k, b=x.b + 6, a=x.a - 8), *rest


def forgetting_first(x, *rest):
    """G reaches thousands, where a float32 can't hold the small steps that follow."""
    x.a[:, :40] = 4000
    x.a[:, 3] = 1e30
    return x, *rest


@pytest.mark.parametrize("edit", [with_similar_keys, forgetting_first])
@pytest.mark.parametrize(("kernel", "size"), [("tree_delta", 64), ("tree_delta", 256), ("chain_delta", 200)])
def test_hard_chains_in_float32(kernel, size, edit):
    ours, theirs = (edit(*chain(kernel, size, device)) for device in (DEVICE, CPU))
    got, expected = getattr(TRITON, kernel)(*ours), getattr(TORCH, kernel)(*theirs)
    assert difference((got, ours[1]), (expected, theirs[1])) < 2e-5


@pytest.fixture
def tf32(monkeypatch):
    """The interpreter's TF32 products cut their operands to 10 bits, as a GPU's do."""
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    exact = InterpreterBuilder.create_dot

    def cut(x):
        return TensorHandle((x.data.view(np.int32) & -(1 << 13)).view(np.float32), x.dtype)

    def dot(self, a, b, total, precision, *rest):
        if precision.name == "TF32" and a.data.dtype == np.float32:
            a, b = cut(a), cut(b)
        return exact(self, a, b, total, precision, *rest)

    monkeypatch.setattr(InterpreterBuilder, "create_dot", dot)


@pytest.mark.parametrize("edit", [with_similar_keys, forgetting_first])
@pytest.mark.parametrize("size", [16, 64])
def test_one_launch_is_as_exact_as_two_in_16_bits(tf32, size, edit):
    sizes = dict(value_heads=2, key_dim=128, value_dim=64)
    given, on_cpu = (
        edit(*chain("tree_delta", size, device, torch.float16, **sizes)) for device in (DEVICE, CPU)
    )
    expected = TORCH.tree_delta(*on_cpu, torch.empty(on_cpu[0].v.shape))
    one, two = (
        (kernel(*given, torch.empty_like(expected, device=DEVICE)).cpu() - expected).norm() / expected.norm()
        for kernel in (TRITON.tree_delta, delta_blocks.tree_delta)
    )
    assert 1e-5 < one < 1.5 * two


@pytest.mark.parametrize("size", [1, 20, 70])
def test_a_strided_out_gets_the_result_and_nothing_else(size):
    given = chain("tree_delta", size, DEVICE, value_heads=2)
    wide = torch.zeros(1, size, 2, 2, 16, device=DEVICE)
    TRITON.tree_delta(*given, wide[:, :, 1])
    assert torch.equal(wide[:, :, 1], TRITON.tree_delta(*given))
    assert not wide[:, :, 0].any()


@pytest.mark.parametrize("kernels", [TORCH, TRITON], ids=["torch", "triton"])
def test_a_commit_by_rows_equals_one_by_nodes(kernels):
    """As the plugin commits: scattered layers, and paths that index one flat buffer."""
    shape = replace(SMALL, contexts=(5, 5, 5), size=9, transposed=True)
    replay, states, slots, path, count = CASES["commit_states"][1].arguments(shape, DEVICE, torch.float32)
    expected = torch.stack(states.layers)
    TORCH.commit_states(replay, expected, slots, path, count)
    rows = path + shape.size * torch.arange(3, device=DEVICE)[:, None]
    kernels.commit_states(replay.by_row(3), states, slots, rows, count)
    assert difference(torch.stack(states.layers), expected) < 1e-5


def test_layers_with_different_layouts_are_refused():
    with pytest.raises(KernelError, match="laid out differently"):
        Scattered([torch.zeros(4, 4), torch.zeros(4, 4).T])


def test_a_row_of_nan_still_chooses_different_experts():
    logits = torch.full((1, 2, 5), torch.nan, device=DEVICE)
    logits[0, 1] = torch.tensor([0, 3, -torch.inf, 3, 1])
    chosen, shares = TRITON.route(logits, 3, True)
    assert chosen.tolist() == [[[0, 1, 2], [1, 3, 4]]]
    assert shares[0, 0].isnan().all() and shares[0, 1].isfinite().all()


def test_one_expert_takes_every_row():
    """Its group then spans several of the blocks in which the choices are scanned."""
    shape = replace(SMALL, size=530, experts=3, top_k=1, expert_hidden=16, expert_width=16)
    x, weights, chosen, shares, *_ = arguments("mix_experts", shape, DEVICE, torch.float32)
    given = x, weights, torch.full_like(chosen, 2), shares
    assert difference(TRITON.mix_experts(*given), TORCH.mix_experts(*given)) < 1e-5
