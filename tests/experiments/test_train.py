import shutil

import pytest
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file

from ddtree import Engine, SamplingParams
from ddtree.drafters import load_drafter
from ddtree.drafters.backbone import Backbone
from ddtree.drafters.config import parse_config
from ddtree.experiments.data import Request
from ddtree.experiments.record.answers import answer_requests
from ddtree.experiments.record.backend import EngineBackend
from ddtree.experiments.train import study
from ddtree.target import load_target
from ddtree.training import answers
from ddtree.training.drafter import loop
from ddtree.training.drafter.loss import DSparkDistillation
from tests.cli import run, write_jsonl
from tests.drafters.common import dspark, hidden_at, logits_of, random_tensors, save_random
from tests.tiny import LAYERS, MASK, VOCAB, drafter_config

MODEL = dict(
    layers=1, heads=4, kv_heads=2, head_dim=16, mlp_size=64, block_size=4, taps=[0, 1], mask_token_id=MASK
)
SETTINGS = dict(max_tokens=12, steps=6, answers_per_step=2, rows_per_answer=64, block_mix=[4], save_every=2)
FAMILIES = {"DFlash": [], "DSpark": ["train.markov_head=rnn", "train.markov_rank=16"]}
OVERFIT = ["train.steps=50", "train.save_every=50", "train.learning_rate=0.04"]


@pytest.fixture(scope="module")
def target(checkpoint):
    return load_target(checkpoint("qwen3")[0], "cpu")


@pytest.fixture(scope="module")
def train(checkpoint, tmp_path_factory):
    prompts = write_jsonl(
        tmp_path_factory.mktemp("data") / "p.jsonl", [{"prompt": "t7 t8"}, {"prompt": "t20 t9 t30"}]
    )
    common = [
        "+experiment=train",
        f"target.path={checkpoint('qwen3')[0]}",
        "target.device=cpu",
        f"train.sources=[{{path:{prompts},weight:1}}]",
        *(f"train.model.{key}={value}" for key, value in MODEL.items()),
        *(f"train.{key}={value}" for key, value in SETTINGS.items()),
    ]
    return lambda folder, *more: run(*common, f"hydra.run.dir={folder}", *more)


@pytest.fixture(scope="module")
def overfitted(train, tmp_path_factory):
    """For each family: the run's folder, and the loss with the weights that training ended on."""
    runs, export = {}, study.export
    for family, options in FAMILIES.items():
        folder, seen = tmp_path_factory.mktemp(family), []
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(study, "export", lambda *args, seen=seen: (seen.append(args[0]), export(*args)))
            assert train(folder, *options, *OVERFIT) == 0
        runs[family] = folder, seen[0]
    return runs


def read_answers(folder):
    return answers.load_shard(folder / "answers/00000.safetensors")


def lattices(drafter, target, answer):
    tokens = answer.tokens.long()
    anchors = torch.arange(answer.first_anchor, len(tokens) - 1)
    return drafter.lattices_at(tokens, target.read(tokens, drafter.taps)[1], anchors, 4, 1)


