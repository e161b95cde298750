from dataclasses import astuple, replace

import pytest

from ddtree.serving.scheduling.sizing import StepCosts
from tests.serving.cpu.graphs import Graph
from tests.serving.harness import greedy, prompt, sharing


def disagree(worker):
    """Make each rank's drafter prefer other tokens, as rounding can in a near-tie."""
    speculator, rank, vocab = worker.model_runner.speculator, worker.rank, worker.model_runner.vocab_size
    agreed = speculator.lattice

    def shifted(*args):
        lattice = agreed(*args)
        return replace(lattice, tokens=(lattice.tokens + rank) % vocab)

    speculator.lattice = shifted


def test_two_ranks_verify_one_tree_and_accept_one_path(models, tmp_path):
    options = dict(
        draft_tensor_parallel_size=2,
        num_speculative_tokens=3,
        speculator_options=dict(size="auto", record=str(tmp_path)),
    )
    with models.serve("hybrid", "dflash", options, tensor_parallel_size=2, max_num_seqs=2) as served:
        # Both ranks time the steps. The first one's costs go to the other, and to the scheduler's process.
        served.generate([prompt(2)], greedy(1))
        sizer = served.scheduler.sizer
        assert [sizer.costs] * 2 == served.llm.collective_rpc(lambda worker: worker.model_runner.step_costs)
        assert {size: list(row) for size, row in sizer.costs.seconds.items()} == {0: [1, 2], 3: [1, 2]}
        sizer.costs = StepCosts({0: {1: 1.0}, 3: {1: 1.0}})

        served.llm.collective_rpc(disagree)
        served.check_greedy([prompt(5), prompt(11)], 10)
        served.check_drafts()
        served.generate([prompt(5)], greedy(4, temperature=1.0))  # with no seed
        first, second = served.llm.collective_rpc(lambda worker: worker.probe.rounds)
    assert len(list(tmp_path.glob("*/requests.log"))) == 1  # Only the first rank records.
    assert sizer.tiers.accepted[1:].all()
    assert any(r.branched for r in first)
    assert list(map(astuple, first)) == list(map(astuple, second))


def test_two_ranks_share_a_steps_rows_alike(models):
    settings = sharing(size=3, requests=2, draft_tensor_parallel_size=2)
    with models.serve("hybrid", "dflash", tensor_parallel_size=2, **settings) as served:
        served.llm.collective_rpc(lambda worker: worker.probe.doubt.fill_(2 - 2 * worker.rank))
        served.check_greedy([prompt(5), prompt(11)], 10)
        assert any(len(set(sizes)) > 1 for sizes in served.sizes_by_step())
        first, second = served.llm.collective_rpc(lambda worker: worker.probe.rounds)
        assert all(served.llm.collective_rpc(lambda _: Graph.replays))
    assert any(r.branched for r in first)
    assert list(map(astuple, first)) == list(map(astuple, second))


def test_when_timing_fails_on_one_rank_all_stop(models, capfd):
    """The first rank is then inside the step's all-reduce, and vLLM waits for its answer before any other."""
    auto = dict(speculator_options=dict(size="auto"))
    settings = dict(tensor_parallel_size=2, worker_cls="tests.serving.cpu.worker.FailsInTiming")
    with pytest.raises(RuntimeError), models.serve("dense", "dflash", auto, **settings):
        pytest.fail("the engine started")
    assert "Timing steps failed, so all ranks stop" in "".join(capfd.readouterr())
