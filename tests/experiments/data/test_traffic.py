"""A request log from the command line to the results."""

import io
import json
import shutil
import sys
from pathlib import Path
from unittest import mock

import pytest

from ddtree import Engine, SamplingParams
from ddtree.experiments.data import Request
from ddtree.experiments.record.turns import announce
from tests.cli import read_jsonl, run, write_jsonl
from tests.experiments.data.common import assistant, user
from tests.tiny import save_drafter

TEMPLATE = """\
{% for message in messages %}{{ 't3' if message.role == 'user' else 't4' }} {{ message.content }} {% endfor %}
{% if add_generation_prompt %}t4{% if enable_thinking is false %} t8{% endif %}{% endif %}"""
SWEEP = ["+experiment=sweep", "sweep.trees=[ddtree]", "sweep.budgets=[64]", "sweep.widths=[null]"]
SWEEP += ["sweep.block_sizes=[null]", "sweep.report=false", "cost.concurrency=[]"]
SAMPLED = {"max_tokens": 9, "temperature": 0.9, "seed": 5, "presence_penalty": 1.5}
LOG = [
    {"request": {"messages": [user("t10 t11")]} | SAMPLED, "team": "a"},
    {"request": {"messages": [user("t12")], "chat_template_kwargs": {"enable_thinking": False}}, "team": "b"},
    {"request": {"messages": [user("t10 t11")], "max_completion_tokens": 2}, "team": "b"},
]


@pytest.fixture
def job(checkpoint, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(checkpoint("llama")[0], "target")
    Path("target/chat_template.jinja").write_text(TEMPLATE)
    save_drafter(tmp_path / "drafter")
    write_jsonl(tmp_path / "log.jsonl", LOG)
    paths = ["target.path=./target", "drafter.path=./drafter", "data.path=log.jsonl"]
    return [*paths, "target.device=cpu", "tree=ddtree", "tree.budget=64", "sampling.max_tokens=12"]


def results(folder, arm="ddtree"):
    return [row for row in read_jsonl(Path(folder, "generations.jsonl")) if row["arm"] == arm]


def rounds_in_sweep(folder):
    """Of the only point: for each prompt, how many rounds emitted 1 token, 2 tokens, and so on."""
    return [json.loads(file.read_text())["histograms"][0] for file in sorted(Path(folder).glob("prompts/*"))]


def rounds_in(rows):
    lengths = [row["accept_lengths"] for row in rows]
    return [[each.count(length) for length in range(1, max(each) + 1)] for each in lengths]


def test_each_row_is_decoded_with_its_own_settings(job):
    assert run(*job, "data.row_settings=true", "batch_size=2", "hydra.run.dir=out") == 0
    prompts = [[3, 10, 11, 4], [3, 12, 4, 8], [3, 10, 11, 4]]
    params = [SamplingParams(**SAMPLED), SamplingParams(12, temperature=0), SamplingParams(2, temperature=0)]
    expected = [output.token_ids for output in Engine.from_pretrained("./target").generate(prompts, params)]
    assert expected[0][:2] != expected[2]  # so a row decoded with the other's settings would show
    for arm in ("plain", "chain", "ddtree"):
        assert [row["prompt_token_ids"] for row in results("out", arm)] == prompts
        assert [row["token_ids"] for row in results("out", arm)] == expected

    assert run(*SWEEP, *job, "data.row_settings=true", "hydra.run.dir=sweep") == 0
    assert rounds_in_sweep("sweep") == rounds_in(results("out"))

    write_jsonl(Path("log.jsonl"), [{"request": LOG[0]["request"] | {"seed": 6}, "team": "a"}, *LOG[1:]])
    assert "other settings" in run(*job, "data.row_settings=true", "batch_size=2", "hydra.run.dir=out")


def test_without_the_key_the_run_says_what_it_read_and_what_it_left(job, capsys):
    with pytest.warns(UserWarning, match="chat_template_kwargs, .*presence_penalty.*data.row_settings=true"):
        assert run(*job, "baselines=[]", "hydra.run.dir=out") == 0
    printed = capsys.readouterr().out
    assert (
        'prompts: 3 from log\n         "t10 t11"\n         "t12"\n' in printed
        and "dialect: chat\n" in printed
    )
    assert results("out")[0]["token_ids"] == results("out")[2]["token_ids"]


def test_logged_answers_give_the_rounds_of_the_live_run_with_nothing_generated(job):
    prompts = [[user(f"t{token} t11")] for token in (10, 20, 30)]
    write_jsonl(Path("log.jsonl"), [{"messages": messages} for messages in prompts])
    assert run(*job, "baselines=[]", "hydra.run.dir=live") == 0
    live = results("live")
    assert max(length for row in live for length in row["accept_lengths"]) > 1

    answers = [" ".join(f"t{token}" for token in row["token_ids"]) for row in live]
    log = [
        {"messages": [*messages, assistant(text)]} for messages, text in zip(prompts, answers, strict=True)
    ]
    write_jsonl(Path("log.jsonl"), [*log, {"messages": prompts[0], "response": "t50 t51 t52"}])
    logged = [*job, "data.answers=logged", "sampling.max_tokens=2"]
    with mock.patch.object(Engine, "as_completed", side_effect=AssertionError("generated")):
        assert run(*logged, "hydra.run.dir=out") == 0
    assert run(*SWEEP, *logged, "hydra.run.dir=sweep") == 0

    *same, other = results("out")
    assert [row["accept_lengths"] for row in same] == [row["accept_lengths"] for row in live]
    assert other["token_ids"] == [50, 51, 52]
    assert rounds_in_sweep("sweep") == rounds_in(results("out"))


def requests(*starts):
    return [Request("log", [*start.encode()], start=start) for start in starts]


def test_many_identical_prompts_draw_a_warning(recwarn):
    announce(requests(*"abcdefgg"))
    assert not recwarn
    with pytest.warns(UserWarning, match='only 4 of the 8 prompts differ.* 5 are identical and start "TODO"'):
        announce(requests("a", "b", "c", *["TODO"] * 5))


def test_the_start_of_a_prompt_is_printed_in_any_locale_and_without_secrets(monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True))
    announce(requests("café\n" + " " * 65 + "hf_" + "x" * 34), cut_turns=2)
    printed = sys.stdout.buffer.getvalue().decode()
    assert "leaves out 2 later turns" in printed and '"caf\\xe9\\n' in printed and "hf_" not in printed