@pytest.mark.parametrize("family", FAMILIES)
def test_offline_and_live_acceptance_agree(overfitted, target, family):
    folder, loss = overfitted[family]
    drafter = load_drafter(folder / "drafter", target)
    assert drafter.describe().startswith(family)
    engine, right, guessed, lengths = Engine(target, None, drafter, "chain"), 0, 0, []
    for answer in read_answers(folder):
        _, hits, tries = loss(answer, 16, 4, torch.Generator())
        right, guessed = right + int(hits.sum()), guessed + int(tries.sum())
        prompt, new = (part.tolist() for part in answer.tokens.tensor_split([answer.first_anchor + 1]))
        (output,) = engine.generate(prompt, SamplingParams(max_tokens=12, temperature=0))
        assert output.token_ids == new
        lengths += output.accept_lengths[:-1]  # the last round is cut short
    offline, live = right / guessed, (sum(lengths) / len(lengths) - 1) / drafter.depth(4)
    assert offline > 0.9 and live == pytest.approx(offline, abs=0.1)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_resumed_run_equals_an_unbroken_one(train, tmp_path, monkeypatch, family):
    assert train(tmp_path / "unbroken", *FAMILIES[family]) == 0
    save, steps = loop.save_checkpoint, []

    def interrupt(file, step, *args):
        steps.append(step)
        if steps == [2, 4]:
            raise KeyboardInterrupt
        save(file, step, *args)

    monkeypatch.setattr(loop, "save_checkpoint", interrupt)
    assert train(tmp_path / "resumed", *FAMILIES[family]) == 130
    monkeypatch.setattr(
        EngineBackend, "continuations", lambda *args: pytest.fail("the answers were decoded again")
    )
    assert train(tmp_path / "resumed", *FAMILIES[family]) == 0
    assert steps == [2, 4, 4, 6]
    for file in ("checkpoint.safetensors", "drafter/model.safetensors"):
        resumed, unbroken = (load_file(tmp_path / name / file) for name in ("resumed", "unbroken"))
        torch.testing.assert_close(resumed, unbroken, atol=0, rtol=0)


def test_changed_settings_are_refused(train, overfitted, tmp_path):
    folder = shutil.copytree(overfitted["DFlash"][0], tmp_path / "run")
    assert "train.seed was 0, is 1" in train(folder, *OVERFIT, "train.seed=1")


def test_the_export_loads_in_the_dflash_package(overfitted, target):
    reference = pytest.importorskip("dflash.model")
    folder = overfitted["DFlash"][0] / "drafter"
    config = transformers.Qwen3Config.from_pretrained(folder)
    oracle = reference.DFlashDraftModel.from_pretrained(folder, config=config, dtype=torch.float32)
    drafter, tokens = load_drafter(folder, target), torch.arange(10, 20)
    taps = target.read(tokens, tuple(oracle.target_layer_ids))[1]
    block = target.embed(torch.tensor([[tokens[9], *[oracle.mask_token_id] * (oracle.block_size - 1)]]))
    hidden = oracle(position_ids=torch.arange(13)[None], noise_embedding=block, target_hidden=taps[None, :9])
    ours = logits_of(drafter, hidden_at(drafter, tokens, taps, torch.tensor([9]), 4))
    torch.testing.assert_close(ours, oracle.compute_logits(hidden[:, 1:], target.lm_head), atol=1e-3, rtol=0)


def test_a_warm_start_begins_where_the_dflash_drafter_was(train, overfitted, target, tmp_path):
    folder = overfitted["DFlash"][0]
    assert (
        train(
            tmp_path,
            f"train.init={folder / 'drafter'}",
            "train.markov_head=gated",
            "train.learning_rate=1e-7",
        )
        == 0
    )
    before, after = (load_drafter(place / "drafter", target) for place in (folder, tmp_path))
    assert after.config.family == "DSpark" and after.config.markov_kind == "gated"
    old, new = (lattices(drafter, target, read_answers(folder)[0]) for drafter in (before, after))
    torch.testing.assert_close(new.logq[:, :, 0], old.logq[:, :, 0], atol=0.02, rtol=0)


def test_the_dspark_loss_is_the_published_mix(target, monkeypatch):
    monkeypatch.setattr(answers, "TOP_TOKENS", VOCAB)
    monkeypatch.setattr(target, "stop_ids", ())
    (answer,) = answer_requests(EngineBackend(target, None, scored_taps=(0, 1)), [Request("", [5, 6])], 4)
    raw = drafter_config(**dspark())
    loss = DSparkDistillation(
        Backbone(parse_config(raw, {}, LAYERS)), target.embed.weight, target.lm_head.matrix, [answer]
    )
    loss.backbone.load_state_dict(weights := random_tensors(raw))
    hidden, tokens = torch.randn(4, target.hidden_size), answer.tokens.long()

    p = target.lm_head(target.read(tokens)[0][1:-1]).softmax(-1)
    previous = weights["markov_head.markov_w1.weight"][tokens[1:-1]]
    logits = target.lm_head(hidden) + previous @ weights["markov_head.markov_w2.weight"].T
    l1 = (logits.softmax(-1) - p).abs().sum(-1)
    confidence = F.linear(
        torch.cat([hidden, previous], 1),
        weights["confidence_head.proj.weight"],
        weights["confidence_head.proj.bias"],
    )
    expected = 0.1 * F.cross_entropy(logits, tokens[2:], reduction="none") + 0.9 * l1
    expected += F.binary_cross_entropy(confidence[:, 0].sigmoid(), 1 - l1 / 2, reduction="none")
    with torch.no_grad():
        ours, _ = loss.row_losses(answer, torch.arange(4)[None], hidden[None], torch.Generator())
    torch.testing.assert_close(ours[0], expected, atol=5e-3, rtol=0)  # the shards hold float16


