"""Fitting a head and the speed benchmark, end to end on tiny models."""

import json

import torch

from ddtree.builders.adaptive import HEAD_FILE, AdaptiveHead
from tests.cli import run
from tests.experiments.conftest import FIT
from tests.tiny import VOCAB


def read(file):
    return json.loads(file.read_text())


def test_a_fitted_head_lands_beside_the_drafter_and_is_never_overwritten(pair, tmp_path):
    weights = (tmp_path / "drafter/model.safetensors").read_bytes()
    assert run("+experiment=fit", *pair, *FIT, "hydra.run.dir=first") == 0
    head = AdaptiveHead.load(tmp_path / "drafter" / HEAD_FILE, VOCAB)
    assert len(head.sources.table.keys) > 100
    assert (tmp_path / "drafter/model.safetensors").read_bytes() == weights

    assert run("+experiment=fit", *pair, *FIT, "fit.answers=first/answers", "hydra.run.dir=second") == 0
    torch.testing.assert_close(
        AdaptiveHead.load(tmp_path / "second" / HEAD_FILE, VOCAB).scorer.state_dict(),
        head.scorer.state_dict(),
    )
    other = run(
        "+experiment=fit", *pair, *FIT, "fit.answers=first/answers", "fit.seed=1", "hydra.run.dir=third"
    )
    assert "does not hold answers" in other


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
