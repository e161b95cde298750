"""`+experiment=train train.init=...` on tiny checkpoints."""

import json
import shlex
import shutil
import stat
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf

from ddtree import Engine, Lattice, SamplingParams, Trace
from ddtree.analysis.acceptance import histogram
from ddtree.builders import TreeSpec
from ddtree.drafters import load_drafter
from ddtree.drafters.config import parse_config
from ddtree.drafters.shortlist import read_shortlist, save_shortlist
from ddtree.experiments.data import Request
from ddtree.experiments.harness.resume import resumed
from ddtree.experiments.record.answers import answer_requests
from ddtree.experiments.record.backend import EngineBackend
from ddtree.experiments.record.mix import conversations
from ddtree.experiments.train import prompts as train_prompts
from ddtree.experiments.train import study
from ddtree.experiments.train.gains import HELD_OUT, TrainingGain, chain_histograms, report_gains
from ddtree.experiments.train.prompts import Prompts
from ddtree.hub import read_json
from ddtree.recordings import DrafterFacts, Rounds
from ddtree.target import load_target
from ddtree.training import answers
from ddtree.training.drafter.loss import Distillation, effect_on_length
from tests.cli import config, run, settings, write_jsonl
from tests.drafters.common import in_layout, random_tensors, save_random
from tests.recordings.imitation import imitated_server, write_as_served
from tests.tiny import LAYERS, VOCAB, drafter_config, save_drafter

HUB_KEYS = dict(
    layer_types=["sliding_attention", "full_attention"],
    sliding_window=8,
    use_sliding_window=True,
    rope_scaling=dict(rope_type="yarn", factor=4.0, original_max_position_embeddings=256),
    eos_token_id=1,
)
OLD_SHORTLIST = [90, 91, 92]
ANSWER = [40, 41, 42, 43, 44, 45, 46, 47, 48, 49]
SHARD = "answers/00000.safetensors"
SMALL = ["train.steps=2", "train.answers_per_step=2", "train.rows_per_answer=40"]


@pytest.fixture(scope="module")
def target(checkpoint):
    return load_target(checkpoint("qwen3")[0], "cpu")


@pytest.fixture(scope="module")
def init(tmp_path_factory):
    folder = save_random(tmp_path_factory.mktemp("init"), auto_map={"AutoModel": "dflash.Model"}, **HUB_KEYS)
    save_shortlist(folder / "shortlist.json", torch.tensor(OLD_SHORTLIST))
    return folder


@pytest.fixture(scope="module")
def tune(checkpoint, init):
    common = ["+experiment=train", f"target.path={checkpoint('qwen3')[0]}", "target.device=cpu"]
    return lambda folder, *more: run(*common, f"train.init={init}", *SMALL, f"hydra.run.dir={folder}", *more)


def sources(file, prompts, **fields):
    write_jsonl(file, [{"prompt_token_ids": ids, **fields} for ids in prompts])
    return f"train.sources=[{{path:{file},weight:1}}]"


def record(folder, prompts, name, vocab_size=VOCAB):
    """A server that gave ANSWER to each prompt, a token a round."""
    chain = TreeSpec("chain").builder(4)
    server = replace(
        imitated_server("chain", chain, DrafterFacts.assumed(4), 1, vocab_size), target=str(name)
    )
    lattice = Lattice.from_logits(torch.zeros(len(ANSWER), 4, VOCAB), 1)
    traces = [Trace("server", torch.tensor(ids + ANSWER), len(ids), 0, 0.0, lattice) for ids in prompts]
    write_as_served(folder, server, [(trace, Rounds(np.ones(len(ANSWER), int))) for trace in traces])
    return f"train.recording={folder}"


def saved_sets(folder):
    return read_json(folder / "accept_length.json")["sets"]


