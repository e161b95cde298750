import json
import logging
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from ddtree.experiments.compare.study import arm_names
from ddtree.experiments.data.sets import SETS
from ddtree.experiments.harness.redact import redact
from ddtree.experiments.harness.studies import find_study
from ddtree.experiments.record.turns import Workload
from ddtree.run import CONF, SPIN_COUNT
from tests.cli import read_jsonl, run, settings, write_jsonl

CHOICES = sorted((f.parent.name, f.stem) for f in CONF.glob("*/*.yaml") if f.parent.name != "hydra")


def test_the_main_job_writes_the_files_of_the_interface(job, checkpoint, capsys):
    assert run(*job, "tree.budget=64", "drafter.block_size=3", "sampling.max_tokens=12") == 0
    summary, rows = (
        json.loads(Path("out/summary.json").read_text()),
        read_jsonl(Path("out/generations.jsonl")),
    )
    assert summary["format"] == 1 and list(summary["arms"]) == ["plain", "chain", "ddtree"]
    assert [(row["arm"], row["index"]) for row in rows] == [(a, i) for a in summary["arms"] for i in range(3)]
    for index, ids in enumerate([[3, 10, 11, 5], [3, 20, 5], [30, 31, 32]]):
        expected = (
            checkpoint("llama")[1].generate(torch.tensor([ids]), max_new_tokens=12)[0, len(ids) :].tolist()
        )
        for row in rows[index::3]:
            assert (row["token_ids"], row["text"]) == (expected, " ".join(f"t{i}" for i in expected))
    for name, arm in summary["arms"].items():
        lengths = [n for row in rows if row["arm"] == name for n in row["accept_lengths"]]
        assert arm["tokens"] == sum(len(row["token_ids"]) for row in rows if row["arm"] == name)
        assert arm["rounds"] == len(lengths) and arm["accept_length"] == arm["tokens"] / arm["rounds"]
        assert arm["tokens_per_s"] == pytest.approx(arm["tokens"] / arm["seconds"])
        depths = [] if name == "plain" else [1, 2]
        assert arm["survival"] == [sum(n > d for n in lengths) / len(lengths) for d in depths]
    assert summary["arms"]["ddtree"]["accept_length"] > summary["arms"]["plain"]["accept_length"] == 1
    assert Path("out/acceptance_vs_depth.png").read_bytes().startswith(b"\x89PNG")
    assert Path("out/acceptance_vs_depth.pdf").read_bytes().startswith(b"%PDF")
    assert "Results are in" in capsys.readouterr().out

    record = json.loads(Path("out/run.json").read_text())
    assert record["settings"]["tree"]["budget"] == 64 and record["settings"]["sampling"]["seed"] == 0
    assert set(record["revisions"]) == {"target", "drafter"}
    assert record["environment"]["torch"] == torch.__version__


def test_every_arm_sees_the_same_history(job):
    assert run(*job, "data.turns=null", "sampling.temperature=1.0", "batch_size=2") == 0
    rows = read_jsonl(Path("out/generations.jsonl"))
    assert [row["turn"] for row in rows] == [1, 1, 2, 3, 1] * 3
    second = [3, 20, 4, *rows[1]["token_ids"], 3, 21, 22]  # the template marks users t3 and answers t4
    third = [*second, 4, *rows[2]["token_ids"], 3, 23]
    assert [row["prompt_token_ids"] for row in rows if row["turn"] == 2] == [[*second, 5]] * 3
    assert [row["prompt_token_ids"] for row in rows if row["turn"] == 3] == [[*third, 5]] * 3


@pytest.mark.parametrize(("thinking", "mark"), [("null", 6), ("true", 7), ("false", 8)])
def test_thinking_and_tools_reach_the_template(job, thinking, mark):
    mode = "{{ 't6' if enable_thinking is undefined else 't7' if enable_thinking else 't8' }}"
    Path("target/chat_template.jinja").write_text(mode + " {{ tools[0].name }} {{ messages[0].content }}")
    write_jsonl(Path("a.jsonl"), [{"prompt": "t10", "tools": [{"name": "t40"}]}])
    cfg = settings(*job, f"data.chat_template_kwargs.enable_thinking={thinking}")
    assert Workload.read(cfg.target.path, cfg.data).first[0].ids == [mark, 40, 10]


