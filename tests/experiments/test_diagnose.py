"""`diagnose` and `fit` on a server's recording, with no model anywhere."""

import json
import shlex
import stat
from dataclasses import replace

import numpy as np
import pytest
import torch

import ddtree
from ddtree.analysis.replay import replay
from ddtree.builders.adaptive import AdaptiveHead
from ddtree.experiments.harness.studies import reports
from tests.analysis.constructed import PROMPT, constructed
from tests.cli import run
from tests.recordings.imitation import write_as_served
from tests.recordings.test_served import builder, server

pytestmark = pytest.mark.filterwarnings("ignore:tree .* candidates a position")
NO_MODELS = ["target.path=/gone/target", "drafter.path=/gone/drafter"]
# Rows are free for one request and dear for eight. The server timed no tree of 63 nodes.
STEP_SECONDS = {
    nodes: {1: 0.01 + 0.002 * bool(nodes), 8: 0.01 + 0.002 * nodes} for nodes in (0, 3, 7, 15, 31)
}


def habitual(seed):
    """An answer that counts in sevens, which a table can learn and the drafter doesn't know."""
    trace = constructed(lambda position, depth: np.where(depth < 3, 0.8, 0.3), 0.6, seed, length=90)
    tokens = torch.cat([trace.tokens[:PROMPT], (seed * 31 + 7 * torch.arange(90)) % 100])
    counted = replace(trace, tokens=tokens)
    shift = counted.future(trace.anchors, 15).clamp(min=0)[:, :, None, None]
    return replace(
        counted, lattice=replace(trace.lattice, tokens=trace.lattice.tokens // 1000 * 1000 + shift)
    )


@pytest.fixture(scope="module")
def traffic(tmp_path_factory):
    folder = tmp_path_factory.mktemp("traffic")
    traces = [habitual(seed % 15) for seed in range(20)]
    answered = [(trace, replay(trace, [builder("ddtree", 31)])[0]) for trace in traces]
    write_as_served(folder, server("ddtree", 31, step_seconds=STEP_SECONDS), answered)
    return folder


def diagnose(traffic, folder, *overrides):
    return run(
        "+experiment=diagnose", f"recording={traffic}", f"hydra.run.dir={folder}", *NO_MODELS, *overrides
    )


def test_the_served_tree_is_measured_and_others_are_estimated_and_priced(
    traffic, tmp_path, capsys, monkeypatch
):
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda self, file, **_: open(file, "w").close())
    assert diagnose(traffic, tmp_path, "diagnose.concurrency=[1,8,9]", "diagnose.trees=[chain,ddtree]") == 0
    result = json.loads((tmp_path / "diagnosis.json").read_text())
    measured = ddtree.replay(ddtree.load_recording(traffic), "served")
    assert result["diagnosis"]["rounds"] == result["traffic"]["rounds"] == measured.rounds
    assert (result["verdict"]["depth"], result["method"]) == (3, "estimate")
    assert [point["nodes"] for point in result["points"]] == [3, 7, 15, 3, 7, 15, 31, 63]
    alone, crowded = result["recommendations"]
    assert (alone["tree"], alone["nodes"], alone["ms_per_round"]) == ("ddtree", 31, 12)
    assert (crowded["concurrency"], crowded["nodes"], crowded["ms_per_round"]) == (8, 3, 16)

    shown = " ".join(capsys.readouterr().out.split())
    assert "For ddtree as served" in shown and "at 9 at once, so nothing is recommended" in shown
    assert "own engine" not in shown and "sweep." not in shown
    page = (tmp_path / "report.html").read_text()
    for words in ("Why rounds stopped", "By kind of text", "Budget (estimates)", "estimated accept length"):
        assert words in page
    assert "For ddtree as served" in reports()["diagnosis.json"](result).text()


def test_another_tree_is_judged_as_an_estimate_and_points_take_a_sample(traffic, tmp_path, capsys):
    options = ["tree=chain", "tree.budget=7", "diagnose.estimate_tokens=300", "diagnose.report=false"]
    assert diagnose(traffic, tmp_path, *options) == 0
    assert "chain, budget 7, block 16 (estimate)" in capsys.readouterr().out
    result = json.loads((tmp_path / "diagnosis.json").read_text())
    assert (result["prompts"], result["traffic"]["estimated_requests"]) == (20, 4)


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("recording=null", "set recording=FOLDER"),
        ("recording=/gone", "nothing that a server recorded"),
        ("tree.budget=7", "name a tree too"),
        ("diagnose.trees=[oak]", "unknown tree 'oak'"),
    ],
)
def test_bad_input_gets_one_line(traffic, tmp_path, override, words):
    assert words in diagnose(traffic, tmp_path, override)


def fit(traffic, folder, *overrides):
    return run(
        "+experiment=fit", f"fit.recording={traffic}", f"hydra.run.dir={folder}", *NO_MODELS, *overrides
    )


def test_a_fit_gains_on_held_out_requests_and_prints_its_flag(traffic, tmp_path, capsys):
    assert fit(traffic, tmp_path, "fit.steps=100", "tree.budget=15") == 0
    lines = capsys.readouterr().out.splitlines()
    (gain,) = (line for line in lines if "gain over adaptive, unfitted" in line)
    assert float(gain.split(": ")[1].split()[0]) > 1.5
    name, config = shlex.split(lines[-1])
    head = tmp_path / "adaptive.head"
    assert name == "--speculative-config"
    assert json.loads(config)["speculator_options"] == {"tree": "adaptive", "head": str(head)}
    assert stat.S_IMODE(head.stat().st_mode) == 0o600
    assert AdaptiveHead.load(head, 20_000).sources.noise


def test_a_prompt_that_was_sent_twice_stays_on_one_side(traffic):
    from ddtree.experiments.fit.recorded import _split

    *parts, _ = vars(_split(ddtree.load_recording(traffic), 0)).values()
    prompts = [{tuple(trace.tokens[:PROMPT].tolist()) for trace in part} for part in parts]
    assert sum(map(len, parts)) == 20
    assert sum(map(len, prompts)) == len(set.union(*prompts)) == 15


def test_a_fit_takes_a_recording_or_prompts_but_not_both(traffic, tmp_path):
    assert "one or the other" in fit(traffic, tmp_path, "fit.sources=[{path:a,weight:1}]")
