import pytest
import torch

from ddtree.kernels.pointwise import product_cpu
from ddtree.kernels.pointwise.product_cpu import launcher, pack, product
from ddtree.target import load_target

pytestmark = pytest.mark.skipif(launcher() is None, reason="this build of torch has no OpenMP")


@pytest.mark.parametrize("threads", [1, 2, 5])
@pytest.mark.parametrize(("inputs", "outputs"), [(1, 16), (37, 48), (576, 112)])
def test_the_product_equals_torchs(monkeypatch, threads, inputs, outputs):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    weight = torch.randn(outputs, inputs)
    for rows in (0, 1, 2, 3, 4, 5, 6, 7, 13, 65):
        x = torch.randn(1, rows, 2 * inputs)[..., ::2]
        torch.testing.assert_close(product(x, pack(weight)), x @ weight.T, atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("x", [torch.zeros(2, 9), torch.zeros(2, 8).half(), torch.zeros(2, 8, device="meta")])
def test_other_inputs_are_refused(x):
    with pytest.raises(ValueError, match="expected float32"):
        product(x, pack(torch.zeros(16, 8)))


@pytest.mark.skipif(not torch.backends.cpu.get_cpu_capability().startswith("AVX"), reason="needs AVX")
@pytest.mark.parametrize(("kernels", "used"), [("numba", True), ("torch", False)])
def test_the_kernels_option_turns_it_on_and_off(checkpoint, monkeypatch, kernels, used):
    calls = []
    monkeypatch.setattr(product_cpu, "product", lambda *args: calls.append(args) or product(*args))
    target = load_target(checkpoint("llama")[0], "cpu", "float32", kernels)
    target.lm_head(torch.ones(3, target.hidden_size))
    assert bool(calls) == used
