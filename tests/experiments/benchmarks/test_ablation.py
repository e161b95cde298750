import json

import pytest

from ddtree.builders.adaptive import AdaptiveHead
from ddtree.experiments.benchmarks.ablation.study import loops
from tests.cli import run
from tests.experiments.conftest import FIT


def read(file):
    return json.loads(file.read_text())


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
    assert row["over_chain"]["value"] == pytest.approx(
        row["length"]["value"] / row["chain"]["value"], abs=1e-3
    )
    ingredients = {each["tree"]: each for each in found["ingredients"]}
    assert len(ingredients) == 8
    assert row["without_context"] == ingredients["all but the context"]["ratio"]
    assert not AdaptiveHead.load(tmp_path / "a/heads/all but the context.head").sources.context
    assert (tmp_path / "a/ingredients.png").exists()


def test_rows_cannot_overrule_the_samplings_that_are_compared(pair):
    assert "list one entry" in run("+experiment=ablation", *pair, "data.row_settings=true", "hydra.run.dir=a")


def test_an_output_loops_if_a_third_of_it_repeats():
    assert loops([*range(30), *range(10)] + list(range(10)) * 6)
    assert not loops([*range(60), *range(10)])
