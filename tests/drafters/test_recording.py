"""Candidates along a whole text, and the fused pass through the Triton kernels."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ddtree.drafters import backbone, load_drafter, recording
from ddtree.drafters.recording import candidates_along
from ddtree.target import load_target
from tests.drafters.common import dspark, hidden_at, history, logits_of, random_text, save_random

MIXED = dict(layer_types=["sliding_attention", "full_attention"], sliding_window=6)
WINDOWED = dict(layer_types=["sliding_attention"] * 2, sliding_window=6)


@pytest.fixture(scope="module")
def target(checkpoint):
    return load_target(checkpoint("qwen3")[0], "cpu")


class Largest(TorchDispatchMode):
    """The most elements in any tensor that an operation allocates."""

    elements = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        out = op(*args, **(kwargs or {}))
        if not op.is_view:
            self.elements = max([self.elements, *(t.numel() for t in tree_leaves(out) if torch.is_tensor(t))])
        return out


@pytest.mark.parametrize("keys", [MIXED, WINDOWED | dspark(), None], ids=["mixed", "dspark", "ngram"])
@pytest.mark.parametrize("first", [0, 13])
def test_chunks_of_taps_give_the_lattices_of_the_whole_text(tmp_path, target, monkeypatch, keys, first):
    drafter = load_drafter(save_random(tmp_path, **keys) if keys else "ngram", target)
    tokens, taps = random_text(30)
    expected = drafter.lattices_at(tokens, taps, torch.arange(first, 30), 3, 2)
    monkeypatch.setattr(recording, "ANCHORS_PER_PASS", 7)
    monkeypatch.setattr(recording, "CPU_LOGITS", 96 * 3 * 4)
    monkeypatch.setattr(backbone, "CPU_SCORES", 600)
    parts = list(candidates_along(drafter, tokens, taps.split(11), first, 3, 2))
    for name, column in vars(expected).items():
        if column is not None:
            ours = torch.cat([getattr(part, name) for part in parts])
            torch.testing.assert_close(ours, column, atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", ["gemma4", "gpt_oss"])
def test_a_language_model_with_sinks_or_several_head_sizes_records_what_it_drafts(checkpoint, target, family):
    drafter = load_drafter(checkpoint(family)[0], target)
    tokens, _ = random_text(9)
    (recorded,) = candidates_along(drafter, tokens, (), 7, 4, 2)
    state = drafter.new_state(1, 20, 4)
    state.prefill(0, 0, tokens[None, :7], tokens[None, :7, None])
    live = state.draft(history(tokens, 7), 2)
    torch.testing.assert_close(live.logq[0], recorded.logq[0], atol=1e-4, rtol=0)


def test_a_windowed_drafter_records_a_long_text_in_the_memory_of_a_short_one(tmp_path, target):
    drafter = load_drafter(save_random(tmp_path, **WINDOWED), target)
    largest = []
    for length in (64, 1600):
        tokens, taps = random_text(length)
        chunks = taps.split(32)
        with Largest() as seen:
            list(candidates_along(drafter, tokens, chunks, length - 8, 5, 4))
            drafter.lattices_at(tokens, taps, torch.arange(length - 8, length), 5, 4)
        largest.append(seen.elements)
    assert largest[0] == largest[1]


def test_the_entropy_is_that_of_the_whole_distribution(tmp_path, target):
    drafter = load_drafter(save_random(tmp_path, final_logit_softcapping=2.0), target)
    tokens, taps = random_text(9)
    anchors = torch.tensor([4, 8])
    expected = torch.distributions.Categorical(
        logits=logits_of(drafter, hidden_at(drafter, tokens, taps, anchors, 5))
    )
    torch.testing.assert_close(
        drafter.lattices_at(tokens, taps, anchors, 5, 2).entropy[..., 0], expected.entropy()
    )


@pytest.mark.skipif(torch.cuda.is_available(), reason="the interpreter is off")
def test_a_draft_through_the_triton_kernels_equals_the_training_pass(tmp_path, checkpoint, target):
    pytest.importorskip("triton")
    folder = save_random(tmp_path, **MIXED, attention_bias=True)
    tokens, taps = random_text(12)
    drafter = load_drafter(folder, load_target(checkpoint("qwen3")[0], "cpu", kernels="triton"))
    state = drafter.new_state(1, 20, 3)
    state.prefill(0, 0, tokens[None, :9], taps[None, :9])
    state.commit(history(tokens, 9), tokens[None, 9:], taps[None, 9:], torch.tensor([2]))
    expected = load_drafter(folder, target).lattices_at(tokens, taps, torch.tensor([11]), 3, 4)
    torch.testing.assert_close(vars(state.draft(history(tokens, 11), 4)), vars(expected), atol=1e-4, rtol=0)
    assert not any("forward" in vars(module) for module in drafter.backbone.modules())
