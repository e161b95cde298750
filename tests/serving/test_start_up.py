"""A server starts with a scheduler of the user's own, a small cache, or a timing that fails."""

import pickle

from tests.serving.harness import BUDGET, prompt


def test_a_users_scheduler_and_a_failed_timing_still_serve_trees(models, monkeypatch):
    from vllm.v1.core.sched.async_scheduler import AsyncScheduler

    from ddtree.serving.scheduling.scheduler import with_trees
    from ddtree.serving.verifying.verifier import Verifier

    class Counting(AsyncScheduler):
        steps = 0

        def schedule(self, *args):
            self.steps += 1
            return super().schedule(*args)

    def fail_once(*args):
        monkeypatch.undo()
        raise MemoryError("in the middle of a timed step")

    monkeypatch.setattr(Verifier, "commit", fail_once)
    auto = dict(speculator_options=dict(size="auto"))
    with models.serve("hybrid", "dflash", auto, scheduler_cls=Counting) as served:
        assert served.runner.step_costs is None and served.runner.req_states.num_reqs == 0
        served.check_greedy([prompt(5)], 8)
        assert any(r.branched for r in served.rounds) and {len(r.tokens) for r in served.rounds} == {BUDGET}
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