def test_the_saved_accept_lengths_are_the_engines_on_whole_prompts(tune, init, target, tmp_path, capsys):
    """The prompts differ only in their first token, so some of what is learnt carries over."""
    learnt = [[first, *range(10, 90)] for first in (3, 4, 5)]
    tested = [[first, *range(10, 90)] for first in (6, 7)]
    test = write_jsonl(tmp_path / "test.jsonl", [{"prompt_token_ids": ids} for ids in [*tested, learnt[0]]])
    job = [sources(tmp_path / "p.jsonl", learnt), f"train.test_sources={test}", "train.max_tokens=12"]
    job += ["train.context_tokens=40", "train.steps=40", "train.save_every=40", "train.learning_rate=0.05"]
    assert tune(tmp_path / "run", *job) == 0

    saved = saved_sets(tmp_path / "run")[str(test)]
    for side, folder in (("before", init), ("after", tmp_path / "run/drafter")):
        engine = Engine(target, None, load_drafter(folder, target), "chain")
        outputs = engine.generate(tested, SamplingParams(max_tokens=12, temperature=0))
        lengths = np.concatenate([output.accept_lengths for output in outputs])
        assert saved[side]["accept_length"] == pytest.approx(lengths.mean())
        assert saved[side]["survival"] == pytest.approx([(lengths > depth).mean() for depth in range(1, 5)])
    assert saved["gain"]["value"] > 1

    # A random target's texts have little in common, so only those that were learnt give long rounds.
    requests = [Request("", ids) for ids in learnt]
    stored = {
        tuple(text.tokens[-12:].tolist()): text for text in answers.load_shard(tmp_path / "run" / SHARD)
    }
    outputs = engine.generate(learnt, SamplingParams(max_tokens=12, temperature=0))
    texts = [stored[tuple(output.token_ids)] for output in outputs]
    measured = chain_histograms(target, load_drafter(folder, target), requests, texts)
    assert measured == [histogram(output.accept_lengths) for output in outputs]
    assert max(map(len, measured)) > 3

    printed = capsys.readouterr().out
    assert "1 of them are not measured on" in printed and "too few to hold any out" in printed
    flags = [json.loads(shlex.split(line)[1]) for line in printed.splitlines() if "--speculative" in line]
    assert flags[1] == dict(method="dflash", model=str(tmp_path / "run/drafter"), num_speculative_tokens=4)


def test_a_recording_is_split_by_conversation_and_stays_private(tune, checkpoint, tmp_path, monkeypatch):
    openings = [[first, *[9] * 200] for first in range(10, 20)]  # longer than a new drafter's limit
    prompts = [*openings, *openings[:4], *([*ids, *ANSWER, 5] for ids in openings)]
    seen = []
    distil = study.distil
    monkeypatch.setattr(study, "distil", lambda *args: (seen.extend(args[1]), distil(*args)))
    assert tune(tmp_path / "run", record(tmp_path / "served", prompts, checkpoint("qwen3")[0])) == 0

    learnt = {int(answer.tokens[0]) for answer in seen}
    held_out = [ids for ids in prompts if ids[0] not in learnt]
    saved = saved_sets(tmp_path / "run")[HELD_OUT]
    assert len(learnt) == 8 and len(seen) + len(held_out) == len(prompts)
    assert saved["prompts"] == 2 and saved["after"]["tokens"] == len(held_out) * len(ANSWER)
    assert all(answer.tokens[answer.first_anchor + 1 :].tolist() == ANSWER for answer in seen)
    for name in ("answers", SHARD, "checkpoint.safetensors", "drafter/shortlist.json"):
        assert not stat.S_IMODE((tmp_path / "run" / name).stat().st_mode) & 0o077, name
    assert not stat.S_IMODE((tmp_path / "run/drafter/model.safetensors").stat().st_mode) & 0o077


def test_a_conversation_is_a_prompt_with_its_repeats_and_continuations():
    prompts = [[1, 2, 9], [1, 3], [1, 2], [4], [1, 2, 3, 4], [1, 3]]
    groups = conversations([Request("", ids) for ids in prompts])
    assert sorted(map(sorted, groups)) == [[0, 2, 4], [1, 5], [3]]


def test_a_conversation_holds_although_later_turns_drop_the_templates_empty_thought():
    answer, thought = [90, 91, 92], [93, 94, 95, 94]
    first, other = ([7, question, *answer] for question in (1, 2))
    later = [*first, 5, 5, 7, 3, *answer]
    groups = conversations([Request("", ids + thought) for ids in (first, other, later)])
    assert sorted(map(sorted, groups)) == [[0, 2], [1]]


def test_the_target_answers_test_prompts_beside_a_log(tmp_path, checkpoint):
    job = [sources(tmp_path / "log.jsonl", [[7, 8]], response=ANSWER), "data.answers=logged"]
    test = write_jsonl(tmp_path / "test.jsonl", [{"prompt": "t9", "answer": "t4"}])
    job += [f"train.test_sources={test}", f"target.path={checkpoint('llama')[0]}"]
    prompts = Prompts.read(settings("+experiment=train", *job))
    assert prompts.requests[0].answer and not prompts.tests[str(test)][0].answer


