"""Every way of reading one sweep with a fitted head gives the same figures."""

import html
import json
import re
import shlex
import shutil
from dataclasses import astuple
from pathlib import Path

import pytest

import ddtree
from tests.cli import run, write_jsonl

STORED = Path(__file__).parents[1] / "release/v0.2.0"
JOB = ["target.path=./target", "drafter.path=./drafter", "data.path=[a.jsonl,b.jsonl]", "target.device=cpu"]
JOB += ["sampling.max_tokens=30", "sampling.ignore_eos=true", "tree=adaptive", "tree.budget=6"]
# The diagnosed budget and width are none of the swept ones.
GRID = ["sweep.budgets=[7]", "sweep.widths=[2]", "sweep.block_sizes=[null]", "cost.concurrency=[]"]


def read(file):
    return json.loads(Path(file).read_text())


def test_the_terminal_the_report_the_files_and_python_agree(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("ddtree.analysis.report.page.save", lambda _, stem: stem.with_suffix(".png").touch())
    shutil.copytree(STORED / "target", "target")
    shutil.copytree(STORED / "train/drafter", "drafter")
    for name, first in (("a", 3), ("b", 5)):
        write_jsonl(Path(f"{name}.jsonl"), [{"prompt_token_ids": [first, second]} for second in range(3, 8)])

    # The main job ends with its verdict, the tree's gain at depth, and the command of the sweep.
    assert run(*JOB, "baselines=[chain]", "hydra.run.dir=job") == 0
    printed = capsys.readouterr().out
    assert "up to 600 tokens, 300 for each of 2 arms" in printed
    ending = printed.partition("Verdict on the chain")[2]
    _, _, _, *command = shlex.split(re.search("^python .*", ending, re.M)[0])
    assert run(*command, *GRID, "hydra.run.dir=sweep") == 0
    terminal = capsys.readouterr().out
    assert run("+experiment=compare_runs", "runs=[job,sweep]", "hydra.run.dir=both") == 0
    shutil.rmtree("drafter")

    recording = ddtree.load_recording("sweep")
    ours, chain = (ddtree.replay(recording, tree, 6) for tree in ("adaptive", "chain"))
    assert ours.rounds != ddtree.replay(recording, "adaptive", 6, head="unfitted").rounds
    gain = ours.gain_over(chain)
    page = html.unescape(Path("sweep/report.html").read_text())
    for text in (terminal, page, printed):
        assert str(ours.accept_length_interval) in text and str(gain) in text

    sweep, job = read("sweep/sweep.json"), read("job/summary.json")
    compared = ddtree.compare(recording, ["chain", "adaptive"], [6]).to_dict("records")
    for row in (compared[-1], sweep["table"][-1], job["table"][-1]):
        assert (row["tree"], row["source"], row["accept_length"]) == ("adaptive", "all", ours.accept_length)
        assert (row["gain"], row["gain_low"], row["gain_high"]) == astuple(gain)
    _, beside = read("both/compare_runs.json")["runs"]
    assert beside["trees"][-1]["gain"]["ratio"]["value"] == 1
    curves = [
        each["acceptance"] for each in (beside["trees"][-1], sweep["curves"][-1], job["arms"]["adaptive"])
    ]
    for given in (sweep["diagnosis"]["by_depth"], *(curve["given"] for curve in curves)):
        assert [tuple(share.values()) for share in given[:3]] == list(map(astuple, ours.given[:3]))

    deep = job["deep_gains"][-1]
    shares = ours.survival[deep["depth"] - 1], chain.survival[deep["depth"] - 1]
    assert deep["gain"]["value"] == pytest.approx(shares[0] / shares[1], abs=1e-4)
    assert f"{shares[0]:.1%} of adaptive's" in ending