def test_bad_settings_are_refused(train, tmp_path):
    assert "train.markov_head" in train(tmp_path / "a", "train.markov_head=lstm")
    assert "must be a DFlash checkpoint" in train(
        tmp_path / "b", f"train.init={save_random(tmp_path / 'c', **dspark())}"
    )


@pytest.mark.parametrize("temperature", [0.0, 0.6])
def test_answers_are_the_engines_in_any_batch_and_keep_their_taps(checkpoint, monkeypatch, temperature):
    hybrid, prompts = load_target(checkpoint("qwen3_5")[0], "cpu"), [[5, 6, 7], [9], [4, 8], [3, 3, 3, 3]]
    params = [SamplingParams(8, temperature, top_k=32, seed=sum(ids)) for ids in prompts]
    outputs = Engine(hybrid, batch_size=1).generate(prompts, params)
    monkeypatch.setattr(answers, "SCORED_ROWS", 3)
    requests = [Request("", ids) for ids in prompts]
    requests[1] = Request("", prompts[1], answer=[*outputs[1].token_ids, 5, 5])  # logged, and too long
    backend = EngineBackend(hybrid, None, scored_taps=(0, 2))
    for answer, output in zip(answer_requests(backend, requests, 8, temperature), outputs, strict=True):
        assert answer.tokens.tolist() == output.prompt_token_ids + output.token_ids
        torch.testing.assert_close(answer.taps, hybrid.read(answer.tokens[:-1].long(), (0, 2))[1].bfloat16())
        is_written = answer.top_tokens == torch.tensor(output.token_ids)[:, None]
        assert answer.top_logp[is_written].tolist() == pytest.approx(output.logprobs, abs=0.01)


def test_training_learns_from_a_logs_own_answers_and_says_what_it_read(train, tmp_path, capsys):
    rows = [
        {"prompt_token_ids": [7, 8], "response": [9, 10, 11]},
        {"prompt_token_ids": [7] * 9, "response": [9]},
    ]
    sources = f"train.sources=[{{path:{write_jsonl(tmp_path / 'log.jsonl', rows)},weight:1}}]"
    job = [tmp_path / "run", sources, "data.answers=logged", "train.steps=1", "train.max_prompt_tokens=8"]
    assert train(*job) == 0
    assert [answer.tokens.tolist() for answer in read_answers(tmp_path / "run")] == [[7, 8, 9, 10, 11]]
    printed = capsys.readouterr().out
    assert "prompts: 1 from log" in printed and "1 more are left out" in printed
    write_jsonl(tmp_path / "log.jsonl", [rows[0] | {"response": [12]}])
    assert "prompts was" in train(*job)


@pytest.mark.parametrize("name", ["checkpoint.safetensors", "answers/00000.safetensors"])
def test_a_zeroed_or_cut_file_is_named(train, overfitted, tmp_path, name):
    file = shutil.copytree(overfitted["DFlash"][0], tmp_path / "run") / name
    content = file.read_bytes()
    for damage in (content[:-1000] + bytes(1000), content[:-1000]):
        file.write_bytes(damage)
        assert f"{file} is damaged" in train(tmp_path / "run", *OVERFIT)
