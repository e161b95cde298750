import sys
from importlib.util import find_spec
from unittest import mock

import pytest
import torch
import transformers

from ddtree import DDTreeError
from ddtree.drafters import load_drafter
from ddtree.drafters.heads import MARKOV_STATES
from ddtree.target import load_target
from tests.drafters.common import (
    dspark,
    greedy_path,
    hidden_at,
    logits_of,
    paths,
    random_tensors,
    random_text,
    save_random,
)
from tests.tiny import HIDDEN, MASK, VOCAB, drafter_config, save_drafter

KINDS = ["vanilla", "gated", "rnn"]
ANCHOR = 12


@pytest.fixture(scope="module")
def target(checkpoint):
    return load_target(checkpoint("qwen3")[0], "cpu")


@pytest.fixture(scope="module")
def speculators():
    if not find_spec("speculators"):
        pytest.skip("needs the speculators package")
    sys.modules.setdefault("speculators.train.data", mock.Mock())  # its data loader needs a serving stack
    from speculators.models.dspark import core

    return core


def saved_by_speculators(speculators, folder, target, **keys):
    backbone = {k: v for k, v in drafter_config().items() if k not in ("dflash_config", "block_size")}
    backbone |= dict(layer_types=["sliding_attention", "full_attention"], sliding_window=64)
    config = speculators.DSparkSpeculatorConfig(
        transformer_layer_config=transformers.Qwen3Config(**backbone, use_sliding_window=True),
        aux_hidden_state_layer_ids=[1, 2],
        mask_token_id=MASK,
        block_size=4,
        markov_rank=8,
        **keys,
    )
    config.transformer_layer_config._attn_implementation = "eager"
    model = speculators.DSparkDraftModel(config).eval().requires_grad_(False)
    tensors = random_tensors(config.to_dict()) | {"embed_tokens.weight": target.embed.weight}
    report = model.load_state_dict({"lm_head.weight": target.lm_head.matrix} | tensors, strict=False)
    assert not report.unexpected_keys and all(key.startswith("verifier") for key in report.missing_keys)
    model.save_pretrained(folder)
    return model


def forced(speculators, model, tokens, taps, path):
    """Its training pass along `path`: log-probabilities [depth, target vocabulary] and confidence logits."""
    tokens = tokens.clone()
    tokens[ANCHOR + 1 : ANCHOR + 1 + len(path)] = torch.tensor(path)
    mask = (torch.arange(len(tokens)) == ANCHOR)[None].long()
    with (
        mock.patch.object(speculators, "compute_metrics", return_value=(0, {})) as seen,
        torch.compiler.set_stance("force_eager"),
    ):
        model(taps[None], tokens[None], mask, taps[None, :, :HIDDEN], mask * 0, max_anchors=1)
    first = 0 if model.config.sample_from_anchor else 1
    logits, _, confidence = (t[0, first:] for t in seen.call_args.args[:3])
    logq = torch.full((len(logits), VOCAB), -torch.inf)
    logq[:, model.t2d if model.use_draft_vocab else slice(None)] = logits.log_softmax(-1)
    return logq, confidence


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("anchor_first", "rows"), [(True, VOCAB), (False, 40)])
def test_every_branch_matches_speculators(speculators, tmp_path, target, kind, anchor_first, rows):
    keys = dict(markov_head_type=kind, sample_from_anchor=anchor_first, draft_vocab_size=rows)
    model = saved_by_speculators(
        speculators, tmp_path, target, confidence_head_with_markov=anchor_first, **keys
    )
    drafter, (tokens, taps) = load_drafter(tmp_path, target), random_text(24)
    lattice = drafter.lattices_at(tokens, taps, torch.tensor([ANCHOR]), 4, 2)
    found = paths(lattice)
    deepest = [path for path in found if len(path) == drafter.depth(4)]
    assert len({path[0] for path in deepest}) == 2
    for path in deepest:
        expected, _ = forced(speculators, model, tokens, taps, path)
        for depth, token in enumerate(path):
            assert found[path[: depth + 1]] == pytest.approx(float(expected[depth, token]), abs=1e-4)

    chain = greedy_path(lattice)
    expected, confidence = forced(speculators, model, tokens, taps, chain)
    assert chain == expected.argmax(-1).tolist()
    chances = confidence.sigmoid()[1:]
    for threshold in torch.cat([chances - 1e-4, chances + 1e-4]).clamp(0, 1).tolist():
        cutting = load_drafter(tmp_path, target, min_confidence=threshold)
        cut = greedy_path(cutting.lattices_at(tokens, taps, torch.tensor([ANCHOR]), 4, 1))
        assert cut == chain[: 1 + int((chances >= threshold).cumprod(0).sum())]


