"""Choosing a set of kernels, and the self-check."""

import copy
import os
import re
import subprocess
import sys
import warnings
from dataclasses import make_dataclass, replace
from functools import partial

import pytest
import torch

from ddtree.kernels import backend, selfcheck
from ddtree.kernels.backend import TORCH
from ddtree.kernels.cases import CASES, CHECKED, Shape
from ddtree.kernels.errors import KernelError
from ddtree.kernels.selfcheck import difference, fault, first_that_works

CPU = torch.device("cpu")
load_kernels = backend.load_kernels.__wrapped__  # without its cache
no_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="the interpreter is off")
SimpleKernels = make_dataclass(
    "SimpleKernels", ["tree_delta", "tree_conv", "silu_gate"], namespace={"by_name": backend.Kernels.by_name}
)


def test_a_cpu_gets_numba_in_float32_and_else_the_references():
    assert load_kernels("auto", CPU, torch.bfloat16) is load_kernels("torch", CPU, torch.float32) is TORCH
    kernels = load_kernels("auto", CPU, torch.float32)
    assert kernels.name == "numba"
    for name, kernel in kernels.by_name().items():
        if kernel is not getattr(TORCH, name):
            assert fault(name, kernel, getattr(TORCH, name), CPU, torch.float32) is None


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
    monkeypatch.setattr(backend, "checked", lambda *args: args)
    gpu = torch.device("cuda")
    assert load_kernels(name, gpu, torch.float16) == (
        backend.triton_kernels(),
        gpu,
        torch.float16,
        frozenset(),
        (CHECKED,),
    )


def test_every_kernel_has_a_case():
    assert set(TORCH.by_name()) <= set(CASES)


def zeros(result):
    if isinstance(result, torch.Tensor):
        return torch.zeros_like(result)
    return None if result is None else tuple(map(zeros, result))


@pytest.mark.parametrize("name", TORCH.by_name())
def test_the_check_catches_a_kernel_that_does_nothing(name):
    reference = getattr(TORCH, name)

    def idle(*args):
        return zeros(reference(*copy.deepcopy(args)))

    assert "differs from its reference" in fault(name, idle, reference, CPU, torch.bfloat16)


SERVED = Shape(served=True, index=torch.int32)


def blind_to(slots):
    def attention(q, k_cache, v_cache, nodes, *rest):
        nodes = replace(nodes)
        nodes.bias[nodes.context > slots.start, :, :, slots] = -torch.inf
        return TORCH.tree_attention(q, k_cache, v_cache, nodes, *rest)

    return attention


def commit_then(change):
    def commit(replay, states, *rest):
        TORCH.commit_states(replay, states, *rest)
        for state in states:
            state.copy_(change(state))

    return commit


def move_last_step_first(cache, nodes, path, count):
    for step in reversed(range(1, path.shape[1])):
        only = torch.arange(path.shape[1]).repeat(len(path), 1)
        only[:, step] = path[:, step]
        TORCH.move_kv(cache, nodes, only, count)


def attention_with_a_larger_scale(q, k, v, nodes, scoring, out):
    return TORCH.tree_attention(q, k, v, nodes, scoring._replace(scale=scoring.scale * 1.03), out)


def draw_with_low_logprobs(*given):
    tokens, logprobs = TORCH.draw_tokens(*given)
    return tokens, logprobs - 0.2


SUBTLE_FAULTS = {
    "one lost slot": ("tree_attention", blind_to(slice(128, 129))),
    "nothing past 512": ("tree_attention", blind_to(slice(512, None))),
    "scale": ("tree_attention", attention_with_a_larger_scale),
    "a rounded state": ("commit_states", commit_then(torch.Tensor.bfloat16)),
    "a leaking state": ("commit_states", commit_then(lambda state: state * 0.975)),
    "order of moves": ("move_kv", move_last_step_first),
    "log-probabilities": ("draw_tokens", draw_with_low_logprobs),
}