@pytest.mark.parametrize("is_logged", [False, True])
def test_long_prompts_are_read_whole_in_small_batches_and_kept_by_their_ends(
    checkpoint, tmp_path, monkeypatch, is_logged
):
    hybrid = load_target(checkpoint("qwen3_5")[0], "cpu")
    prompts = [list(range(3, 3 + length)) for length in (30, 4, 25, 5, 6)]
    backend = EngineBackend(hybrid, None, scored_taps=(0, 2))
    whole = list(answer_requests(backend, [Request("", ids) for ids in prompts], 4))
    given = [text.tokens[text.first_anchor + 1 :].tolist() if is_logged else None for text in whole]
    requests = [Request("", ids, answer=answer) for ids, answer in zip(prompts, given, strict=True)]
    batches = []

    def answer(backend, shard, max_tokens):
        batches.append((backend.batch_size, [len(request.ids) for request in shard]))
        return answer_requests(backend, shard, max_tokens)

    monkeypatch.setattr(train_prompts, "answer_requests", answer)
    monkeypatch.setattr(train_prompts, "HELD_TOKENS", 40)
    train = settings("+experiment=train", "train.context_tokens=8", "train.max_tokens=4").train
    kept = train_prompts.collect(backend, requests, train, tmp_path / "answers")
    assert batches == [(1, [30, 4, 25]), (4, [5, 6])] and len(list(tmp_path.glob("answers/*"))) == 2
    for ids, text, end in zip(prompts, whole, kept, strict=True):
        start = max(len(ids) - 8, 0)
        assert end.tokens.tolist() == text.tokens[start:].tolist()
        torch.testing.assert_close(end.taps, text.taps[start:], atol=0.01, rtol=0.02)


def test_the_effect_on_length_is_the_slope_of_the_expected_accept_length():
    chance = torch.tensor([[0.9, 0.3, 0.9, 0.5], [0.3, 0.9, 0.9, 0.9]], requires_grad=True)
    (1 + chance.cumprod(1).sum(1)).sum().backward()
    torch.testing.assert_close(effect_on_length(chance.detach()), chance.grad)


def test_reach_weighs_the_first_miss_most_and_the_anchors_row_not_at_all(init, target, monkeypatch):
    answer = answers.score(target, [5, 6], list(range(20, 32)), (0, 1))
    backbone = load_drafter(init, target).backbone
    loss = Distillation(backbone, target.embed.weight, target.lm_head.matrix, [answer])
    losses = torch.ones(12, 5, requires_grad=True)
    is_right = torch.tensor([True, True, False, True, True]).expand(12, -1)
    monkeypatch.setattr(loss, "row_losses", lambda *args: (losses, is_right))
    loss(answer, 12, 5, torch.Generator(), "reach").total.backward()
    weights = losses.grad[losses.grad[:, -1] > 0][0]  # of a block that ends inside the answer
    assert weights[0] == 0 and weights[2] > weights[1] > weights[3] > weights[4]


@pytest.mark.parametrize(
    ("after", "verdict"),
    [
        ([[1, 4], [2, 5], [1, 6], [0, 4], [1, 3]], "better"),
        ([[1, 4], [9, 1], [9], [3, 4], [8, 1]], "not clearly better"),
        ([[8], [7], [9], [6, 1], [9]], "worse"),
        ([[1, 4], [0, 5]], "too few prompts to tell"),
    ],
)
def test_only_a_clear_gain_passes_without_a_warning(tmp_path, capsys, after, verdict):
    report_gains({HELD_OUT: TrainingGain.of(after, [[4, 2]] * len(after), depth=2)}, tmp_path)
    printed = capsys.readouterr().out
    assert f"  {verdict}\n" in printed
    assert ("isn't clearly better" in printed) == (verdict != "better")


