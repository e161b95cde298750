"""A server starts with a scheduler of the user's own, a small cache, LoRA, or a timing that fails."""

import copy
import json
import pickle

import torch
from safetensors.torch import save_file

from tests import tiny
from tests.serving.harness import BUDGET, greedy, prompt


def test_a_users_scheduler_and_a_failed_timing_still_serve_trees(models, monkeypatch, logged):
    from vllm.v1.core.sched.async_scheduler import AsyncScheduler

    from ddtree.serving.scheduling.scheduler import with_trees
    from ddtree.serving.verifying.verifier import Verifier

    class Counting(AsyncScheduler):
        steps = 0

        def schedule(self, *args):
            self.steps += 1
            return super().schedule(*args)

    commit = Verifier.commit

    def fail_once(*args):
        monkeypatch.setattr(Verifier, "commit", commit)
        raise MemoryError("in the middle of a timed step")

    monkeypatch.setattr(Verifier, "commit", fail_once)
    auto = dict(speculator_options=dict(size="auto"))
    with models.serve("hybrid", "dflash", auto, scheduler_cls=Counting) as served:
        assert served.runner.step_costs is None and served.runner.req_states.num_reqs == 0
        served.check_greedy([prompt(5)], 8)
        assert any(r.branched for r in served.rounds) and {len(r.tokens) for r in served.rounds} == {BUDGET}
        assert served.scheduler.tally.fallbacks["untimed"] == 1
        assert any(line.startswith("Timing steps of 3 nodes (size 2 of ") for line in logged)
        assert isinstance(served.scheduler, Counting) and served.scheduler.steps > 2
    assert pickle.loads(pickle.dumps(with_trees(AsyncScheduler))).args == (AsyncScheduler,)


def test_a_hybrid_starts_with_graphs_although_its_cache_holds_fewer_requests_than_allowed(
    models, monkeypatch
):
    """So it is with vLLM's default --max-num-seqs and a 27B model on 80 GB."""
    from tests.serving.cpu.host import HostPlatform, constant

    monkeypatch.setattr(HostPlatform, "get_decode_cudagraph_capture_grid", constant([1, 16]))
    sizes = dict(num_speculative_tokens=3, num_speculative_tokens_per_batch_size=[(1, 1, 3), (2, 16, 0)])
    with models.serve(
        "hybrid",
        "dflash",
        sizes | dict(speculator_options=dict(size="auto")),
        enforce_eager=False,
        compilation_config=dict(mode=0, cudagraph_mode="FULL_DECODE_ONLY"),
        max_model_len=32,
        max_num_seqs=16,
        max_num_batched_tokens=96,
        num_gpu_blocks_override=15,
    ) as served:
        assert served.runner.max_num_reqs > served.runner.kv_cache_config.num_blocks
        graphs = served.runner.cudagraph_manager.graphs
        assert {(graph.num_reqs, graph.uniform_token_count) for graph in graphs} == {(1, 4), (1, 1), (15, 1)}
        served.check_greedy([prompt(4)], 4)


def test_a_lora_request_gets_its_own_tokens_from_a_tree(models, tmp_path):
    """Four whole trees would not fit in a step, for which vLLM itself refuses LoRA."""
    from vllm.lora.request import LoRARequest

    down = torch.randn(8, tiny.HIDDEN) / 4
    merged = copy.deepcopy(models.target("dense")[1])
    projection = merged.model.layers[0].mlp.up_proj
    up = torch.randn(len(projection.weight), 8) / 4
    projection.weight += up @ down
    name = "base_model.model.model.layers.0.mlp.up_proj"
    save_file(
        {f"{name}.lora_A.weight": down, f"{name}.lora_B.weight": up}, tmp_path / "adapter_model.safetensors"
    )
    (tmp_path / "adapter_config.json").write_text(
        json.dumps(dict(r=8, lora_alpha=8, target_modules=["up_proj"]))
    )

    sizes = dict(num_speculative_tokens_per_batch_size=[(1, 4, BUDGET)], speculator_options=dict(size="auto"))
    with models.serve("dense", "dflash", sizes, enable_lora=True, max_num_batched_tokens=32) as served:
        served.model = merged
        text = served.greedy(prompt(5), 8)
        served.expect([text])
        adapter = LoRARequest("mine", 1, str(tmp_path))
        (output,) = served.llm.generate([text[:5]], greedy(8), lora_request=adapter, use_tqdm=False)
        served.check_logprobs(output)
        assert list(output.outputs[0].token_ids) == text[5:] and any(r.branched for r in served.rounds)
