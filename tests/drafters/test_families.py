"""What every drafter owes the engine and the recorder."""

import math
import warnings

import pytest
import torch
import transformers as tf

from ddtree import Engine, SamplingParams
from ddtree.builders import TREES, TreeSpec
from ddtree.drafters import load_drafter
from ddtree.drafters.backbone import Backbone
from ddtree.drafters.block import BlockDrafter
from ddtree.drafters.config import parse_config
from ddtree.drafters.heads import DraftHeads
from ddtree.drafters.lm import LMDrafter
from ddtree.drafters.ngram import NgramDrafter
from ddtree.engine.batch import Batch, Speculation
from ddtree.kernels.backend import TORCH
from ddtree.sampling import Stages
from ddtree.target import Target, load_target
from tests.drafters.common import (
    DFLASH2,
    dspark,
    greedy_path,
    hidden_at,
    history,
    paths,
    random_tensors,
    save_random,
)
from tests.tiny import LAYERS, VOCAB, Oracle, drafter_config, save_drafter, save_target, target_config

BLOCKS = {
    "dflash": {},
    "reduced": dict(draft_vocab_size=16),
    "dspark": dspark(),
    "dspark rnn": dspark("rnn", sample_from_anchor=False, draft_vocab_size=40),
    "dflash2": DFLASH2,
}
SLIDING = dict(use_sliding_window=True, sliding_window=3, max_window_layers=1)
MODELS = {"lm": ("qwen3", {}), "sliding lm": ("qwen3", SLIDING), "hybrid lm": ("qwen3_5", {})}
PROMPTS = [[5, 6, 7, 8, 5, 6, 9, 5, 6], [11]]
PARAMS = SamplingParams(max_tokens=14, temperature=0, ignore_eos=True)


@pytest.fixture(scope="module")
def target(checkpoint):
    return load_target(checkpoint("qwen3")[0], "cpu")


@pytest.fixture(scope="module", params=[*BLOCKS, "ngram", *MODELS])
def drafter(request, target, tmp_path_factory):
    folder, name = tmp_path_factory.mktemp("drafter"), request.param
    if name in MODELS:
        save_target(folder, MODELS[name][0], **MODELS[name][1])
    elif name in BLOCKS:
        save_random(folder, **BLOCKS[name])
    return load_drafter(name if name == "ngram" else folder, target)


def assert_same_paths(ours, expected):
    assert ours.keys() == expected.keys()
    assert ours == pytest.approx(expected, abs=2e-4)


@pytest.mark.parametrize("tree", TREES)
def test_live_decoding_is_lossless_and_drafts_the_recorded_lattices(target, drafter, tree, monkeypatch):
    method = "new_paged_state" if hasattr(drafter, "new_paged_state") else "new_state"
    drafts, new_state = [], getattr(drafter, method)

    def spying(*args):
        state = new_state(*args)
        draft = state.draft

        def spy(history, width):
            drafts.append((history.position.tolist(), draft(history, width)))
            return drafts[-1][1]

        state.draft = spy
        return state

    monkeypatch.setattr(drafter, method, spying)
    params = SamplingParams(max_tokens=14, temperature=0.3, seed=1, ignore_eos=True)
    outputs = Engine(target, None, drafter, tree, 12, 2, block_size=5).generate(PROMPTS, params)
    plain = Engine(target).generate(PROMPTS, params)
    assert [o.token_ids for o in outputs] == [o.token_ids for o in plain]
    for slot, output in enumerate(outputs):
        tokens = torch.tensor(output.prompt_token_ids + output.token_ids)
        live = drafts[: output.rounds]
        anchors = torch.tensor([positions[slot] for positions, _ in live])
        recorded = drafter.lattices_at(tokens, target.read(tokens, drafter.taps)[1], anchors, 5, 50)
        for row, (_, lattice) in enumerate(live):
            assert_same_paths(paths(lattice, slot), paths(recorded, row, lattice.tokens.shape[3]))
            if recorded.entropy is not None:
                torch.testing.assert_close(lattice.entropy[slot, 0], recorded.entropy[row, 0])
        assert (recorded.logq <= 0).all() and (recorded.logq[..., :-1] >= recorded.logq[..., 1:]).all()


