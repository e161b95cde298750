from dataclasses import replace

import pytest
import torch
from scipy.stats import chisquare

from ddtree import DDTreeError, Engine, SamplingParams
from ddtree.builders import TREES
from ddtree.builders.adaptive import AdaptiveHead
from ddtree.drafters import load_drafter
from ddtree.engine.accept import accept
from ddtree.target import load_target
from tests.engine.common import GREEDY, PROMPTS, Hinted, tokens_of, with_oracle
from tests.tiny import EOS, FAMILIES, MASK, VOCAB, Oracle, save_drafter, save_target


@pytest.mark.parametrize("family", FAMILIES)
def test_greedy_text_and_logprobs_equal_transformers(checkpoint, family):
    folder, model = checkpoint(family)
    for outputs in with_oracle(load_target(folder, "cpu"), GREEDY):
        for prompt, output in zip(PROMPTS, outputs, strict=True):
            logits = model(torch.tensor([prompt + output.token_ids])).logits[0, len(prompt) - 1 : -1]
            best = logits.log_softmax(-1).max(-1)
            assert output.token_ids == best.indices.tolist()
            assert output.logprobs == pytest.approx(best.values.tolist(), abs=1e-4)
            assert sum(output.accept_lengths) == len(output.token_ids) == 24
    assert all(output.rounds <= 8 for output in outputs)


@pytest.mark.parametrize(
    "change", [("accept.ROWS_AT_ONCE", 0), ("accept.ROWS_AT_ONCE", 999), ("batch.accept_lazily", accept)]
)
@pytest.mark.parametrize(
    "settings",
    [
        dict(temperature=1.0),
        dict(temperature=0.6, top_p=0.9, top_k=20, min_p=0.05),
        dict(temperature=0.7, presence_penalty=1.0, frequency_penalty=0.5, repetition_penalty=1.3),
    ],
)
def test_a_seed_gives_the_same_text_with_and_without_a_tree(target, settings, change, monkeypatch):
    monkeypatch.setattr(f"ddtree.engine.{change[0]}", change[1])
    params = replace(GREEDY, seed=3, **settings)
    plain, tree = with_oracle(target, params)
    assert tokens_of(tree) == tokens_of(plain)
    assert all(output.rounds <= 8 for output in tree)
    assert tokens_of(Engine(target).generate(PROMPTS, replace(params, seed=4))) != tokens_of(plain)


def test_penalties_mean_what_they_mean_in_vllm(checkpoint, target):
    params = replace(GREEDY, presence_penalty=-1.0, frequency_penalty=0.4, repetition_penalty=1.2)
    output, text = with_oracle(target, params)[1][0], list(PROMPTS[0])
    for token in output.token_ids:
        logits = checkpoint("qwen3_5")[1](torch.tensor([text])).logits[0, -1]
        for seen in set(text):
            logits[seen] *= 1 / 1.2 if logits[seen] > 0 else 1.2
            count = text[len(PROMPTS[0]) :].count(seen)
            logits[seen] -= 0.4 * count - 1.0 * (count > 0)
        assert token == logits.argmax()
        text.append(token)


def test_sampled_pairs_follow_the_target(tmp_path):
    model = save_target(tmp_path, "llama", vocab_size=5, initializer_range=0.1)
    drafter = Oracle([[3, 0, 4]], vocab=5)
    engine = Engine(load_target(tmp_path, "cpu"), drafter=drafter, tree="ddtree", budget=3, batch_size=250)
    params = [SamplingParams(max_tokens=2, seed=seed, ignore_eos=True) for seed in range(2000)]
    outputs = engine.generate([[3]] * len(params), params)
    assert 200 < sum(output.rounds == 1 for output in outputs) < 1800

    probs = model(torch.tensor([[3, first] for first in range(5)])).logits.double().softmax(-1)
    expected = (probs[0, 0, :, None] * probs[:, 1]).flatten() * len(outputs)
    counts = torch.tensor([5 * a + b for a, b in tokens_of(outputs)]).bincount(minlength=25)
    assert chisquare(counts, expected).pvalue > 1e-3


