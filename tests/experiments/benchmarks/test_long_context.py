import json

from tests.cli import run

SIZES = ["long_context.budgets=[8]", "long_context.distances=[40,5000]", "long_context.repeats=1"]


def test_a_planted_repeat_lengthens_rounds_from_near_and_far(pair, tmp_path):
    job = ["+experiment=long_context", *pair, *SIZES, "sampling.max_tokens=30", "sampling.ignore_eos=true"]
    assert run(*job, "long_context.contexts=[64,9000]", "hydra.run.dir=out") == 0
    (row,) = json.loads((tmp_path / "out/long_context.json").read_text())["rows"]
    assert min(row["near"]["value"], row["far"]["value"]) > 2 * row["no repeat"]["value"]
    assert row["long"]["value"] > 0
    assert "must hold the longest text" in run(*job, "long_context.contexts=[8,9000]", "hydra.run.dir=short")
