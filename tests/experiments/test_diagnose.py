"""`diagnose` and `fit` on a server's recording, with no model anywhere."""

import json
import shlex
import stat
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import ddtree
from ddtree.analysis.estimate import estimate_points, sample
from ddtree.analysis.plan import Planner
from ddtree.analysis.replay import replay
from ddtree.analysis.report.conclusion import plan_chapter
from ddtree.builders import TreeSpec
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
    plan = result["plan"]
    assert [(row["requests"], row["nodes"]) for row in plan["loads"]] == [(1, 31), (8, 3), (9, 0)]
    lengths = {(point["tree"], point["nodes"]): point["accept_length"] for point in result["points"]}
    gain = lengths["ddtree", 31] / lengths["chain", 15] * 18.2 / 19.3
    assert plan["over_served_chain"]["value"] == pytest.approx(gain, rel=1e-3)
    assert plan["context"] == PROMPT + 45

    shown = " ".join(capsys.readouterr().out.split())
    assert "For ddtree as served" in shown and shown.count("--speculative-config") == 1
    assert "own engine" not in shown and '"size"' not in shown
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


def test_few_rounds_get_no_speed_but_how_many_more_it_takes(traffic, tmp_path, capsys):
    options = ["diagnose.estimate_tokens=1", "diagnose.trees=[ddtree]", "diagnose.report=false"]
    assert diagnose(traffic, tmp_path, *options) == 0
    result = json.loads((tmp_path / "diagnosis.json").read_text())
    shown = " ".join(capsys.readouterr().out.split())
    served = ddtree.replay(sample(ddtree.load_recording(traffic), 1), "served").rounds
    assert f"{100 - served} more rounds and 3 more requests" in shown
    assert "times as fast" not in shown and result["plan"]["over_best_chain"] is None


def test_the_plan_follows_the_traffics_loads_and_contexts_and_prints_no_flag_that_loses(traffic):
    recording = ddtree.load_recording(traffic)[:6]
    points = estimate_points(recording, Planner(recording, [TreeSpec("ddtree")]).specs(), None)

    def planned(load=1, prompt=0, seconds=STEP_SECONDS):
        rounds = recording.rounds()
        traffic = SimpleNamespace(
            server=replace(recording.server, step_seconds=seconds),
            facts=recording.facts,
            requests=[SimpleNamespace(length=prompt + 90, output_length=90)],
            rounds=lambda: rounds | {"load": np.resize(load, len(rounds["load"]))},
        )
        return Planner(traffic, [TreeSpec("ddtree")]).plan(recording, points, None)

    alone, mixed, crowded = (planned(load).over_served_chain.value for load in (1, [1, 8], 8))
    assert alone < mixed < crowded  # A chain of 15 is dear under load.
    assert planned(prompt=500_000).over_best_chain.value < planned().over_best_chain.value
    dear = planned(seconds={0: {1: 0.01}, 3: {1: 0.011}, 7: {1: 0.1}})
    assert dear.over_best_chain.value < 1 and not plan_chapter(dear).code


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("recording=null", "set recording=FOLDER"),
        ("recording=/gone", "nothing that a server recorded"),
        ("sweep.served_chain=16", "drafts 15 tokens"),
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
    assert fit(traffic, tmp_path, "fit.steps=100", "tree.budget=15", "sweep.served_chain=7") == 0
    lines = capsys.readouterr().out.splitlines()
    (gain,) = (line for line in lines if "gain over adaptive, unfitted" in line)
    assert float(gain.split(": ")[1].split()[0]) > 1.5
    name, config = shlex.split(lines[-1])
    head = tmp_path / "adaptive.head"
    assert name == "--speculative-config"
    assert json.loads(config)["speculator_options"] == {"tree": "adaptive", "head": str(head)}
    assert stat.S_IMODE(head.stat().st_mode) == 0o600
    assert AdaptiveHead.load(head, 20_000).sources.noise
    saved = json.loads((tmp_path / "fit.json").read_text())
    assert saved["gains"]["ddtree"]["low"] > 1 and saved["plan"]["served_chain"] == 7

    options = [f"drafter.head={head}", "diagnose.report=false", "diagnose.estimate_tokens=500"]
    assert diagnose(traffic, tmp_path / "diagnosis", *options) == 0
    assert lines[-1] in capsys.readouterr().out.splitlines()


def test_a_prompt_that_was_sent_twice_stays_on_one_side(traffic):
    from ddtree.experiments.fit.recorded import _split
    from ddtree.recordings.served import ServedRecording

    split = vars(_split(ddtree.load_recording(traffic), 0)).values()
    parts = [part for part in split if isinstance(part, ServedRecording)]
    prompts = [{tuple(trace.tokens[:PROMPT].tolist()) for trace in part} for part in parts]
    assert sum(map(len, parts)) == 20
    assert sum(map(len, prompts)) == len(set.union(*prompts)) == 15


def test_a_fit_takes_a_recording_or_prompts_but_not_both(traffic, tmp_path):
    assert "one or the other" in fit(traffic, tmp_path, "fit.sources=[{path:a,weight:1}]")
