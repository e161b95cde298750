"""vLLM's default graph mode, on imitation graphs that replay without running the plugin's Python."""

import pytest

from tests.serving.cpu.graphs import Graph
from tests.serving.cpu.syncs import watch
from tests.serving.harness import BUDGET, greedy, prompt, vllm

NODES = BUDGET + 1


@pytest.fixture(scope="module")
def served(models):
    """With the model file that NVIDIA GPUs get, and so with the breakable graphs that it uses."""
    from vllm.compilation import breakable_cudagraph

    from tests.serving.cpu.stand_ins import gemma_add_rms_norm

    graphs = dict(
        cudagraph_mode="FULL_AND_PIECEWISE",
        decode_cudagraph_capture_request_sizes=[1, 4],
        prefill_cudagraph_capture_token_sizes=[4 * NODES],
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VLLM_USE_BREAKABLE_CUDAGRAPH", "1")
        for name in ("weak_ref_tensor", "weak_ref_tensors"):  # a CUDA extension
            patch.setattr(breakable_cudagraph, name, lambda x: x)
        patch.setattr("vllm.models.qwen3_5.nvidia.model.gemma_add_rms_norm", gemma_add_rms_norm)
        patch.setattr("vllm.model_executor.model_loader.utils._MODEL_ARCH_BY_HASH", {})
        patch.setitem(vllm.ModelRegistry.models, "Qwen3_5ForCausalLM", None)  # restored afterwards
        vllm.ModelRegistry.register_model(
            "Qwen3_5ForCausalLM", "vllm.models.qwen3_5.nvidia.model:Qwen3_5ForCausalLM"
        )
        with models.serve("hybrid", enforce_eager=False, compilation_config=graphs) as engine:
            yield engine


@pytest.fixture
def layer_calls(served, monkeypatch):
    """Counts the Python calls of the plugin's DeltaNet layer, which a replay doesn't make."""
    calls, layer = [], next(iter(served.runner.verifier.deltanets.values()))
    convolve = layer._convolve
    monkeypatch.setattr(layer, "_convolve", lambda *args: calls.append(1) or convolve(*args))
    return calls


def test_whole_rounds_replay(served, layer_calls):
    """Three requests run in the graphs for four, and cross a block's end."""
    assert ".nvidia." in type(served.runner.model).__module__
    before = Graph.replays
    first, *_ = served.check_greedy([prompt(9), prompt(10), prompt(12)], 12)
    assert sum(r.branched for r in served.rounds) >= 4
    assert Graph.replays > before and not layer_calls
    served.check_drafts()
    (second,) = served.check_greedy([first.prompt_token_ids + list(first.outputs[0].token_ids)], 2)
    assert second.num_cached_tokens == 16


def test_mixed_steps_run_in_piecewise_graphs(served, layer_calls):
    served.check_greedy([prompt(3, 1), prompt(66, 1)], 9)
    assert any(r.mixed and r.branched for r in served.rounds) and layer_calls
    served.check_drafts()


def test_the_round_makes_no_host_sync(served):
    """Capture refuses a sync inside a graph. This covers the code between graphs, and mixed steps."""
    prompts = [prompt(3, 2), prompt(45, 2)]
    served.expect([served.greedy(p, 5) for p in prompts])
    with watch() as seen:
        served.generate(prompts, [greedy(5), greedy(3, presence_penalty=0.1)])
    assert {r.mixed for r in served.rounds} == {False, True}
    assert seen.files >= {"runner.py", "sampler.py", "deltanet.py", "attention.py"} and not seen.syncs
