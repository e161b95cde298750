"""A server checks only the kernels that it uses, says what runs, and refuses a reference too large."""

from dataclasses import replace

import pytest
import torch

from ddtree import DDTreeError
from ddtree.kernels import backend
from tests.serving.harness import greedy, prompt, vllm


@pytest.fixture
def faulty(monkeypatch):
    """A GPU's self-check, on "Triton" kernels that are the references, but for a fault where `fails`."""

    def install(fails):
        def attention(q, k_cache, *rest, **named):
            return backend.TORCH.tree_attention(q, k_cache, *rest, **named).add_(fails(k_cache))

        def load(name, device, dtype, unused, models):
            unused |= backend.TORCH.by_name().keys() - {"tree_attention"}  # Checking the others takes long.
            return backend.checked(kernels, device, dtype, unused, models)

        wrapped = {
            name: lambda *a, run=run, **k: run(*a, **k) for name, run in backend.TORCH.by_name().items()
        }
        kernels = replace(backend.TORCH, name="triton", **wrapped | {"tree_attention": attention})
        monkeypatch.setattr(backend, "triton_kernels", lambda: kernels)
        monkeypatch.setattr(backend, "simpler_kernels", dict)
        monkeypatch.setattr(
            "ddtree.serving.startup.kernels.load_kernels",
            lambda *args: replace(kernels, tree_attention=load(*args).tree_attention),
        )

    return install


@pytest.mark.filterwarnings("ignore:The Triton kernel")
@pytest.mark.parametrize(
    ("cache", "kernels", "count"),
    [("auto", "triton", 0), ("fp8", "triton, torch reference of tree_attention", 1)],
)
def test_a_fault_with_an_fp8_cache_counts_only_there(models, faulty, logged, cache, kernels, count):
    faulty(lambda k_cache: k_cache.dtype == torch.float8_e4m3fn)
    with models.serve("dense", kv_cache_dtype=cache) as served:
        served.generate([prompt(3)], greedy(2))
        assert any(line.endswith(f"kernels: {kernels}") for line in logged)
        assert served.scheduler.tally.fallbacks["kernel"] == count


@pytest.mark.filterwarnings("ignore:The Triton kernel")
def test_a_reference_that_cannot_fit_is_refused_by_name(models, faulty, monkeypatch):
    from ddtree.serving.startup.checks import check_config

    monkeypatch.setenv("VLLM_ALLOW_LONG_MAX_MODEL_LEN", "1")
    long = dict(max_model_len=262_144, max_num_seqs=16, max_num_batched_tokens=1024)
    refusal = r"torch reference, which takes up to \d+ GiB for 16 requests of 262144 .* --max-model-len"
    asked = models.arguments(
        "dense", "dflash", dict(num_speculative_tokens=63, speculator_options=dict(kernels="torch")), **long
    )
    with pytest.raises(DDTreeError, match=refusal):
        check_config(vllm.EngineArgs(**asked).create_engine_config())
    faulty(lambda k_cache: True)
    with (
        pytest.raises(DDTreeError, match=refusal),
        models.serve("dense", "dflash", dict(num_speculative_tokens=63), **long),
    ):
        pytest.fail("the engine started")
