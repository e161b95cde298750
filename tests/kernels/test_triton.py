"""Each Triton kernel against its reference: on a GPU if there is one, else in the interpreter."""

from dataclasses import replace

import pytest
import torch

from ddtree.kernels.backend import TORCH, triton_kernels
from ddtree.kernels.cases import QWEN36_27B, Shape, arguments
from ddtree.kernels.selfcheck import TOLERANCE, compare, difference

pytest.importorskip("triton")

TRITON = triton_kernels()
CPU = torch.device("cpu")
DEVICE = torch.device("cuda") if torch.cuda.is_available() else CPU
NAMES = list(TORCH.by_name())
on_gpu = pytest.mark.skipif(DEVICE == CPU, reason="needs a GPU")

TINY = Shape(
    contexts=(5,), hidden=16, mlp=16, heads=1, kv_heads=1, dim=16, rotary=16, stack=1, value_heads=1,
    key_dim=16, value_dim=16,
)  # fmt: skip
SHAPES = {
    "awkward": Shape(
        size=35, contexts=(131, 0, 7, 20), page_size=7, hidden=50, mlp=1030, heads=3, kv_heads=1, dim=24,
        rotary=12, key_dim=24, value_dim=40, transposed=True, index=torch.int32,
    ),
    "dense": Shape(
        size=18, contexts=(3, 40), page_size=0, heads=4, dim=32, head_norms=False, key_heads=2, value_heads=4,
        key_dim=16, value_dim=16, states=1,
    ),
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


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("name", NAMES)
def test_float32(name, shape):
    assert error(name, SHAPES[shape]) < 1e-5