def test_text_is_saved_literally_and_secrets_not_at_all(job, monkeypatch, capsys):
    secrets = ["correct-horse-battery", "hf_" + "x" * 34, "plain-password"]
    monkeypatch.setenv("MY_API_KEY", secrets[0])
    write_jsonl(Path("a.jsonl"), [{"prompt": "t10 ${oc.env:MY_API_KEY}", "api_key": secrets[2]}])
    extra = ["+a=${oc.env:MY_API_KEY}", f"+b=[{secrets[1]}]", f"+hf_token={secrets[2]}", r"+c='=<b>\${x} $'"]
    assert run(*job, *extra, "drafter.path=null") == 0
    assert json.loads(Path("out/run.json").read_text())["settings"]["c"] == "=<b>${x} $"
    errors = [run(*job, f"data.path={secrets[1]}.csv"), run(*job, "-m", f"+b={secrets[1]}")]
    assert "[hidden].csv: no such file" in errors[0] and "holds a secret" in errors[1]
    written = b"".join(
        file.read_bytes() for file in Path().rglob("*") if file.is_file() and file.name != "a.jsonl"
    )
    everything = written + "".join([*errors, *capsys.readouterr()]).encode()
    assert not [secret for secret in secrets if secret.encode() in everything]
    harmless = {"eos_token": "</s>", "mask_token_id": 16, "path": "runs/task-with-a-very-long-name"}
    assert redact(harmless | {"url": "https://me:pw@host/x"}) == harmless | {"url": "https://[hidden]@host/x"}


@pytest.mark.parametrize(("group", "name"), CHOICES)
def test_every_config_composes(group, name):
    cfg = settings(f"{'+' * (group == 'experiment')}{group}={name}")
    assert cfg.sampling.max_tokens > 0 and arm_names(cfg) and set(cfg.data.sets) <= SETS.keys()
    assert callable(find_study(cfg.study))


def test_help_lists_the_presets_and_overrides_without_importing_torch(tmp_path):
    command = [sys.executable, "-X", "importtime", "-m", "ddtree.run", "--help"]
    env = os.environ | {"PYTHONPATH": str(CONF.parents[1])}
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True, check=True)
    described = {line.split()[0] for line in done.stdout.splitlines() if len(line.split()) > 2}
    assert described >= {name for group, name in CHOICES if group == "experiment"}
    order = ["Studies", "  sweep ", "Models", "  qwen36_27b ", "Benchmarks of", "  gpu_bench ", "  speed "]
    assert sorted(order, key=done.stdout.index) == order and "study=" not in done.stdout
    assert "tree.budget=" in done.stdout and "data.path=" in done.stdout
    assert not {"torch", "vllm", "triton"} & set(done.stderr.split())


@pytest.mark.parametrize(
    ("given", "expected"),
    [({}, SPIN_COUNT), ({"GOMP_SPINCOUNT": "5"}, "5"), ({"OMP_WAIT_POLICY": "active"}, None)],
)
def test_idle_threads_sleep_soon_unless_the_user_has_chosen(tmp_path, monkeypatch, given, expected):
    """libgomp reads this when torch is imported, which the test of --help shows to be later."""
    for name in ("GOMP_SPINCOUNT", "OMP_WAIT_POLICY"):
        monkeypatch.delenv(name, raising=False)
    for name, value in given.items():
        monkeypatch.setenv(name, value)
    seen = []
    monkeypatch.setattr("ddtree.run.run_job", lambda *args: seen.append(os.environ.get("GOMP_SPINCOUNT")))
    assert run(f"hydra.run.dir={tmp_path}") == 0 and seen == [expected]


def test_a_run_leaves_its_programs_loggers_on(tmp_path):
    logger = logging.getLogger("a_program_that_starts_runs")
    assert "unknown study" in run("study=none", f"hydra.run.dir={tmp_path}")
    assert not logger.disabled
