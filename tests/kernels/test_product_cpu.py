import os
import subprocess
import sys

import pytest
import torch

from ddtree.kernels.pointwise import product_cpu
from ddtree.kernels.pointwise.product_cpu import launcher, pack, product
from ddtree.target import load_target

pytestmark = pytest.mark.skipif(launcher() is None, reason="this build of torch has no OpenMP")


@pytest.mark.parametrize("threads", [1, 2, 5])
@pytest.mark.parametrize(("inputs", "outputs"), [(1, 32), (37, 96), (576, 224)])
def test_the_product_equals_torchs(monkeypatch, threads, inputs, outputs):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    weight = torch.randn(outputs, inputs)
    for rows in (*range(14), 25, 65):
        x = torch.randn(1, rows, 2 * inputs)[..., ::2]
        torch.testing.assert_close(product(x, pack(weight)), x @ weight.T, atol=1e-4, rtol=1e-5)


def test_the_smaller_tile_equals_torchs_too():
    """numba then compiles for a CPU without AVX-512, and must not take the other tile from its cache."""
    program = (
        "import torch; from ddtree.kernels.pointwise.product_cpu import LANES, pack, product\n"
        "x, weight = torch.randn(13, 37), torch.randn(48, 37)\n"
        "assert LANES == 16 and torch.allclose(product(x, pack(weight)), x @ weight.T, atol=1e-4)"
    )
    subprocess.run(
        [sys.executable, "-c", program], env=os.environ | {"NUMBA_CPU_NAME": "generic"}, check=True
    )


@pytest.mark.parametrize("x", [torch.zeros(2, 9), torch.zeros(2, 8).half(), torch.zeros(2, 8, device="meta")])
def test_other_inputs_are_refused(x):
    with pytest.raises(ValueError, match="expected float32"):
        product(x, pack(torch.zeros(32, 8)))


@pytest.mark.skipif(not torch.backends.cpu.get_cpu_capability().startswith("AVX"), reason="needs AVX")
@pytest.mark.parametrize(("kernels", "used"), [("numba", True), ("torch", False)])
def test_the_kernels_option_turns_it_on_and_off(checkpoint, monkeypatch, kernels, used):
    calls = []
    monkeypatch.setattr(product_cpu, "product", lambda *args: calls.append(args) or product(*args))
    target = load_target(checkpoint("llama")[0], "cpu", "float32", kernels)
    target.lm_head(torch.ones(3, target.hidden_size))
    assert bool(calls) == used
