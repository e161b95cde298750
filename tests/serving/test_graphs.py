"""vLLM's default graph mode, on imitation graphs that replay without running the plugin's Python."""

import sys
from pathlib import Path

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import ddtree
from tests.serving.cpu.graphs import Graph, waits_for_device
from tests.serving.harness import BUDGET, greedy, prompt, vllm

NODES = BUDGET + 1


@pytest.fixture(scope="module")
def served(models):
    """With the model file that NVIDIA GPUs get, and so with the breakable graphs that it uses."""
    from vllm.compilation import breakable_cudagraph

    graphs = dict(
        cudagraph_mode="FULL_AND_PIECEWISE",
        decode_cudagraph_capture_request_sizes=[1, 4],
        prefill_cudagraph_capture_token_sizes=[4 * NODES],
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VLLM_USE_BREAKABLE_CUDAGRAPH", "1")
        for name in ("weak_ref_tensor", "weak_ref_tensors"):  # a CUDA extension
            patch.setattr(breakable_cudagraph, name, lambda x: x)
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


def in_plugin():
    """Whether the nearest caller outside torch and this file is ddtree's."""
    frame, skipped = sys._getframe(), (str(Path(torch.__file__).parent), __file__)
    while frame.f_code.co_filename.startswith(skipped):
        frame = frame.f_back
    return frame.f_code.co_filename.startswith(str(Path(ddtree.__file__).parent))


class Operations(TorchDispatchMode):
    """Here every tensor is on the host, so reads are told apart by who makes them."""

    def __init__(self):
        super().__init__()
        self.seen, self.syncs = 0, []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "vllm":
            with self:
                return op._op_dk(torch._C.DispatchKey.CPU, *args, **(kwargs or {}))
        if in_plugin():
            self.seen += 1
            self.syncs += [op] * waits_for_device(op, args)
        return op(*args, **(kwargs or {}))


class Reads(TorchFunctionMode):
    """These never reach the dispatcher on a CPU."""

    def __init__(self, syncs):
        super().__init__()
        self.syncs = syncs

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function.__name__ in ("tolist", "numpy", "cpu", "__array__") and in_plugin():
            self.syncs.append(function)
        return function(*args, **(kwargs or {}))


def test_the_round_makes_no_host_sync(served):
    """Capture refuses a sync inside a graph. This covers the code between graphs, and mixed steps."""
    prompts = [prompt(3, 2), prompt(45, 2)]
    served.expect([served.greedy(p, 5) for p in prompts])
    with Operations() as operations, Reads(operations.syncs):
        served.generate(prompts, [greedy(5), greedy(3, presence_penalty=0.1)])
    assert {r.mixed for r in served.rounds} == {False, True}
    assert operations.seen > 100 and operations.syncs == []