@pytest.mark.parametrize("kind", KINDS)
def test_a_wide_lattice_gives_each_parent_its_own_softmax(tmp_path, target, kind):
    """Past the beam too: a path that fell out of it must end, and not borrow another's children."""
    drafter, (tokens, taps) = load_drafter(save_random(tmp_path, **dspark(kind)), target), random_text(24)
    head, anchors = drafter.draft_heads.markov_head, torch.tensor([ANCHOR])
    hidden = hidden_at(drafter, tokens, taps, anchors, 3)[0]
    found = paths(drafter.lattices_at(tokens, taps, anchors, 3, 64))
    deepest = [path for path in found if len(path) == 3]
    assert len({path[1] if kind != "rnn" else path[:2] for path in deepest}) == MARKOV_STATES
    deepest, memory = torch.tensor(deepest), torch.zeros(len(deepest), 8)
    for depth, parent in enumerate([tokens[anchors].expand(len(deepest)), *deepest.T[:2]]):
        features, memory = head(hidden[depth].expand(len(deepest), -1), head.markov_w1(parent), memory)
    expected = (
        (logits_of(drafter, hidden[2]) + head.markov_w2(features)).log_softmax(-1).gather(1, deepest[:, 2:])
    )
    ours = torch.tensor([found[tuple(path)] for path in deepest.tolist()])
    torch.testing.assert_close(ours, expected[:, 0], atol=1e-4, rtol=0)


def test_the_greedy_path_survives_when_it_is_not_the_likeliest(tmp_path, target):
    drafter, (tokens, taps) = load_drafter(save_random(tmp_path, **dspark("rnn")), target), random_text(24)
    head, anchors = drafter.draft_heads.markov_head, torch.arange(24)
    hidden, lattice = (
        hidden_at(drafter, tokens, taps, anchors, 15),
        drafter.lattices_at(tokens, taps, anchors, 15, 1),
    )
    chains, memory = [tokens], torch.zeros(24, 8)
    for row in hidden.unbind(1):
        features, memory = head(row, head.markov_w1(chains[-1]), memory)
        chains.append((logits_of(drafter, row) + head.markov_w2(features)).argmax(-1))
    assert [greedy_path(lattice, row) for row in range(24)] == torch.stack(chains[1:], 1).tolist()


@pytest.mark.parametrize("kind", KINDS)
def test_a_markov_head_in_a_dflash_file_is_used(tmp_path, target, kind):
    tensors, (tokens, taps) = random_tensors(drafter_config(**dspark(kind))), random_text(24)
    unmarked = load_drafter(save_drafter(tmp_path / "a", drafter_config(), tensors), target)
    marked = load_drafter(save_random(tmp_path / "b", **dspark(kind)), target)
    assert unmarked.describe().startswith("DSpark") and f"{kind} Markov head" in unmarked.describe()
    ours, expected = (d.lattices_at(tokens, taps, torch.tensor([ANCHOR]), 5, 4) for d in (unmarked, marked))
    assert torch.equal(ours.logq, expected.logq)


def test_a_threshold_needs_a_confidence_head(tmp_path, target):
    with pytest.raises(DDTreeError, match="confidence head"):
        load_drafter(save_random(tmp_path), target, min_confidence=0.5)
