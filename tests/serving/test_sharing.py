"""Requests of one step get trees of different sizes, and the step still replays as a graph."""

import numpy as np
import pytest
import torch

from tests.serving.cpu.graphs import Graph
from tests.serving.harness import BUDGET, greedy, prompt, sharing

SIZE = 3


def sample(served):
    prompts = [prompt(5), prompt(6), prompt(8)]
    params = [greedy(10, temperature=0.9, top_k=20, seed=seed, logprobs=None) for seed in range(3)]
    return [o.prompt_token_ids + list(o.outputs[0].token_ids) for o in served.generate(prompts, params)]


@pytest.fixture(scope="module", params=["dense", "hybrid"])
def target(request, models):
    """Its name, and what plain vLLM samples from it."""
    with models.serve(request.param, None) as plain:
        return request.param, sample(plain)


@pytest.fixture(scope="module")
def served(target, models):
    with models.serve(target[0], "dflash", **sharing(SIZE, requests=4)) as served:
        served.vary_the_doubt()
        yield served


def test_rows_go_to_the_likeliest_nodes_of_any_request(served, monkeypatch):
    """Three requests run in the graph for four, and cross a block's end."""
    verifier, layouts = served.runner.verifier, []
    for attention in verifier.attentions.values():  # A replay calls no layer.
        monkeypatch.setattr(attention, "_attend", lambda *args: pytest.fail("the step ran in Python"))
    lay_out = verifier.lay_out

    def watched(slots, *args):
        layouts.append(verifier.trees.chance[slots, 1:].clone())
        return lay_out(slots, *args)

    monkeypatch.setattr(verifier, "lay_out", watched)
    before = Graph.replays
    first, *_ = served.check_greedy([prompt(9), prompt(10), prompt(12)], 14)
    assert Graph.replays > before
    served.check_drafts()

    steps = served.sizes_by_step()
    for sizes, chances in zip(steps, layouts, strict=True):
        is_verified = torch.arange(BUDGET) < torch.tensor(sizes)[:, None]
        assert sum(sizes) == SIZE * len(sizes)
        assert chances[is_verified].min() >= chances[~is_verified].max()
    assert min(map(min, steps)) == 0 and max(map(max, steps)) > 2 * SIZE
    assert any(done.branched and max(done.path) > SIZE for done in served.rounds)

    monkeypatch.undo()
    (again,) = served.check_greedy([first.prompt_token_ids + list(first.outputs[0].token_ids)], 2)
    assert again.num_cached_tokens == 16


def test_shared_rows_beside_a_prompt(served):
    served.check_greedy([prompt(3, 1), prompt(4, 1), prompt(80, 1)], 8)
    assert any(done.mixed and len(done.tokens) > SIZE for done in served.rounds)
    served.check_drafts()


def test_too_many_logits_for_one_chunk_get_equal_shares(served, monkeypatch):
    for module in ("ddtree.serving.runner", "vllm.v1.worker.gpu.spec_decode.rejection_sampler"):
        monkeypatch.setattr(f"{module}.get_max_chunk_logits", lambda vocab_size: 2 * SIZE + 2)
    served.check_greedy([prompt(3, 2), prompt(4, 2), prompt(5, 2)], 6)
    assert {len(done.tokens) for done in served.rounds} == {SIZE}


def test_a_seeded_request_gives_plain_vllms_text(served, target):
    _, expected = target
    served.expect(expected)
    assert sample(served) == expected
    assert any(len(set(sizes)) > 1 for sizes in served.sizes_by_step())
    assert any(done.branched for done in served.rounds)


def test_a_nodes_tier_is_the_smallest_size_that_verifies_it():
    from ddtree.serving.drafting.trees import Trees
    from ddtree.serving.verifying.sharing import Sharing

    trees = Trees(slots=3, size=5, max_depth=4, block_depth=4, device=torch.device("cpu"))
    trees.chance[2, 1:] = torch.tensor([0.9, 0.8, 0.7, 0.6])
    trees.chance[0, 1:] = torch.tensor([0.75, 0.2, 0.1, 0.1])
    starts = torch.tensor([0, 3, 6, 13], dtype=torch.int32)  # The third request is a prompt.
    step = Sharing(trees, np.array([4, 4, 0]), size=2, starts=starts, most_logits=99)
    logit_bounds, *_ = step.reallocate_drafts(torch.tensor([2, 0, 1]))
    assert starts.tolist() == [0, 4, 6, 13] and logit_bounds.tolist() == [0, 4, 6, 7]
    paths = torch.tensor([[0, 1, 2, 3], [0, 1, 2, 9], [0, 0, 0, 0]])
    assert step.in_tiers(paths)[:2].tolist() == [[0, 1, 1, 2], [0, 2, 3, 4]]


def test_no_node_is_taken_past_a_requests_room():
    from ddtree.serving.verifying.sharing import even_split, take_turns

    chances = torch.tensor([[0.9, 0.8, 0.7], [0.5, 0.0, 0.0], [0.5, 0.6, 0.1]], dtype=torch.float64)
    turns = take_turns(chances, room=torch.tensor([2, 3, 3]))
    assert turns.tolist() == [[0, 1, 8], [3, 6, 7], [4, 2, 5]]
    assert even_split(np.array([9, 1, 9, 0]), 8).tolist() == [4, 1, 3, 0]