@pytest.mark.parametrize("model", [Shape(), SERVED], ids=["engine", "served"])
@pytest.mark.parametrize("subtle", SUBTLE_FAULTS)
def test_the_check_catches_subtle_faults(subtle, model):
    name, kernel = SUBTLE_FAULTS[subtle]
    assert "differs" in fault(name, kernel, getattr(TORCH, name), CPU, torch.bfloat16, models=[model])


def test_the_check_runs_every_kind_of_attention_layer_that_the_model_has():
    def wrong_in_a_window(q, k_cache, v_cache, nodes, *rest):
        return TORCH.tree_attention(q, k_cache, v_cache, replace(nodes, window=0), *rest)

    check = partial(fault, "tree_attention", wrong_in_a_window, TORCH.tree_attention, CPU, torch.float32)
    assert check(models=[SERVED]) is None
    assert "differs" in check(models=[SERVED, replace(SERVED, window=1024)])


def test_the_check_catches_lengths_that_a_graph_would_freeze(monkeypatch):
    def captured(call, device):
        result = call()
        return lambda: result

    monkeypatch.setattr(selfcheck, "captured", captured)
    assert "long_attention" in fault("tree_attention", *[TORCH.tree_attention] * 2, CPU, torch.float32)


def test_a_config_gives_the_sizes_to_check():
    config = dict(hidden_size=96, num_attention_heads=3, rope_parameters=dict(partial_rotary_factor=0.25))
    expected = Shape(hidden=96, heads=3, kv_heads=3, dim=32, rotary=8, value_heads=6)
    assert Shape.of(config | dict(head_dim=None, linear_num_value_heads=6)) == expected


def crash(*args):
    raise RuntimeError("at 3:4: x = y\nno compiler")


def wrong_for_one_node(x, state, slots, nodes, out):
    TORCH.tree_delta(x, state, slots, nodes, out)
    out += nodes.size == 1


def test_a_failing_kernel_is_named_and_replaced(monkeypatch):
    simpler = {"tree_delta": partial(TORCH.tree_delta), "tree_conv": crash}
    monkeypatch.setattr(backend, "simpler_kernels", lambda: simpler)
    given = SimpleKernels(tree_delta=wrong_for_one_node, tree_conv=crash, silu_gate=partial(TORCH.silu_gate))
    with pytest.warns(UserWarning) as caught:
        kernels = backend.checked(given, CPU, torch.float32)
    assert kernels == SimpleKernels(simpler["tree_delta"], TORCH.tree_conv, given.silu_gate)
    delta, conv, simpler_conv = (str(warning.message) for warning in caught)
    assert re.search(r"tree_delta differs .* 1 nodes.* simpler form", delta)
    assert re.search(r"tree_conv failed to run .* no compiler. Using its simpler form", conv)
    assert "its torch reference" in simpler_conv


def test_a_kernel_that_the_model_does_not_use_is_not_run():
    given = SimpleKernels(tree_delta=crash, tree_conv=crash, silu_gate=partial(TORCH.silu_gate))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        kernels = backend.checked(given, CPU, torch.float32, backend.DELTANET_KERNELS)
    assert kernels == SimpleKernels(TORCH.tree_delta, TORCH.tree_conv, given.silu_gate)


def test_a_kernel_that_wrecks_the_device_is_an_error(monkeypatch):
    def wreck(*args):
        monkeypatch.setattr(torch, "ones", lambda *args, **kwargs: crash())
        raise RuntimeError("illegal memory access")

    with pytest.raises(KernelError, match=r'silu_gate .* illegal memory .* unusable.*kernels="torch"'):
        first_that_works("silu_gate", [wreck], TORCH.silu_gate, CPU, torch.float32)


def test_difference():
    x = torch.tensor([1.0, -4.0, torch.nan])
    assert difference((x, None), (x.clone(), None)) == 0
    assert difference(x + 1, x) == 0.25
    for other in (x.nan_to_num(), x.flip(0), x.double(), x[None]):
        assert difference(other, x) == difference(x, other) == torch.inf
    assert difference(torch.tensor([1000]), torch.tensor([1001])) == torch.inf
