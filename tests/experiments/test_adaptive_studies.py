"""Fitting a head, the ablation and the speed benchmark, end to end on tiny models."""

import json

import pytest
import torch

from ddtree.builders.adaptive import HEAD_FILE, Head
from ddtree.experiments.ablation.study import loops
from tests.cli import run, write_jsonl
from tests.tiny import VOCAB, save_drafter

FIT = [
    "fit.sources=[{path:fit.jsonl,weight:1}]",
    "fit.prompts=14",
    "fit.max_tokens=20",
    "fit.steps=30",
    "fit.held_out=[{prompts:2,sampling:{temperature:0.0}},{prompts:1,sampling:{temperature:1.0}}]",
]


@pytest.fixture
def pair(checkpoint, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_drafter(tmp_path / "drafter")
    write_jsonl(tmp_path / "fit.jsonl", [{"prompt": f"t{i} t9"} for i in range(10, 24)])
    write_jsonl(tmp_path / "test.jsonl", [{"prompt": "t50 t51"}, {"prompt": "t60"}])
    paths = [f"target.path={checkpoint('llama')[0]}", "drafter.path=./drafter", "data.path=test.jsonl"]
    return [*paths, "target.device=cpu", "sampling.max_tokens=12"]


def read(file):
    return json.loads(file.read_text())


def test_a_fitted_head_lands_beside_the_drafter_and_is_never_overwritten(pair, tmp_path):
    weights = (tmp_path / "drafter/model.safetensors").read_bytes()
    assert run("+experiment=fit", *pair, *FIT, "hydra.run.dir=first") == 0
    head = Head.load(tmp_path / "drafter" / HEAD_FILE, VOCAB)
    assert len(head.sources.table.keys) > 100
    assert (tmp_path / "drafter/model.safetensors").read_bytes() == weights

    assert run("+experiment=fit", *pair, *FIT, "fit.answers=first/answers", "hydra.run.dir=second") == 0
    torch.testing.assert_close(
        Head.load(tmp_path / "second" / HEAD_FILE, VOCAB).scorer.state_dict(), head.scorer.state_dict()
    )
    other = run(
        "+experiment=fit", *pair, *FIT, "fit.answers=first/answers", "fit.seed=1", "hydra.run.dir=third"
    )
    assert "does not hold answers" in other


def test_the_ablation_reports_what_live_decoding_does(pair, tmp_path):
    settings = [
        "ablation.budgets=[24]",
        "ablation.samplings=[{name:hot,limit:2,ingredients:true,sampling:{}}]",
    ]
    assert (
        run("+experiment=ablation", *pair, *FIT, *settings, "sampling.temperature=0.5", "hydra.run.dir=a")
        == 0
    )
    live = ["tree=adaptive", "tree.budget=24", "baselines=[ddtree]", "sampling.temperature=0.5"]
    assert run(*pair, *live, "hydra.run.dir=live") == 0
    (found,), arms = (
        read(tmp_path / "a/ablation.json")["samplings"],
        read(tmp_path / "live/summary.json")["arms"],
    )
    row = next(row for row in found["rows"] if row["prompts"] == "all")
    assert row["length"]["value"] == pytest.approx(arms["adaptive"]["accept_length"], abs=1e-4)
    assert row["ddtree"]["value"] == pytest.approx(arms["ddtree"]["accept_length"], abs=1e-4)
    assert len(found["ingredients"]) == 5
    assert (tmp_path / "a/ingredients.png").exists()


def test_loops():
    assert loops([*range(30), *range(10)] + list(range(10)) * 6)
    assert not loops([*range(60), *range(10)])


def test_the_speed_benchmark(pair, tmp_path, monkeypatch):
    monkeypatch.setattr("ddtree.experiments.speed.study.BASELINES", {"chain": [(1, 2), (3, 4)]})
    settings = [
        "speed.pilot=fit.jsonl",
        "speed.repeats=2",
        "speed.profiles=[[20,4]]",
        "speed.llama_server=absent",
    ]
    assert (
        run("+experiment=speed", *pair, *settings, "tree=adaptive", "tree.budget=4", "hydra.run.dir=out") == 0
    )
    result = read(tmp_path / "out/speed.json")
    arms = {arm["arm"]: arm for arm in result["arms"]}
    assert list(arms) == ["plain", "best chain", "adaptive", "transformers", "transformers, prompt lookup"]
    assert all(arm["equal to plain"] == 2 for arm in arms.values())
    # Fault 18: tokens per round and time per round are shown apart.
    assert arms["plain"]["tokens/round"] == 1 and arms["adaptive"]["ms/round"] > 0
    assert all(value > 0 for name, value in result["profiles"][0].items() if name != "added MiB")
