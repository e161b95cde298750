"""The content of summary.json. docs/formats.md explains its keys."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from pydantic import SerializerFunctionWrapHandler, model_serializer

from ddtree.analysis.acceptance import AcceptCurve, Score, accept_length_draws, histogram, reach_counts
from ddtree.analysis.diagnosis import Verdict
from ddtree.analysis.diagnosis.lossless import Difference
from ddtree.analysis.statistics import Bootstrap, Estimate, Number, ratio
from ddtree.recordings import Rounds
from ddtree.recordings.splits import Markers, split_name

from .rows import Generation

SUMMARY_FILE = "summary.json"
SUMMARY_FORMAT = 1
FAILING_SHARES = (
    0.5,
    0.1,
)  # With no cliff, a chain is taken to fail where fewer of its rounds than these get.


@dataclass(frozen=True)
class Part:
    """The rounds that start in one kind of text."""

    tokens: int
    rounds: int
    accept_length: float
    interval: Estimate | None = None


@dataclass(frozen=True)
class Totals:
    prompts: int
    tokens: int
    rounds: int
    accept_length: float
    seconds: Number  # These three are NaN where rounds were replayed.
    tokens_per_s: Number
    ms_per_round: Number
    survival: list[float]

    @staticmethod
    def of(rows: Sequence[Generation], depth: int) -> "Totals":
        reached = reach_counts([histogram(row.accept_lengths) for row in rows], depth).sum(0)
        rounds = int(reached[0])
        tokens = int(reached.sum())
        seconds = sum(math.nan if row.seconds is None else row.seconds for row in rows)
        return Totals(
            prompts=len(rows),
            tokens=tokens,
            rounds=rounds,
            accept_length=tokens / rounds,
            seconds=seconds,
            tokens_per_s=tokens / seconds,
            ms_per_round=1000 * seconds / rounds,
            survival=(reached[1 : depth + 1] / rounds).tolist(),
        )


@dataclass(frozen=True)
class Predicted:
    """A speed from replayed rounds and the time of vLLM's step at one load. It leaves out prefill."""

    ms_per_round: float
    tokens_per_s: float
    concurrency: int
    context: int
    device: str


@dataclass(frozen=True, kw_only=True)
class Arm(Totals):
    budget: int
    prompts_equal_to_plain: int | None = None  # None if plain decoding didn't run live
    differences: list[Difference] = field(default_factory=list)
    sources: dict[str, Totals]
    phases: dict[str, Part]
    # Version 0.1.0 stored neither of these.
    splits: dict[str, dict[str, Part]] = field(default_factory=dict)  # by kind and label
    acceptance: AcceptCurve | None = None
    predicted: Predicted | None = None

    @model_serializer(mode="wrap")
    def _stored(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        stored: dict[str, Any] = dump(self)
        if self.prompts_equal_to_plain is None:
            del stored["prompts_equal_to_plain"]
        if self.predicted is None:
            del stored["predicted"]
        return stored


@dataclass(frozen=True)
class DeepGain:
    """The shares of the chain's rounds and of a tree's that accept a depth."""

    tree: str
    depth: int
    chain_share: float
    tree_share: float
    gain: Estimate


@dataclass(frozen=True, kw_only=True)
class Summary:
    title: str
    enable_thinking: bool | None
    logged_answers: bool = False
    arms: dict[str, Arm]
    # Earlier releases stored none of the rest.
    conversations: list[int] = field(default_factory=list)  # of each prompt, if some are turns of one
    block_end: int | None = None  # the last depth that the drafter offers
    table: list[Score] = field(default_factory=list)
    verdict: Verdict | None = None  # on the chain
    deep_gains: list[DeepGain] = field(default_factory=list)


def deep_gains(summary: Summary, tree: str) -> list[DeepGain]:
    """At the chain's cliff, and at the first depths that most of its rounds and nearly all fail at."""
    chain, ours = (summary.arms[name].acceptance for name in ("chain", tree))
    assert chain and ours and summary.verdict
    deepest = len(chain.survival)
    depths = {min(1 + sum(share >= least for share in chain.survival), deepest) for least in FAILING_SHARES}
    totals = Bootstrap(len(chain.histograms), summary.conversations).totals
    reached = [totals(reach_counts(curve.histograms, deepest)[:, : deepest + 1]) for curve in (chain, ours)]
    theirs, shares = (counts / counts[:, :1] for counts in reached)  # [1 + DRAWS, 1 + depths]
    return [
        DeepGain(
            tree, depth, theirs[0, depth], shares[0, depth], Estimate.of(ratio(shares, theirs)[:, depth])
        )
        for depth in sorted({summary.verdict.depth or min(depths), *depths})
    ]


def by_source(rows: Sequence[Generation], depth: int) -> dict[str, Totals]:
    sources = dict.fromkeys(row.source for row in rows)
    return {name: Totals.of([row for row in rows if row.source == name], depth) for name in sources}


def by_kind_of_text(
    rows: Sequence[Generation], markers: Markers, labels: Sequence[Mapping[str, str]]
) -> dict[str, dict[str, Part]]:
    """By kind of split and label. `labels` has those that hold for the whole of each row."""
    histograms: dict[str, dict[str, list[list[int]]]] = {}
    for row, of_row in zip(rows, labels, strict=True):
        rounds = Rounds(np.array(row.accept_lengths))
        of_anchor = markers.label(row.prompt_token_ids + row.token_ids, len(row.prompt_token_ids))
        of_round = {kind: each[rounds.anchors] for kind, each in of_anchor.items()}
        of_round |= {split_name(name): np.full(len(rounds.emitted), x, object) for name, x in of_row.items()}
        for kind, each in of_round.items():
            for label in dict.fromkeys(each.tolist()):
                parts = histograms.setdefault(kind, {}).setdefault(label, [])
                parts.append(histogram(rounds.emitted[each == label]))
    return {kind: {label: _part(each) for label, each in parts.items()} for kind, parts in histograms.items()}


def _part(histograms: Sequence[Sequence[int]]) -> Part:
    reached = reach_counts(histograms).sum(0)
    draws = accept_length_draws(histograms)
    return Part(int(reached.sum()), int(reached[0]), float(draws[0]), Estimate.of(draws))