@pytest.mark.parametrize("name", [*BLOCKS, "ngram", "qwen3", "qwen3_5"])
def test_no_drafter_syncs(name):
    with torch.device("meta"):
        family = name if name.startswith("qwen") else "qwen3"
        target = Target(tf.AutoModelForCausalLM.from_config(target_config(family)), TORCH)
        drafter = NgramDrafter() if name == "ngram" else LMDrafter(target)
        if name in BLOCKS:
            config = parse_config(drafter_config(**BLOCKS[name]), {}, LAYERS)
            head = torch.nn.Linear(config.hidden_size, config.lm_head_rows)
            drafter = BlockDrafter(Backbone(config), target.embed, head, TORCH, DraftHeads(config, 0.5))
    speculation = Speculation(drafter, TreeSpec("ddtree", 8).builder(drafter.depth(3)), 3)
    with torch.inference_mode():
        batch = Batch(target, speculation, 2, 64, Stages(random=False, filters=False, penalties=False))
        before = dict(vars(batch.draft_state))
        batch.round(64)
    assert all(vars(batch.draft_state)[key] is value for key, value in before.items())  # as a graph needs


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5"])
def test_a_language_model_drafts_its_own_greedy_text(checkpoint, family):
    folder, model = checkpoint(family)
    engine = Engine.from_pretrained(folder, folder, "chain", device="cpu")
    assert engine.generate(PROMPTS[0], PARAMS)[0].accept_lengths == [5, 5, 4]

    tokens = torch.tensor(PROMPTS[0])
    lattice = engine.drafter.lattices_at(tokens, tokens[:, None][:, :0], torch.tensor([4]), 5, 3)
    chain = greedy_path(lattice)
    expected = model(torch.tensor([PROMPTS[0][:5] + chain])).logits[0, 4:-1].log_softmax(-1).topk(3)
    torch.testing.assert_close(lattice.logq[0, :, 0], expected.values, atol=1e-4, rtol=0)
    assert torch.equal(lattice.tokens[0, :, 0], expected.indices)
    logits = model(torch.tensor([PROMPTS[0][:5] + chain])).logits[0, 4:-1]
    torch.testing.assert_close(
        lattice.entropy[0, :, 0], torch.distributions.Categorical(logits=logits).entropy()
    )
    assert len(paths(lattice)) == 4 * 3  # only the chain has children


def test_a_language_model_follows_a_path_longer_than_its_block(target):
    drafter, tokens = LMDrafter(target), torch.arange(10, 30)
    state, no_taps = drafter.new_state(1, 32, 3), torch.zeros(20, 0)
    state.draft(history(tokens, 0), 2)
    state.commit(history(tokens, 0), tokens[None, :8], no_taps[None, :8], torch.tensor([7]))
    expected = drafter.lattices_at(tokens, no_taps, torch.tensor([7]), 3, 2)
    assert_same_paths(paths(state.draft(history(tokens, 7), 2)), paths(expected))


def ngram_paths(text, block_size):
    return paths(
        NgramDrafter().new_state(1, 0, block_size).draft(history(torch.tensor(text), len(text) - 1), 8)
    )


def test_ngram_matches_share_their_prefixes_and_the_longer_weighs_more():
    found = ngram_paths([1, 2, 3, 4, 9, 2, 3, 5, 2, 7, 1, 2], 3)
    chances = {(3,): 5 / 8, (7,): 1 / 8, (3, 4): 9 / 15, (3, 5): 4 / 15, (7, 1): 4 / 6}
    assert_same_paths(found, {path: math.log(chance) for path, chance in chances.items()})


def test_ngram_continues_a_cycle_past_the_anchor_and_offers_nothing_without_a_match():
    assert max(ngram_paths([4, 5, 6, 4], 8), key=len) == (5, 6, 4, 5, 6, 4, 5)
    assert ngram_paths([4, 5, 6], 8) == ngram_paths([4], 8) == {}


def test_nodes_carry_the_mapped_ids(tmp_path):
    save_target(tmp_path / "target", "qwen3", vocab_size=64)
    target = load_target(tmp_path / "target", "cpu")
    config = drafter_config(vocab_size=64, draft_vocab_size=16)
    tensors, tokens = random_tensors(config), torch.tensor(PROMPTS[0])
    drafter = load_drafter(save_drafter(tmp_path / "drafter", config, tensors), target)
    taps, anchors = target.read(tokens, drafter.taps)[1], torch.tensor([8])
    lattice = drafter.lattices_at(tokens, taps, anchors, 2, 64)
    tree = TreeSpec("ddtree", 16).builder(1)(lattice, history(tokens, 8), TORCH)
    logq = (tensors["lm_head.weight"] @ hidden_at(drafter, tokens, taps, anchors, 2)[0, 0]).log_softmax(-1)
    assert torch.equal(tree.tokens[0, 1:], tensors["t2d"].nonzero()[logq.argsort(descending=True), 0])
    torch.testing.assert_close(tree.score[0, 1:], logq.sort(descending=True).values)


def warnings_of(target, drafter, params):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        outputs = Engine(target, None, drafter, "chain").generate(PROMPTS * 4, params)
    assert [o.token_ids for o in outputs] == [
        o.token_ids for o in Engine(target).generate(PROMPTS * 4, params)
    ]
    return [str(warning.message) for warning in caught]


@pytest.mark.parametrize("name", ["dflash", "dspark", "dflash2"])
def test_a_drafter_that_overflows_gives_plain_text_and_one_warning(tmp_path, target, name):
    config = drafter_config(**BLOCKS[name])
    tensors = random_tensors(config)
    tensors["layers.0.mlp.down_proj.weight"][0, 0] = torch.inf
    (message,) = warnings_of(target, load_drafter(save_drafter(tmp_path, config, tensors), target), PARAMS)
    assert "not finite" in message and "float16" in message


def test_a_mismatched_drafter_warns_once_and_a_good_one_never(target):
    params = SamplingParams(max_tokens=20, temperature=0, ignore_eos=True)
    texts = [o.prompt_token_ids + o.token_ids for o in Engine(target).generate(PROMPTS, params)]
    (message,) = warnings_of(target, Oracle(texts, lambda position: 1, VOCAB), params)
    assert "almost no drafted token is accepted" in message and "taps" in message
    assert warnings_of(target, Oracle(texts, lambda position: position % 2), params) == []
    assert warnings_of(target, NgramDrafter(), PARAMS) == []  # it is often empty, and that is no fault