def test_each_request_keeps_its_own_settings(target):
    each = [
        GREEDY,
        replace(GREEDY, temperature=1, seed=1, top_k=4),
        replace(GREEDY, max_tokens=5, presence_penalty=2),
    ]
    alone = [
        Engine(target).generate([prompt], params)[0] for prompt, params in zip(PROMPTS, each, strict=True)
    ]
    assert tokens_of(with_oracle(target, each)[1]) == tokens_of(alone)


@pytest.fixture(scope="module")
def hinted(checkpoint, target, tmp_path_factory):
    """Makes engines with a loaded drafter, whose random candidates give way to the oracle's."""
    folder = save_drafter(tmp_path_factory.mktemp("drafter"))

    def make(plain, tree, budget, kernels="torch", **options):
        model = load_target(checkpoint("qwen3_5")[0], "cpu", "float32", kernels)
        return Engine(model, None, Hinted(load_drafter(folder, model), plain), tree, budget, **options)

    return make


@pytest.mark.parametrize("kernels", ["torch", "triton"])
@pytest.mark.parametrize("tree", TREES)
def test_every_builder_accepts_drafts_and_keeps_the_targets_logprobs(target, hinted, tree, kernels):
    if kernels == "triton":
        pytest.importorskip("triton")
    params = replace(GREEDY, max_tokens=4)
    (plain,) = Engine(target).generate(PROMPTS[2:], params)
    engine = hinted([plain], tree, 8, kernels)
    (output,) = engine.generate(PROMPTS[2:], params)
    assert output.token_ids == plain.token_ids
    assert output.logprobs == pytest.approx(plain.logprobs, abs=1e-4)
    # The true token ranks first and then second, so only a tree that branches gets past both.
    assert output.accept_lengths[0] == 2 if tree == "chain" else output.accept_lengths[0] > 2


def test_the_drafter_sees_the_taps_of_the_accepted_path(target, hinted):
    (plain,) = Engine(target).generate(PROMPTS[:1], GREEDY)
    engine = hinted([plain], "ddtree", 60, prefill_chunk=4)
    (output,) = engine.generate(PROMPTS[:1], GREEDY)
    assert output.rounds <= 8
    engine.drafter.check_drafts(target)


def test_tokens_past_a_stop_are_not_counted(target):
    (free,) = Engine(target).generate(PROMPTS[:1], GREEDY)
    oracle = Oracle([PROMPTS[0] + free.token_ids], rank=lambda _: 0)
    stop = free.token_ids[6]
    assert stop not in free.token_ids[:6]
    (output,) = Engine(target, None, oracle, "chain").generate(
        PROMPTS[:1], replace(GREEDY, stop_token_ids=[stop])
    )
    assert (output.token_ids, output.accept_lengths) == (free.token_ids[:7], [5, 2])
    assert output.finish_reason == "stop"


def test_stop_ids_come_from_the_generation_config(tmp_path):
    save_target(tmp_path, "llama")
    (free,) = Engine.from_pretrained(tmp_path).generate(PROMPTS[:1], GREEDY)
    stop = free.token_ids[3]
    (tmp_path / "generation_config.json").write_text(f'{{"eos_token_id": [{EOS}, {stop}]}}')
    (output,) = Engine.from_pretrained(tmp_path).generate(PROMPTS[:1], replace(GREEDY, ignore_eos=False))
    assert output.token_ids == free.token_ids[: free.token_ids.index(stop) + 1]


