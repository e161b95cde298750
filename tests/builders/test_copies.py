"""Long copies, edits in them, and the tokens that end a request, with no head."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import ddtree
from ddtree import Engine, SamplingParams
from ddtree.analysis.stand_in import VOCAB_SIZE, StandIn
from ddtree.builders import TreeSpec
from ddtree.builders.adaptive import AdaptiveHead
from ddtree.builders.adaptive.beam import beam_search
from ddtree.drafters import load_drafter
from ddtree.kernels.backend import TORCH, triton_kernels
from ddtree.recordings import Trace
from ddtree.target import load_target
from ddtree.tree import Lattice
from tests.analysis.real_curves import WORKING
from tests.builders.test_adaptive import DEVICE, assert_same_trees, on, paths
from tests.tiny import save_drafter

LENGTH = 600


def random_text(length, seed=0):
    return torch.randint(VOCAB_SIZE, (length,), generator=torch.Generator().manual_seed(seed))


@pytest.fixture(scope="module")
def blind():
    """The drafts of a real drafter's statistics along another text: sure of themselves, and wrong."""
    return StandIn.fitted(WORKING["27B, LiveCodeBench"]).trace(LENGTH, np.random.default_rng(1)).lattice


def written_again(lattice, distance, edit=lambda passage: passage):
    prompt = random_text(distance)
    answer = edit(prompt[:LENGTH])[:LENGTH]
    lattice = Lattice(*(column[: len(answer)] for column in (lattice.tokens, lattice.logq, lattice.next)))
    return Trace("test", torch.cat([prompt, answer]), distance, 0, 0.0, lattice)


@pytest.mark.parametrize(("budget", "least"), [(31, 22), (63, 40)])
def test_a_passage_from_far_back_takes_the_budget(blind, budget, least):
    assert ddtree.replay([written_again(blind, 30_000)], "adaptive", budget).accept_length >= least


def test_a_copy_is_not_bound_by_the_passages_that_are_searched(blind):
    (lengths,) = ddtree.replay([written_again(blind, 30_000)], "adaptive", 255).accept_lengths
    assert max(lengths) > 150


@pytest.mark.parametrize("distance", [1000, 30_000])
@pytest.mark.parametrize(("removed", "added"), [(1, 1), (0, 1), (5, 0), (3, 3)])
def test_a_copy_goes_on_at_once_after_an_edit(blind, distance, removed, added):
    def edit(passage):
        return torch.cat([passage[:300], random_text(added, seed=1), passage[300 + removed :]])

    unsure = replace(blind, logq=blind.logq - 2)
    (lengths,) = ddtree.replay([written_again(unsure, distance, edit)], "adaptive", 31).accept_lengths
    by_start = dict(zip(np.cumsum([0, *lengths]).tolist(), lengths, strict=False))
    assert by_start[300 + max(added, 1)] >= 8


def tree_after_a_copy(search, stop_ids=()):
    """With 4 scored levels. The far copy was edited 3 tokens ago, and the near one is a loop."""
    head = AdaptiveHead.unfitted(VOCAB_SIZE)
    builder = replace(TreeSpec("adaptive", 40).builder(2, head), levels=4)
    text = random_text(2400)
    text[2100:2160] = text[:60]
    text[2156] = 7
    text[2360:2400] = text[2340:2360].repeat(2)
    lattice = Lattice.from_logits(torch.randn(400, 2, 50, generator=torch.Generator().manual_seed(0)), 2)
    trace = Trace("test", text, 2000, 0, 0.0, lattice, stop_ids=tuple(text[list(stop_ids)].tolist()))
    given = trace.at(torch.tensor([160, 399]))
    if search == "torch":
        return beam_search(*given, head, builder.limits), text
    if search == "numba":
        return builder(*given, TORCH), text
    return replace(builder, head=head.to(DEVICE))(*on(DEVICE, *given), triton_kernels()), text


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("search", ["numba", "triton"])
@pytest.mark.parametrize("stop_ids", [(), (75, 2341)])
def test_the_searches_lay_the_same_copy_and_end_it_before_a_stop_token(search, stop_ids):
    tree, text = tree_after_a_copy(search, stop_ids)
    assert_same_trees(tree, tree_after_a_copy("torch", stop_ids)[0])
    far, near = (max(paths(tree, row), key=len) for row in range(2))
    assert list(far) == text[60 : 60 + len(far)].tolist()
    if stop_ids:
        assert len(far) == 15
        assert not torch.isin(tree.tokens[:, 1:].cpu(), text[list(stop_ids)]).any()
    else:
        assert len(far) > 20
        assert len(near) > 25 and list(near) == text[2379:2399].repeat(2)[: len(near)].tolist()


@pytest.mark.parametrize("ignore_eos", [False, True])
def test_the_engine_spends_no_node_on_a_token_that_ends_the_request(checkpoint, tmp_path, ignore_eos):
    target = load_target(checkpoint("llama")[0], "cpu")
    engine = Engine(target, None, load_drafter(save_drafter(tmp_path), target), budget=40)
    end = target.stop_ids[0]
    params = SamplingParams(max_tokens=1, temperature=0, stop_token_ids=[9], ignore_eos=ignore_eos)
    engine.generate([[5, 6, end, 7, 5, 6, 9, 8] * 3 + [5, 6]], params)
    drafted = engine._batch.last_round.tree.tokens[0, 1:].tolist()
    assert 9 not in drafted and (end in drafted) == ignore_eos


def test_a_long_copy_is_lossless_and_equals_replay(checkpoint, tmp_path):
    """A bias makes the text repeat, and the hybrid's states must follow a path far past the block."""
    target = load_target(checkpoint("qwen3_5")[0], "cpu")
    drafter = load_drafter(save_drafter(tmp_path), target)
    params = SamplingParams(max_tokens=100, temperature=0, logit_bias={7: 100})
    prompt = [7] * 70 + [5, 7]
    (live,) = Engine(target, None, drafter, budget=63).generate([prompt], params)
    (plain,) = Engine(target).generate([prompt], params)
    assert max(live.accept_lengths) > 20
    assert live.logprobs == pytest.approx(plain.logprobs, abs=1e-3)
    tokens = torch.tensor(prompt + live.token_ids)
    anchors = torch.arange(len(prompt) - 1, len(tokens) - 1)
    lattice = drafter.lattices_at(tokens, target.read(tokens, drafter.taps)[1], anchors, 5, 64)
    trace = Trace("test", tokens, len(prompt), 0, 0.0, lattice, stop_ids=target.stop_ids)
    assert ddtree.replay([trace], "adaptive", 63).accept_lengths == [live.accept_lengths]


def test_ids_past_the_heads_vocabulary_are_refused(blind):
    with pytest.raises(ddtree.DDTreeError, match="token ids below 100"):
        ddtree.replay([written_again(blind, 600)], "adaptive", 3, head=AdaptiveHead.unfitted(100))
