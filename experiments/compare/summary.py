"""The content of summary.json. docs/formats.md explains its keys."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
from pydantic import SerializerFunctionWrapHandler, model_serializer

from ddtree.analysis.acceptance import AcceptCurve, Score, histogram, reach_counts, scores
from ddtree.analysis.diagnosis.verdict import Verdict, judge_chain
from ddtree.analysis.points import PLAIN
from ddtree.analysis.statistics import Bootstrap, Estimate, Number, ratio
from ddtree.experiments.record.step_times import time_steps
from ddtree.experiments.record.turns import resampling_units
from ddtree.recordings import Rounds
from ddtree.recordings.splits import Markers, split_name

from .arms import Arms, Generation, Outcome
from .lossless import Difference, first_difference

SUMMARY_FILE = "summary.json"
TIMING_REPEATS = 5
# With no cliff, a chain is taken to fail where fewer of its rounds than these get.
FAILING_SHARES = (0.5, 0.1)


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
        curve = AcceptCurve.of([histogram(row.accept_lengths) for row in rows], depth)
        seconds = sum(math.nan if row.seconds is None else row.seconds for row in rows)
        times = seconds, curve.tokens / seconds, 1000 * seconds / curve.rounds
        return Totals(len(rows), curve.tokens, curve.rounds, curve.accept_length, *times, curve.survival)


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
        absent = [name for name in ("prompts_equal_to_plain", "predicted") if getattr(self, name) is None]
        return {name: value for name, value in dump(self).items() if name not in absent}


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


def summarise(run: Arms, outcomes: Mapping[str, Outcome], labels: Sequence[Mapping[str, str]]) -> Summary:
    """`labels` has each request's further splits."""
    settings = run.settings
    is_logged = settings.data.answers == "logged"
    conversations = resampling_units(run.requests) if is_logged else []
    markers = Markers.of(run.tokenizer)
    predicted = {} if run.are_live or is_logged else _predict(run, outcomes)
    arms = {}
    curves = {}
    for name, outcome in outcomes.items():
        rows = outcome.rows
        splits = by_kind_of_text(rows, markers, labels)
        histograms = [histogram(row.accept_lengths) for row in rows]
        curves[name] = AcceptCurve.of(histograms, outcome.depth, conversations)
        arms[name] = Arm(
            **vars(Totals.of(rows, outcome.depth)),
            budget=outcome.budget,
            sources=by_source(rows, outcome.depth),
            phases=splits.pop("phase"),
            splits=splits,
            acceptance=curves[name],
            predicted=predicted.get(name),
        )
        # Replayed arms all follow one text, so none of them can differ from plain decoding.
        if run.are_live and "plain" in outcomes:
            arms[name] = _beside_plain(arms[name], rows, outcomes["plain"].rows, run)
    verdict, gains = None, []
    if (chain := outcomes.get("chain")) and chain.budget:
        verdict = judge_chain([row.accept_lengths for row in chain.rows], chain.depth, conversations)
        if (tree := settings.tree.name) != "chain":
            gains = _deep_gains(tree, curves[tree], curves["chain"], verdict.depth, conversations)
    trees = [(name, arm.budget, curves[name].histograms) for name, arm in arms.items() if arm.budget]
    return Summary(
        title=f"{Path(settings.target.path).name}, {len(run.requests)} prompts",
        enable_thinking=settings.data.enable_thinking,
        logged_answers=is_logged,
        arms=arms,
        conversations=conversations,
        block_end=run.facts.depth if run.facts else None,
        table=scores(trees, [request.source for request in run.requests], conversations),
        verdict=verdict,
        deep_gains=gains,
    )


def _beside_plain(arm: Arm, rows: Sequence[Generation], plain_rows: Sequence[Generation], run: Arms) -> Arm:
    equal = sum(row.token_ids == plain.token_ids for row, plain in zip(rows, plain_rows, strict=True))
    differences = []
    for request, plain, row in zip(run.requests, plain_rows, rows, strict=True):
        texts = request.ids, plain.token_ids, row.token_ids
        params = request.params(run.settings.sampling)
        differences.append(first_difference(run.models().target, *texts, params, run.tokenizer, row.index))
    return replace(arm, prompts_equal_to_plain=equal, differences=list(filter(None, differences)))


def _predict(run: Arms, outcomes: Mapping[str, Outcome]) -> dict[str, Predicted]:
    """From vLLM's steps with `batch_size` requests, each at the middle of a typical answer."""
    settings = run.settings
    points = {arm: run.point(arm) for arm in outcomes}
    rows = next(iter(outcomes.values())).rows
    context = median(len(row.prompt_token_ids) + len(row.token_ids) / 2 for row in rows)
    load = settings.batch_size, int(context)
    params = run.requests[0].params(settings.sampling)
    timings = time_steps(settings, [*points.values()], [load], params, TIMING_REPEATS, run.folder / "costs")
    ms_by_shape = {cost.shape: cost.ms.value for cost in timings.costs}
    predicted = {}
    for arm, point in points.items():
        if ms := ms_by_shape.get(point.setting.shape if point.builder.budget else PLAIN.shape):
            tokens_per_s = 1000 * settings.batch_size * Totals.of(outcomes[arm].rows, 0).accept_length / ms
            predicted[arm] = Predicted(ms, tokens_per_s, *load, str(timings.device))
    return predicted


def _deep_gains(
    tree: str, ours: AcceptCurve, chain: AcceptCurve, cliff: int | None, conversations: Sequence[int]
) -> list[DeepGain]:
    """At the chain's cliff, and at the first depths that most of its rounds and nearly all fail at."""
    deepest = len(chain.survival)
    depths = {min(1 + sum(share >= least for share in chain.survival), deepest) for least in FAILING_SHARES}
    totals = Bootstrap(len(chain.histograms), conversations).totals
    reached = [totals(reach_counts(curve.histograms, deepest)[:, : deepest + 1]) for curve in (chain, ours)]
    theirs, shares = (counts / counts[:, :1] for counts in reached)  # [1 + DRAWS, 1 + depths]
    gains = ratio(shares, theirs)
    return [
        DeepGain(tree, depth, theirs[0, depth], shares[0, depth], Estimate.of(gains[:, depth]))
        for depth in sorted({cliff or min(depths), *depths})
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
    curve = AcceptCurve.of(histograms)
    return Part(curve.tokens, curve.rounds, curve.accept_length, curve.accept_length_interval)