def test_the_export_keeps_the_config_and_the_old_shortlist(tune, init, tmp_path, capsys):
    prompts = [[7, 8, 60], [7, 8, 61], [7, 8, 62]]
    job = [sources(tmp_path / "log.jsonl", prompts, response=ANSWER), "data.answers=logged"]
    assert tune(tmp_path / "run", *job, "train.max_tokens=3") == 0
    expected = read_json(init / "config.json") | {"dtype": "bfloat16", "ddtree_format": 1}
    del expected["auto_map"]  # It names code that the export doesn't have.
    assert read_json(tmp_path / "run/drafter/config.json") == expected
    listed = set(read_shortlist(tmp_path / "run/drafter/shortlist.json", VOCAB).tolist())
    assert listed == {*OLD_SHORTLIST, 7, 8, *ANSWER[:3]}  # and no token that only one conversation had
    printed = capsys.readouterr().out
    assert "3 answers are cut" in printed and "fit another" in printed and "only their owner" in printed


def test_another_layout_is_exported_in_z_labs_and_gains_no_shortlist(tune, target, tmp_path):
    raw = drafter_config(**HUB_KEYS, max_position_embeddings=777)
    config, tensors = in_layout("speculators", raw, random_tensors(raw))
    init = save_drafter(tmp_path / "init", config | {"speculators_model_type": "dflash"}, tensors)
    job = [sources(tmp_path / "p.jsonl", [[7, 8]]), f"train.init={init}", "train.max_tokens=3"]
    assert tune(tmp_path / "run", *job) == 0
    exported = tmp_path / "run/drafter"
    assert load_drafter(exported, target).config == load_drafter(init, target).config
    assert read_json(exported / "config.json")["max_position_embeddings"] == 777
    assert not (exported / "shortlist.json").exists()


def test_auto_follows_the_start_and_the_texts_but_never_overrules_the_user():
    new = settings("+experiment=train").train
    assert (new.max_prompt_tokens, new.steps, new.held_out) == (192, 800, 0)
    logged = settings("+experiment=train", "data.answers=logged").train
    assert logged.max_prompt_tokens > 30_000 and logged.learning_rate == new.learning_rate
    tuned = settings("+experiment=train", "train.init=hub/drafter").train
    assert tuned.learning_rate < logged.learning_rate and tuned.max_tokens < logged.max_tokens

    hub = parse_config(drafter_config(**HUB_KEYS, block_size=16), {}, LAYERS)
    schedule = tuned.schedule(hub, 25_600)
    assert schedule.shapes == [(16, 16)] and tuned.schedule(hub, 51_200).steps == 2 * schedule.steps
    assert {(64, 4), (16, 16)} <= set(tuned.schedule(replace(hub, causal=(True, True)), 25_600).shapes)
    given = settings("+experiment=train", "train.init=hub/drafter", "train.block_mix=[4]", "train.steps=7")
    assert given.train.schedule(hub, 25_600) == replace(schedule, steps=7, shapes=[(64, 4)])


def test_a_warm_start_of_version_0_1_resumes_with_the_settings_that_it_had(tmp_path):
    later_keys = {"recording", "context_tokens", "held_out", "test_sources", "test_prompts", "weighting"}
    old = settings("+experiment=train").train.model_copy(update={"init": "hub/drafter"})
    saved = {"target": "model", "dtype": "auto", "train": old.model_dump(exclude=later_keys)}
    (tmp_path / "run.json").write_text(json.dumps({"format": 1, "settings": saved}))
    command = ["+experiment=train", "train.init=hub/drafter"]
    assert (
        resumed(settings(*command), OmegaConf.to_container(config(*command)), command, tmp_path).train == old
    )


def test_bad_input_is_refused(tune, checkpoint, tmp_path, monkeypatch):
    prompts = [[7, 8, 9], [8, 9, 10]]
    files = sources(tmp_path / "p.jsonl", prompts)
    recording = record(tmp_path / "served", prompts, checkpoint("qwen3")[0])
    other = record(tmp_path / "other", prompts, "a larger model", VOCAB + 1)
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: SimpleNamespace(free=100))
    for cause, job in {
        "give one or the other": [files, recording],
        "nothing that a server recorded": [f"train.recording={tmp_path / 'nowhere'}"],
        "the recording is of a larger model": [other],
        "raise train.max_prompt_tokens": [recording, "train.max_prompt_tokens=2"],
        "leaves none of the 2": [files, "train.held_out=2"],
        "trains on all of those": [files, f"train.test_sources={tmp_path / 'p.jsonl'}"],
        "lower train.prompts or train.context_tokens": [recording],
    }.items():
        assert cause in tune(tmp_path / "run", *job)
