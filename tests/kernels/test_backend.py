"""Choosing a set of kernels, and the self-check."""

import os
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from ddtree.kernels import backend
from ddtree.kernels.backend import TORCH
from ddtree.kernels.errors import KernelError
from ddtree.kernels.selfcheck import check, difference

CPU = torch.device("cpu")
load_kernels = backend.load_kernels.__wrapped__  # without its cache
no_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="the interpreter is off")


def test_a_cpu_gets_numba_in_float32_and_else_the_references():
    assert load_kernels("auto", CPU, torch.bfloat16) is load_kernels("torch", CPU, torch.float32) is TORCH
    kernels = load_kernels("auto", CPU, torch.float32)
    assert kernels.name == "numba"
    check(kernels.by_name(), TORCH.by_name(), CPU, torch.float32)


@pytest.mark.parametrize(
    ("name", "dtype", "message"),
    [("cuda", torch.float32, "Unknown kernels 'cuda'"), ("triton", torch.float64, "not torch.float64")],
)
def test_bad_choices(name, dtype, message):
    with pytest.raises(ValueError, match=message):
        load_kernels(name, CPU, dtype)


@no_gpu
def test_the_interpreter():
    pytest.importorskip("triton")
    assert load_kernels("triton", CPU, torch.float32).name == "triton"
    with pytest.raises(KernelError, match="bfloat16"):
        load_kernels("triton", CPU, torch.bfloat16)


def test_without_triton_and_without_the_interpreter():
    pytest.importorskip("triton")
    script = """
import sys, torch
from ddtree.kernels.backend import load_kernels
assert "triton" not in sys.modules
sys.modules["triton"] = None
for _ in range(2):
    try:
        load_kernels("triton", torch.device("cpu"), torch.float32)
    except ValueError as error:
        print(error)
    sys.modules.pop("triton")
"""
    env = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join(sys.path)}
    missing, compiled = subprocess.check_output(
        [sys.executable, "-c", script], env=env, text=True
    ).splitlines()
    assert "not installed" in missing and 'kernels="torch"' in missing
    assert "TRITON_INTERPRET=1" in compiled


@pytest.mark.parametrize("name", ["auto", "triton"])
def test_a_gpu_gets_checked_kernels(name, monkeypatch):
    pytest.importorskip("triton")
    calls, gpu = [], torch.device("cuda")
    monkeypatch.setattr(backend, "check", lambda *args: calls.append(args))
    kernels = load_kernels(name, gpu, torch.float16)
    assert kernels.name == "triton"
    assert calls == [(kernels.by_name(), TORCH.by_name(), gpu, torch.float16)]


def zeros(result):
    return tuple(map(zeros, result)) if isinstance(result, tuple) else torch.zeros_like(result)


@pytest.mark.parametrize("name", TORCH.by_name())
def test_the_check_names_a_kernel_that_does_nothing(name):
    def idle(*args):
        return None if name.startswith(("commit", "move")) else zeros(getattr(TORCH, name)(*args))

    with pytest.raises(KernelError, match=f'kernel {name} .* differs .*kernels="torch"'):
        check({name: idle}, TORCH.by_name(), CPU, torch.bfloat16)


def test_the_check_names_a_kernel_that_crashes():
    def crash(*args):
        raise RuntimeError("no compiler")

    with pytest.raises(KernelError, match=r'tree_conv .* no compiler\n.*kernels="torch"'):
        check(replace(TORCH, tree_conv=crash).by_name(), TORCH.by_name(), CPU, torch.float32)


def test_difference():
    x = torch.tensor([1.0, -4.0, torch.nan])
    assert difference((x, None), (x.clone(), None)) == 0
    assert difference(x + 1, x) == 0.25
    for other in (x.nan_to_num(), x.flip(0), x.double(), x[None]):
        assert difference(other, x) == difference(x, other) == torch.inf
    assert difference(torch.tensor([1000]), torch.tensor([1001])) == torch.inf