def test_the_mask_id_is_an_ordinary_token(checkpoint, tmp_path):
    target = load_target(checkpoint("llama")[0], "cpu", kernels="torch")
    favourite = Engine(target).generate([[MASK, 9, MASK]], GREEDY)[0].token_ids[2]
    target.lm_head.weight[MASK] = 1.5 * target.lm_head.weight[favourite]
    (plain,) = Engine(target).generate([[MASK, 9, MASK]], GREEDY)
    assert MASK in plain.token_ids
    engine = Engine(target, drafter=load_drafter(save_drafter(tmp_path), target), budget=200)
    assert engine.generate([[MASK, 9, MASK]], GREEDY)[0].token_ids == plain.token_ids


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5"])
def test_a_nan_in_a_rejected_branch_is_an_error_not_wrong_text(checkpoint, family):
    target = load_target(checkpoint(family)[0], "cpu")
    params = replace(GREEDY, max_tokens=4)
    (plain,) = Engine(target).generate(PROMPTS[:1], params)
    rejected = (plain.token_ids[0] + 7) % VOCAB
    assert rejected not in PROMPTS[0] + plain.token_ids
    target.embed.weight[rejected] = torch.nan
    engine = Engine(target, drafter=Oracle([PROMPTS[0] + plain.token_ids]), budget=8)
    with pytest.raises(DDTreeError, match=r"non-finite \(nan\)"):
        engine.generate(PROMPTS[:1], params)


def test_every_form_of_prompt(checkpoint):
    engine = Engine.from_pretrained(checkpoint("llama")[0])
    forms = ["t3 t40 t5", [{"role": "user", "content": "t40"}], [3, 40, 5]]
    outputs = engine.generate(forms, GREEDY) + [engine.generate(form, GREEDY)[0] for form in forms]
    assert {output.text for output in outputs} == {" ".join(f"t{i}" for i in outputs[0].token_ids)}
    assert engine.generate([]) == []


def test_output_ends_with_the_context(tmp_path):
    save_target(tmp_path, "llama", max_position_embeddings=16)
    plain, tree = with_oracle(load_target(tmp_path, "cpu"), GREEDY)
    assert [len(tokens) for tokens in tokens_of(tree)] == [7, 15, 13]
    assert tokens_of(tree) == tokens_of(plain)


@pytest.mark.parametrize(
    ("prompt", "message"),
    [([], "empty"), ([VOCAB], "token ids must be"), ([5] * 1024, "context"), (3.5, "float")],
)
def test_a_bad_prompt_is_refused_by_index(target, prompt, message):
    with pytest.raises(DDTreeError, match=f"prompt 1: .*{message}"):
        Engine(target).generate([[5], prompt])


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("tree", [None, "chain", "ddtree", "adaptive"])
def test_graph_replay_equals_eager(checkpoint, tmp_path, tree):
    options = dict(drafter=save_drafter(tmp_path), tree=tree, budget=16) if tree else {}
    eager, graph = (
        Engine.from_pretrained(checkpoint("qwen3_5")[0], dtype="float32", cuda_graphs=on, **options)
        for on in (False, True)
    )
    assert tokens_of(graph.generate(PROMPTS, GREEDY)) == tokens_of(eager.generate(PROMPTS, GREEDY))
    assert isinstance(graph._batch._replay.__self__, torch.cuda.CUDAGraph)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda target: Engine(target, batch_size=None), "batch_size must be"),
        (lambda target: Engine(target, cuda_graphs="false"), "cuda_graphs must be true or false"),
        (lambda target: Engine(target).generate([[5]], 0), "must be SamplingParams"),
        (lambda target: Engine(target).generate([[5]], None, "x"), "chat_template_kwargs must be"),
        (lambda target: Engine(target).generate({"role": "user"}), "expected a prompt"),
        (lambda target: Engine(target).generate([[5]], {"max_tokens": 3}), "must be SamplingParams"),
        (
            lambda target: Engine(target, drafter=Oracle([[5]]), head=AdaptiveHead.unfitted(9)),
            "vocabulary of 9",
        ),
    ],
)
def test_a_misused_engine_names_the_cause(target, call, message):
    with pytest.raises(DDTreeError, match=message):
        call(target)
