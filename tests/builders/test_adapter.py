"""The adapter: its lattice, its file, and what fitting it learns."""

import pytest
import torch

from ddtree import DDTreeError
from ddtree.builders.adaptive import AdaptiveHead
from ddtree.builders.adaptive.adapter import EDGES, STATES
from ddtree.builders.adaptive.proposals import Sources
from ddtree.builders.adaptive.vectors import FINE_ROWS, pack_vectors, unpack_vectors
from ddtree.hub import folder_at_hand
from ddtree.recordings import Trace
from ddtree.training.answers import Answer
from ddtree.training.head.adapter import fit_adapter, kept_if_better, read_embeddings
from ddtree.training.head.drafts import drafts_of_answer, drafts_of_trace
from ddtree.tree import Lattice
from tests.tiny import VOCAB, random_adapter

DEPTH = 4


def random_draft(width=64):
    torch.manual_seed(1)
    return Lattice.from_logits(2 * torch.randn(3, DEPTH, VOCAB), width), torch.tensor([4, 9, 90])


def linked_pairs(length, seed):
    """Every other token is one of four, and decides the next. The drafter knows only the four."""
    generator = torch.Generator().manual_seed(seed)
    choice = torch.randint(4, (length // 2,), generator=generator).repeat_interleave(2)
    tokens = 4 * (torch.arange(length) % 20) + choice
    ahead = 4 * (torch.arange(1, length + DEPTH) % 20).unfold(0, DEPTH, 1)[: length - 1, :, None]
    logits = torch.full((length - 1, DEPTH, VOCAB), -9.0).scatter(2, ahead + torch.arange(4), 0.0)
    return Trace("test", tokens, 1, 0, 0.0, Lattice.from_logits(logits, 8))


def test_each_state_has_the_chances_after_the_token_that_leads_to_it():
    adapter, (lattice, anchor) = random_adapter(), random_draft()
    adapted = adapter.adapt(lattice, anchor)
    assert adapted.tokens.shape == (3, DEPTH, STATES, EDGES)
    tokens, logq = lattice.tokens[:, :, 0], lattice.logq[:, :, 0]
    reading = adapter.read(tokens, logq, anchor)
    seen = set()
    for edge in range(EDGES):
        # Follow this edge out of each state, and score the path as training does.
        path, states = [anchor], [torch.zeros(3).long()]
        for depth in range(DEPTH - 1):
            path.append(adapted.tokens[range(3), depth, states[-1], edge])
            states.append(adapted.next[range(3), depth, states[-1], edge])
        path, states = torch.stack(path, 1), torch.stack(states, 1)
        parents = adapter.vectors[adapter.row[path]][:, :, None]
        gain = adapter.parent_gain[states][:, :, None]
        chances = adapter.log_chances(reading, logq, parents, gain)[:, :, 0, :-1]
        expected, order = chances.topk(EDGES)
        taken = torch.arange(3)[:, None], torch.arange(DEPTH), states
        torch.testing.assert_close(adapted.logq[taken], expected, atol=1e-4, rtol=0)
        assert adapted.tokens[taken].equal(tokens.gather(2, order))
        seen |= set(states.flatten().tolist())
    assert seen == set(range(STATES))
    assert not adapted.tokens[:, 1, 0].equal(adapted.tokens[:, 1, 1])


@pytest.mark.parametrize("width", [1, 5, 80])
def test_any_width_and_absent_candidates_give_a_sound_lattice(width):
    lattice, anchor = random_draft(width)
    lattice.logq[0] = lattice.logq[1, 2, :, 3:] = -torch.inf
    adapted = random_adapter().adapt(lattice, anchor)
    assert adapted.logq[0].isneginf().all() and adapted.logq[1, 2, :, 3:].isneginf().all()
    assert adapted.logq[1, :, :, 0].isfinite().all() and adapted.logq[2].isfinite().all()
    assert (adapted.logq.exp().sum(-1) < 1).all()
    assert adapted.next.max() < adapted.next.shape[2]


def test_a_lattice_with_states_of_its_own_is_left_alone():
    adapter, (lattice, anchor) = random_adapter(), random_draft()
    adapted = adapter.adapt(lattice, anchor)
    assert adapter.adapt(adapted, anchor) is adapted


@pytest.mark.parametrize("has_embeddings", [True, False])
def test_fitting_learns_which_child_follows_which_parent(has_embeddings):
    torch.manual_seed(0)
    embeddings = torch.randn(VOCAB, 64) if has_embeddings else None
    drafts = drafts_of_trace(linked_pairs(512, seed=0))
    adapter = fit_adapter(drafts, embeddings, VOCAB, passes=20, most_tokens=VOCAB, seed=0)
    held_out = linked_pairs(60, seed=1)
    lattice, history = held_out.at(torch.arange(1, 50, 2))  # The next token is a free choice.
    adapted = adapter.adapt(lattice, history.anchor)
    free, decided = adapted.logq[:, 0, 0, 0].exp(), adapted.logq[:, 1, :4, 0].exp()
    assert free.mean() < 0.6 < 0.8 < decided.mean()
    assert adapted.tokens[:, 1, :4, 0].equal(
        lattice.tokens[:, 0, 0, :4] % 4 + lattice.tokens[:, 1, 0, :4] // 4 * 4
    )
    assert kept_if_better(adapter, [held_out]) is adapter


def test_the_shared_state_learns_nothing_of_the_parent_that_has_its_number():
    torch.manual_seed(0)
    lattice = Lattice.from_logits(torch.randn(200, DEPTH, VOCAB), 64)
    drafts = drafts_of_trace(Trace("test", torch.randint(VOCAB, (201,)), 1, 0, 0.0, lattice))
    adapter = fit_adapter(drafts, None, VOCAB, passes=2, most_tokens=VOCAB, seed=0)
    assert not adapter.parent_gain[-1].any()
    assert (adapter.parent_gain[:-1] != 1).any(1).all()


def test_the_parent_can_change_how_far_the_drafter_is_trusted():
    adapter, (lattice, anchor) = random_adapter(), random_draft()
    adapter.query.weight[:-2] = adapter.query.bias[:-2] = 0  # No candidate's vector counts.
    adapter.query.weight[-2] /= 8
    adapted = adapter.adapt(lattice, anchor)
    drafted = lattice.logq[..., :EDGES]
    gaps, drafted_gaps = adapted.logq[..., :1] - adapted.logq, drafted[..., :1] - drafted
    factor = gaps[..., -1:] / drafted_gaps[..., -1:]
    torch.testing.assert_close(gaps, factor * drafted_gaps, atol=1e-4, rtol=0)
    assert factor[:, 1:].std(2).min() > 0.01


def test_the_commonest_tokens_vectors_are_stored_more_exactly():
    torch.manual_seed(0)
    vectors = torch.randn(FINE_ROWS + 100, 64) * torch.rand(FINE_ROWS + 100, 1)
    error = (unpack_vectors(pack_vectors(vectors)) - vectors).norm(dim=1) / vectors.norm(dim=1)
    assert error[:FINE_ROWS].mean() < 0.03 < error[FINE_ROWS:].mean() < 0.12


def test_an_adapter_that_does_harm_is_left_out(capsys):
    assert kept_if_better(random_adapter(), [linked_pairs(60, seed=1)]) is None
    assert "it is left out" in capsys.readouterr().out


def test_drafts_carry_the_targets_chances_for_their_own_positions():
    top_tokens = torch.tensor([[5, 1], [6, 5], [7, 2]])
    top_logp = torch.tensor([[0.5, 0.25], [0.75, 0.125], [1.0, 0.0]]).log()
    answer = Answer(torch.tensor([8, 9, 5, 6, 7]), None, top_tokens, top_logp)
    candidates = torch.tensor([5, 6, 7]).expand(2, 2, 1, 3)
    lattice = Lattice(candidates, torch.zeros(candidates.shape), candidates * 0)
    drafts = drafts_of_answer(answer, torch.tensor([1, 3]), lattice)
    assert (drafts.anchor.tolist(), drafts.future.tolist()) == ([9, 6], [[5, 6], [7, -1]])
    assert drafts.teacher[0].tolist() == [[0.5, 0, 0], [0.125, 0.75, 0]]
    assert drafts.teacher[1, 0].tolist() == [0, 0, 1]


def test_a_saved_adapter_is_close_to_the_fitted_one(tmp_path):
    head = AdaptiveHead(Sources(VOCAB), adapter=random_adapter())
    head.save(tmp_path / "saved.head")
    loaded = AdaptiveHead.load(tmp_path / "saved.head").adapter
    assert loaded.row.equal(head.adapter.row)
    torch.testing.assert_close(loaded.state_dict(), head.adapter.rounded().state_dict(), atol=0, rtol=0)
    for name, weight in head.adapter.state_dict().items():
        error = (loaded.state_dict()[name] - weight).norm() / weight.norm()
        assert error < (0.03 if name == "vectors" else 1e-3)

    head.adapter.up.bias[0] = torch.nan
    head.save(tmp_path / "saved.head")
    with pytest.raises(DDTreeError, match="aren't finite"):
        AdaptiveHead.load(tmp_path / "saved.head")


@pytest.mark.parametrize("family", ["llama", "qwen3_5"])
def test_embeddings_are_read_from_a_checkpoint_that_is_at_hand(checkpoint, family):
    folder, model = checkpoint(family)
    found = read_embeddings(folder_at_hand(str(folder)), VOCAB)
    assert found.equal(model.get_input_embeddings().weight[:VOCAB])
    assert read_embeddings(folder, 10 * VOCAB) is None
    assert folder_at_hand(str(folder / "gone")) is None and folder_at_hand("nobody/nothing") is None
