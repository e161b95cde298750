"""The shipped general scorer, and the study that fits it."""

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import load_file

from ddtree.analysis.replay import ABSENT, build_at, follow
from ddtree.analysis.stand_in import VOCAB_SIZE, StandIn
from ddtree.builders import TreeSpec
from ddtree.builders.adaptive import AdaptiveHead
from ddtree.builders.adaptive.head import GENERAL_FILE, general_scorer
from ddtree.experiments.benchmarks.general_scorer import study
from ddtree.hub import SHIPPED
from ddtree.training.head.scorer import fit_scorer
from tests.analysis.real_curves import WORKING
from tests.cli import run


def stand_in_trace(curve, length):
    return StandIn.fitted(WORKING[curve]).trace(length, np.random.default_rng(7))


def test_it_holds_no_text():
    assert all(name.startswith("scorer.") for name in load_file(SHIPPED / GENERAL_FILE))


@pytest.mark.parametrize("curve", ["27B, DFlash2, agents", "27B, MATH-500"])  # which it wasn't fitted on
def test_where_nothing_can_be_copied_it_is_as_good_as_the_drafters_chances(curve):
    trace = stand_in_trace(curve, 1000)

    def accepted(tree):  # at every anchor, since where rounds start is luck
        builder = TreeSpec(tree, 31).builder(trace.lattice.tokens.shape[1], AdaptiveHead.unfitted(VOCAB_SIZE))
        return (
            follow(build_at(trace, builder, trace.anchors), trace.future(trace.anchors, 31)) < ABSENT
        ).sum()

    assert accepted("adaptive") > 0.98 * accepted("ddtree")


def test_a_head_starts_from_it():
    fitted = fit_scorer(
        [stand_in_trace("27B, MATH-500", 50)], AdaptiveHead.unfitted(VOCAB_SIZE).sources, 3, seed=0
    )
    assert not torch.equal(fitted.hidden.weight, general_scorer().hidden.weight)
    torch.testing.assert_close(fitted.state_dict(), general_scorer().state_dict(), atol=0.01, rtol=0)


def test_each_pair_is_judged_by_a_scorer_that_never_saw_it(pair, checkpoint, tmp_path, monkeypatch):
    groups = []

    def fit(nodes, *args, original=study._fitted_on):
        groups.append({id(each) for each in nodes})
        return original(nodes, *args)

    monkeypatch.setattr(study, "_fitted_on", fit)
    monkeypatch.setattr(study, "STAND_IN_TOKENS", 20)
    target = checkpoint("llama")[0]
    common = f"target:{target},block_size:4,prompts:2,limit:2"
    pairs = f"{{block:{{drafter:drafter,{common}}},lm:{{drafter:{target},{common}}}}}"
    keys = ["~scorer.pairs", f"+scorer.pairs={pairs}", "scorer.stand_in_texts=2", "scorer.budgets=[3]"]
    keys += ["fit.sources=[{path:fit.jsonl,weight:1}]", "fit.steps=5", "hydra.run.dir=out"]
    (tmp_path / "notes.txt").write_text(" ".join(f"t{10 + index % 17}" for index in range(60)))
    keys += ["scorer.documents.patterns=[notes.txt]", f"scorer.documents.drafter={target}"]
    keys += ["scorer.documents.stretches=2", "scorer.documents.block_size=3"]
    assert run("+experiment=general_scorer", *pair, *keys) == 0

    *left_out, everything = groups
    assert [len(everything - each) for each in left_out] == [1, 1, 1, 1]
    assert not set.intersection(*left_out)
    gains = pd.read_csv(tmp_path / "out" / "gains.csv")
    assert set(gains.pair) == {"block", "lm", "documents", "stand-in"} and gains.gain.notna().all()
    assert AdaptiveHead.load(tmp_path / "out" / GENERAL_FILE).sources.table is None
