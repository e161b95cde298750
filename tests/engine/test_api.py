"""vLLM's settings along each accepted path, streaming, and users' builders."""

import subprocess
import sys
from dataclasses import dataclass, replace
from types import SimpleNamespace

import pytest
import torch
import transformers as tf
from tokenizers import Tokenizer, decoders, models

import ddtree
from ddtree import DDTreeError, Engine, SamplingParams
from ddtree.builders import BestFirst
from ddtree.engine.request import EngineRequest
from ddtree.engine.text import TextStream
from ddtree.prompts import load_tokenizer
from tests.engine.common import GREEDY, PROMPTS, oracle_for, tokens_of, with_oracle
from tests.experiments.data.chat import byte_fallback_tokenizer
from tests.tiny import EOS, VOCAB


@pytest.fixture(scope="module")
def tokenizer(checkpoint):
    return load_tokenizer(checkpoint("qwen3_5")[0])


@pytest.fixture(scope="module")
def free(target, tokenizer):
    return Engine(target, tokenizer).generate(PROMPTS, GREEDY)


@pytest.fixture(scope="module")
def engine(target, tokenizer, free):
    return Engine(target, tokenizer, oracle_for(free), "ddtree", 120, batch_size=2)


def logprobs_along(checkpoint, output):
    """transformers' [output tokens, vocabulary]."""
    text = torch.tensor([output.prompt_token_ids + output.token_ids])
    return checkpoint("qwen3_5")[1](text).logits[0, len(output.prompt_token_ids) - 1 : -1].log_softmax(-1)


def test_a_stop_string_inside_an_accepted_path_ends_the_text_there(engine, free):
    words = free[0].text.split()
    assert engine.generate(PROMPTS[:1], GREEDY)[0].accept_lengths[:2] == [5, 5]
    stop = f"{words[6][1:]} {words[7]}"  # It starts inside a token, and ends in the middle of a path.
    output, other = engine.generate(PROMPTS[:2], replace(GREEDY, stop=["never", stop]))
    assert output.text == " ".join([*words[:6], "t"])
    assert (output.token_ids, output.accept_lengths) == (free[0].token_ids[:8], [5, 3])
    assert (output.finish_reason, output.stop_reason, len(output.logprobs)) == ("stop", stop, 8)
    assert (other.text, other.finish_reason, other.stop_reason) == (free[1].text, "length", None)


def test_min_tokens_passes_over_stop_strings(engine, free):
    stop = " ".join(free[0].text.split()[1:3])
    ends = [engine.generate(PROMPTS[:1], replace(GREEDY, stop=stop, min_tokens=n))[0] for n in (2, 3)]
    assert [len(output.token_ids) for output in ends] == [3, 24]


def test_min_tokens_holds_back_stop_tokens_along_each_path(target):
    params = replace(GREEDY, ignore_eos=False, logit_bias={EOS: 100, 9: 90}, stop_token_ids=[9], min_tokens=7)
    plain, tree = with_oracle(target, params, budget=120)
    assert tokens_of(tree) == tokens_of(plain)
    for output in tree:
        assert output.accept_lengths == [5, 3] and output.token_ids[-1] == EOS
        assert not {EOS, 9} & set(output.token_ids[:-1])


def test_logit_bias_moves_the_draw_and_not_the_logprobs(checkpoint, target, free):
    bias = {free[0].token_ids[1]: -torch.inf, 50: 2.5}
    output = with_oracle(target, replace(GREEDY, logit_bias=bias))[1][0]
    expected = logprobs_along(checkpoint, output)
    assert output.logprobs == pytest.approx(expected[range(24), output.token_ids].tolist(), abs=1e-4)
    expected[:, list(bias)] += torch.tensor(list(bias.values()))
    assert output.token_ids == expected.argmax(-1).tolist() != free[0].token_ids
    assert output.rounds <= 8


def test_each_request_gets_the_top_logprobs_that_it_asked_for(checkpoint, target):
    counts = [3, 0, -1, None]
    params = [replace(GREEDY, temperature=1.5, seed=0, logprobs=count) for count in counts]
    *outputs, unasked = with_oracle(target, params, [PROMPTS[0]] * 4)[1]
    assert unasked.top_logprobs is None and unasked.rounds <= 8
    for output, count in zip(outputs, (3, 0, VOCAB), strict=True):
        rows = zip(output.top_logprobs, output.token_ids, logprobs_along(checkpoint, output), strict=True)
        for found, token, row in rows:
            expected = {i: float(row[i]) for i in [*row.topk(count).indices.tolist(), token]}
            assert found == pytest.approx(expected, abs=1e-4)
    assert {len(found) for found in outputs[0].top_logprobs} == {3, 4}


def test_n_continuations_have_successive_seeds(target):
    params = SamplingParams(max_tokens=8, seed=2**63 - 2, ignore_eos=True)
    first, second = with_oracle(target, [replace(params, n=3), params], PROMPTS[:2])[1]
    alone = [replace(params, seed=seed) for seed in (2**63 - 2, 2**63 - 1, -(2**63))]
    assert tokens_of(first.outputs) == tokens_of(Engine(target).generate([PROMPTS[0]] * 3, alone))
    assert len({tuple(tokens) for tokens in tokens_of(first.outputs)}) == 3
    assert second.outputs == [second]


