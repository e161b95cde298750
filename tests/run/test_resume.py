import json
import multiprocessing
import os
import signal
from itertools import count
from pathlib import Path
from unittest import mock

import pytest

from tests.cli import read_jsonl, run, write_jsonl
from tests.tiny import drafter_config, drafter_tensors, save_drafter

SAMPLED = ["sampling.temperature=1.0", "data.turns=2"]


def signal_at_write(number, sent):
    """Sends this process a signal when a file is written but not yet in place."""
    writes = count(1)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # background jobs start out ignoring it
    return mock.patch("os.fsync", lambda _: next(writes) == number and signal.raise_signal(sent))


def killed_at_write(number, *args):
    def child():
        with signal_at_write(number, signal.SIGKILL):
            run(*args)

    process = multiprocessing.get_context("fork").Process(target=child)  # a fork has nothing left to import
    process.start()
    process.join()
    return process.exitcode == -signal.SIGKILL


def outcome(folder):
    rows = [row | {"seconds": None} for row in read_jsonl(Path(folder, "generations.jsonl"))]
    arms = json.loads(Path(folder, "summary.json").read_text())["arms"]
    return rows, {name: (arm["tokens"], arm["rounds"], arm["survival"]) for name, arm in arms.items()}


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_killed_run_without_a_seed_resumes_to_the_unbroken_result(job):
    args = [*job, *SAMPLED, "sampling.seed=null"]
    with signal_at_write(2, signal.SIGINT):  # in an earlier turn's answer
        assert run(*args) == 130
    seed = json.loads(Path("out/run.json").read_text())["settings"]["sampling"]["seed"]
    assert killed_at_write(4, *args) and killed_at_write(5, *args)
    saved = {file: file.read_bytes() for file in Path("out/results").rglob("*.json")}
    assert len(saved) == 6 and list(Path("out").rglob("*.partial"))

    assert run(*args) == 0
    assert run(*job, *SAMPLED, f"sampling.seed={seed}", "hydra.run.dir=unbroken") == 0
    assert outcome("out") == outcome("unbroken")
    assert all(file.read_bytes() == content for file, content in saved.items())  # with the same timings
    assert not list(Path("out").rglob("*.partial"))


def test_ctrl_c_says_how_to_resume(job, capsys):
    with signal_at_write(1, signal.SIGINT):
        assert run(*job) == 130
    assert f"hydra.run.dir={Path('out').absolute()}" in capsys.readouterr().err


def test_a_run_is_not_resumed_onto_changes(job):
    with signal_at_write(3, signal.SIGINT):
        assert run(*job) == 130
    record = Path("out/run.json").read_text()
    assert "tree.budget was 16, is 4" in run(*job, "tree.budget=4")
    save_drafter(Path("drafter"), tensors=drafter_tensors(drafter_config(), seed=1))
    assert "(the drafter's files changed)" in run(*job)
    write_jsonl(Path("a.jsonl"), [{"prompt": "t12"}])
    assert "prompts was" in run(*job)
    assert Path("out/run.json").read_text() == record
    Path("out/run.json").write_text(record.replace('"format": 1', '"format": 99'))
    assert "has format 99" in run(*job)
    Path("out/run.json").unlink()
    assert "holds results but no run.json" in run(*job)


def test_a_resumed_run_reads_its_settings_from_its_record_but_never_overrules_the_command(job, capsys):
    began = ["tree=chain", "tree.budget=2", "sampling.temperature=0.5", "baselines=[]", "data.limit=1"]
    job = [override for override in job if override != "tree=ddtree"]
    assert run(*job, *began) == 0
    expected = outcome("out")
    Path("out/results/chain/000000.json").unlink()
    assert run(*job) == 0 and outcome("out") == expected
    assert "began with (baselines was [], is ['plain', 'chain']; data.limit was 1," in capsys.readouterr().out
    assert "tree.name was 'chain', is 'ddtree'" in run(*job, "tree=ddtree")
    assert "sampling.temperature was 0.5, is 0.0" in run(*job, "sampling=greedy")
    assert "tree.budget was 2, is 3" in run(*job, "tree={budget:3}")
    assert "data.path was 'a.jsonl', is None" in run(*(key for key in job if key != "data.path=a.jsonl"))
