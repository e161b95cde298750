"""A server starts with a scheduler of the user's own, and although timing its steps fails."""

import pickle

from tests.serving.harness import BUDGET, prompt


def test_a_users_scheduler_and_a_failed_timing_still_serve_trees(models, monkeypatch):
    from vllm.v1.core.sched.async_scheduler import AsyncScheduler

    from ddtree.serving.scheduler import with_trees
    from ddtree.serving.verifier import Verifier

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