def test_a_stream_adds_up_to_the_output_and_never_shows_part_of_a_stop_string(engine, free):
    params = replace(GREEDY, stop=" ".join(free[0].text.split()[4:6]))  # It spans two rounds.
    deltas = list(engine.stream(PROMPTS, params))
    for index, output in enumerate(engine.generate(PROMPTS, params)):
        own = [delta for delta in deltas if delta.index == index]
        assert "".join(delta.text for delta in own) == output.text
        assert [token for delta in own for token in delta.token_ids] == output.token_ids
        assert [delta.finished for delta in own] == [False] * (output.rounds - 1) + [True]
        assert own[0].text and own[-1].output.accept_lengths == output.accept_lengths
    assert deltas[0].output.finish_reason == "stop"


def test_streamed_text_waits_for_whole_characters_and_survives_a_stray_byte():
    vocabulary = {"a": 0, "<0xC3>": 1, "<0xA9>": 2, "<0xFF>": 3}
    backend = Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
    backend.decoder = decoders.ByteFallback()
    stream, texts = TextStream(tf.PreTrainedTokenizerFast(tokenizer_object=backend), ()), []
    for token in (0, 1, 2, 3, 0, 0):
        stream.append(token, may_stop=True)
        texts.append(stream.settled)
    assert texts[:3] == ["a", "a", "aé"] and texts[-1].startswith("aé") and texts[-1].endswith("aa")


def test_a_stop_token_is_no_part_of_the_text(engine, free):
    words = free[0].text.split()
    params = replace(GREEDY, stop_token_ids=[free[0].token_ids[3]])
    (output,) = engine.generate(PROMPTS[:1], params)
    assert (output.text, output.token_ids) == (" ".join(words[:3]), free[0].token_ids[:4])
    assert "".join(delta.text for delta in engine.stream(PROMPTS[:1], params)) == output.text


def test_text_follows_its_prompt_and_leaves_out_a_character_that_was_cut(target):
    params = replace(GREEDY, max_tokens=4, ignore_eos=True)
    request = EngineRequest(0, 0, [0], params, target, byte_fallback_tokenizer())
    reports = (SimpleNamespace(token_ids=[token], logprobs=[0.0]) for token in (0, 1, 2, 1))
    assert "".join(request.take(report).text for report in reports) == request.output.text == " aé"


def test_tools_reach_the_chat_template(checkpoint, target):
    tokenizer = load_tokenizer(checkpoint("qwen3_5")[0])
    tokenizer.chat_template = "{% for t in tools or [] %}{{ t.function.name }} {% endfor %}t5"
    tools = [{"type": "function", "function": {"name": "t77"}}]
    engine, params = Engine(target, tokenizer), replace(GREEDY, max_tokens=1)
    (output,) = engine.generate([{"role": "user", "content": "t40"}], params, tools=tools)
    assert output.prompt_token_ids == [77, 5]
    with pytest.raises(DDTreeError, match="must be messages"):
        engine.generate("t40", params, tools=tools)


def test_the_progress_bar_shows_only_when_asked_for(engine, capsys):
    engine.generate(PROMPTS, GREEDY)
    assert not capsys.readouterr().err
    engine.generate(PROMPTS, GREEDY, use_tqdm=True)
    assert "3/3" in (shown := capsys.readouterr().err) and "72 tokens" in shown


@pytest.mark.parametrize("setting", [{"stop": "x"}, {"logit_bias": {VOCAB: 1}}, {"logprobs": VOCAB + 1}])
def test_a_setting_that_this_engine_cannot_honour_is_named(target, setting):
    with pytest.raises(DDTreeError, match=f"prompt 0: {next(iter(setting))}"):
        Engine(target).generate(PROMPTS, SamplingParams(**setting))


@dataclass
class Mine:
    depth: int
    budget: int
    width: int | None
    max_depth = 4
    shift = 0

    def __call__(self, lattice, history, kernels):
        tree = BestFirst.make(self.depth, self.budget, self.width)(lattice, history, kernels)
        return replace(tree, tokens=tree.tokens + self.shift * (tree.depth > 0))


def test_a_users_builder_runs_by_path_or_as_an_object(target, free):
    def rounds(tree, budget=None):
        outputs = Engine(target, None, oracle_for(free), tree, budget).generate(PROMPTS, GREEDY)
        assert tokens_of(outputs) == tokens_of(free)
        return [output.accept_lengths for output in outputs]

    assert (
        rounds(f"{__name__}.Mine", 20) == rounds(Mine(4, 20, None)) == rounds("ddtree", 20) != rounds("chain")
    )
    broken = Mine(4, 20, None)
    broken.shift = VOCAB
    with pytest.raises(DDTreeError, match=r"tree Mine returned .* outside the vocabulary"):
        rounds(broken)
    with pytest.raises(DDTreeError, match="tree Mine overspends"):
        rounds(Mine(4, 20, None), 19)


@pytest.mark.parametrize("argument", ["revision", "drafter_revision"])
def test_a_revision_goes_to_the_hub(checkpoint, monkeypatch, argument):
    asked = []

    def snapshot_download(name, revision, **_):
        asked.append((name, revision))
        return checkpoint("llama")[0]

    monkeypatch.setattr("huggingface_hub.snapshot_download", snapshot_download)
    Engine.from_pretrained("org/target", "org/drafter", "chain", device="cpu", **{argument: "v2"})
    revisions = ("v2", None) if argument == "revision" else (None, "v2")
    assert set(asked) == set(zip(("org/target", "org/drafter"), revisions, strict=True))


def test_the_package_exports_its_names_without_loading_torch():
    assert all(getattr(ddtree, name).__name__ == name for name in ddtree.__all__)
    check = "import sys, ddtree; ddtree.SamplingParams(); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", check], check=True)
