"""The Triton DeltaNet and expert kernels on the inputs that are hardest for them."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from ddtree.kernels.backend import TORCH, triton_kernels
from ddtree.kernels.cases import Shape, arguments
from ddtree.kernels.errors import KernelError
from ddtree.kernels.layered import Scattered
from ddtree.kernels.selfcheck import difference

pytest.importorskip("triton")

TRITON = triton_kernels()
CPU = torch.device("cpu")
DEVICE = torch.device("cuda") if torch.cuda.is_available() else CPU
SMALL = Shape(contexts=(5,), value_heads=1, key_dim=16, value_dim=16)


def chain(kernel, size, device, dtype=torch.float32, **changes):
    return arguments(kernel, replace(SMALL, size=size, max_depth=size - 1, **changes), device, dtype)


def with_similar_keys(x, *rest):
    """Off-diagonal entries near 1 are the worst case for the inverse."""
    k = x.heads()[1]
    k.copy_(k[:1] + 0.05 * k)
    x.beta.copy_((x.beta.logit() + 6).sigmoid())
    x.log_decay.mul_(1e-3)
    return x, *rest


def forgetting_first(x, *rest):
    """G reaches thousands, where a float32 can't hold the small steps that follow."""
    x.log_decay[:40] = -73.3
    x.log_decay[3] = -1e30
    return x, *rest


@pytest.mark.parametrize("edit", [with_similar_keys, forgetting_first])
@pytest.mark.parametrize(("kernel", "size"), [("tree_delta", 64), ("tree_delta", 256), ("chain_delta", 200)])
def test_hard_chains_in_float32(kernel, size, edit):
    ours, theirs = (edit(*chain(kernel, size, device)) for device in (DEVICE, CPU))
    getattr(TRITON, kernel)(*ours)
    getattr(TORCH, kernel)(*theirs)
    assert difference(ours, theirs) < 2e-5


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


@pytest.mark.parametrize(("edit", "limit"), [(with_similar_keys, 6e-3), (forgetting_first, 2e-3)])
@pytest.mark.parametrize("size", [16, 64, 128])
def test_hard_chains_in_16_bits_lose_less_than_a_step_of_bfloat16(tf32, size, edit, limit):
    sizes = dict(value_heads=2, key_dim=128, value_dim=64)
    ours, theirs = (
        edit(*chain("tree_delta", size, device, torch.float16, **sizes)) for device in (DEVICE, CPU)
    )
    expected = torch.empty(theirs[-1].shape)
    TRITON.tree_delta(*ours)
    TORCH.tree_delta(*theirs[:-1], expected)
    assert 1e-5 < (ours[-1].cpu() - expected).norm() / expected.norm() < limit


@pytest.mark.parametrize("size", [1, 20, 70])
def test_a_strided_out_gets_the_result_and_nothing_else(size):
    *given, out = chain("tree_delta", size, DEVICE, value_heads=2)
    wide = torch.zeros(size, 2, 2, 16, device=DEVICE)
    TRITON.tree_delta(*given, wide[:, 1])
    TRITON.tree_delta(*given, out)
    assert out.any() and torch.equal(wide[:, 1], out)
    assert not wide[:, 0].any()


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
