"""Fitting a head and the speed benchmark, end to end on tiny models."""

import json
import shlex
from itertools import accumulate

import torch

from ddtree.builders.adaptive import HEAD_FILE, AdaptiveHead
from ddtree.builders.adaptive.proposals import Sources
from ddtree.builders.adaptive.table import NGramTable
from ddtree.experiments.fit.study import choose_tokens
from ddtree.training.answers import Answer
from tests.cli import read_jsonl, run, settings
from tests.experiments.conftest import FIT
from tests.tiny import EOS, VOCAB


def read(file):
    return json.loads(file.read_text())


def test_a_fitted_head_lands_beside_the_drafter_and_is_never_overwritten(pair, tmp_path, capsys):
    weights = (tmp_path / "drafter/model.safetensors").read_bytes()
    assert run("+experiment=fit", *pair, *FIT, "hydra.run.dir=first") == 0
    head = AdaptiveHead.load(tmp_path / "drafter" / HEAD_FILE, VOCAB)
    assert len(head.sources.table.keys) > 100
    assert (tmp_path / "drafter/model.safetensors").read_bytes() == weights

    assert run("+experiment=fit", *pair, *FIT, "fit.answers=first/answers", "hydra.run.dir='no (2)'") == 0
    pasted = shlex.split(capsys.readouterr().out.rpartition("Set ")[2].splitlines()[0])
    assert settings(*pasted).drafter.head == str(tmp_path / "no (2)" / HEAD_FILE)
    torch.testing.assert_close(
        AdaptiveHead.load(tmp_path / "no (2)" / HEAD_FILE, VOCAB).scorer.state_dict(),
        head.scorer.state_dict(),
    )
    other = run(
        "+experiment=fit", *pair, *FIT, "fit.answers=first/answers", "fit.seed=1", "hydra.run.dir=third"
    )
    assert "does not hold answers" in other


def test_an_earlier_heads_counts_are_added_to_the_new_table(pair, tmp_path):
    def counted(*texts):
        written = [(text, text[1:, None], torch.ones(len(text) - 1, 1)) for text in map(torch.tensor, texts)]
        return NGramTable.count(written, VOCAB, 1000)

    first, second = [5, 6, 5, 6, 5, 7, 95], [5, 7, 5, 7, 5, 7, 5, 8]
    pooled = counted(first).pooled(counted(second), VOCAB, 1000)
    torch.testing.assert_close(pooled.rows, counted(first, second).rows)

    AdaptiveHead(Sources(VOCAB, pooled)).save(tmp_path / "earlier.head")
    assert run("+experiment=fit", *pair, *FIT, "fit.earlier_head=earlier.head", "hydra.run.dir=a") == 0
    keys = AdaptiveHead.load(tmp_path / "drafter" / HEAD_FILE).sources.table.keys
    assert set(pooled.keys.tolist()) < set(keys.tolist())
    AdaptiveHead(Sources(VOCAB, counted(first))).save(tmp_path / "earlier.head")
    changed = run("+experiment=fit", *pair, *FIT, "fit.earlier_head=earlier.head", "hydra.run.dir=a")
    assert "the earlier head's files changed" in changed
    AdaptiveHead(Sources(VOCAB)).save(tmp_path / "earlier.head")
    assert "has no table" in run("+experiment=fit", *pair, *FIT, "fit.earlier_head=earlier.head")


def test_a_fitted_shortlist_limits_the_drafts_and_not_the_output(pair, tmp_path, capsys):
    assert run("+experiment=fit", *pair, *FIT, "fit.shortlist=20", "hydra.run.dir=fit") == 0
    assert f"Set drafter.shortlist={tmp_path / 'fit/shortlist.json'}" in capsys.readouterr().out
    listed = set(read(tmp_path / "fit/shortlist.json")["token_ids"])
    assert len(listed) == 20 and EOS in listed

    # A tree of one level with a node for every token that may be drafted accepts just those.
    job = [
        *pair,
        "tree=ddtree",
        "tree.budget=96",
        "drafter.block_size=2",
        "baselines=[plain]",
        "hydra.run.dir=out",
    ]
    assert run(*job, "drafter.shortlist=fit/shortlist.json") == 0
    rows = read_jsonl(tmp_path / "out/generations.jsonl")
    assert [row["token_ids"] for row in rows[:2]] == [row["token_ids"] for row in rows[2:]]
    seen = set()
    for row in rows[2:]:
        starts = accumulate(row["accept_lengths"], initial=0)
        for start, length in zip(starts, row["accept_lengths"][:-1], strict=False):
            seen.add((row["token_ids"][start] in listed, length))
    assert seen == {(True, 2), (False, 1)}

    (tmp_path / "fit/shortlist.json").write_text('{"format": 1, "token_ids": [3]}')
    assert "the shortlist's files changed" in run(*job, "drafter.shortlist=fit/shortlist.json")


def test_a_shortlist_ranks_special_tokens_then_seen_ones_then_low_ids():
    answer = Answer(torch.tensor([7, 9]), None, torch.tensor([[9, 5]]), torch.tensor([[0.7, 0.3]]).log())
    assert choose_tokens([answer], [11, 99], vocab_size=12, size=6).tolist() == [11, 9, 7, 5, 0, 1]


def test_the_speed_benchmark_times_each_arm_on_the_same_text(pair, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "ddtree.experiments.benchmarks.speed.study.TUNED_SIZES", {"chain": [(1, 2), (3, 4)], "ddtree": []}
    )
    settings = [
        "speed.pilot=fit.jsonl",
        "speed.repeats=2",
        "speed.profiles=[[20,4]]",
        "speed.llama_server=absent",
        "speed.rivals=[chain,transformers,llama.cpp]",
    ]
    assert (
        run("+experiment=speed", *pair, *settings, "tree=adaptive", "tree.budget=4", "hydra.run.dir=out") == 0
    )
    result = read(tmp_path / "out/speed.json")
    arms = {arm["arm"]: arm for arm in result["arms"]}
    assert list(arms) == ["plain", "best chain", "adaptive", "transformers", "transformers, prompt lookup"]
    assert all(arm["equal to plain"] == 2 for arm in arms.values())
    # Tokens per round and time per round are shown apart.
    assert arms["plain"]["tokens/round"] == 1 and arms["adaptive"]["ms/round"] > 0
    assert all(value > 0 for value in result["profiles"][0].values())
