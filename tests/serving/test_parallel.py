from dataclasses import astuple, replace

from tests.serving.harness import greedy, prompt


def disagree(worker):
    """Make each rank's drafter prefer other tokens, as rounding can in a near-tie."""
    speculator, rank, vocab = worker.model_runner.speculator, worker.rank, worker.model_runner.vocab_size
    agreed = speculator.lattice

    def shifted(*args):
        lattice = agreed(*args)
        return replace(lattice, tokens=(lattice.tokens + rank) % vocab)

    speculator.lattice = shifted


def test_two_ranks_verify_one_tree_and_accept_one_path(models):
    options = dict(draft_tensor_parallel_size=2)
    with models.serve("hybrid", "dflash", options, tensor_parallel_size=2) as served:
        served.llm.collective_rpc(disagree)
        served.check_greedy([prompt(5), prompt(11)], 10)
        served.check_drafts()
        served.generate([prompt(5)], greedy(4, temperature=1.0))  # with no seed
        first, second = served.llm.collective_rpc(lambda worker: worker.probe.rounds)
    assert any(r.branched for r in first)
    assert list(map(astuple, first)) == list(map(astuple, second))
