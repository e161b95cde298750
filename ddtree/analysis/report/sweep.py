"""The report of a sweep, and of a diagnosis of a server's recording."""

from collections.abc import Callable, Iterator, Sequence

from ..acceptance import AcceptCurve
from ..diagnosis.trend import MIN_TRIED
from ..points import PointResult, Setting, nearest
from ..statistics import CountedShare
from ..sweep.result import SweepResult, Traffic
from .conclusion import (
    answer_first,
    gains_in_words,
    plan_chapter,
    recommendation_chapter,
    table_chapter,
    verdict_chapter,
)
from .depth import Curves, depth_multiples, depth_table, plot_depth
from .diagnosis import diagnosis_chapters
from .grid import against_budget, along_budgets, round_cost
from .page import Chapter, Report, thinking_mode
from .tables import Table
from .tree import round_chapter

LOGGED = (
    "The answers are the logged ones. Where they were sampled, the adaptive tree can't foresee the noise "
    "that drew them, and would accept more in a server than it does here."
)
OLD_RULES = (
    "This verdict is that of version 0.1.0, whose rules miss mild steps and declines, and these bands take "
    "rounds as independent. Run the sweep again in its folder to judge its stored counts anew."
)
READING = (
    "The share of rounds falls with depth even when nothing is wrong. A cliff shows in acceptance given the "
    "depth before: where only a tree falls, its budget ran out; where the first choices fall too, the "
    "drafter fails. The other trees are at the swept setting that is nearest to the diagnosed one."
)


def sweep_summary(result: SweepResult) -> Report:
    """What a terminal shows: the verdict, the main table and what to serve."""
    about = [
        f"For {result.diagnosed_label}, from {result.diagnosis.rounds} rounds of {result.prompts} "
        "prompts. Brackets hold 95% intervals over prompts."
    ]
    about += [LOGGED] if result.logged_answers else []
    about += [OLD_RULES] if result.diagnosis.trend is None else []
    chapters = [verdict_chapter(result.verdict, about), *table_chapter(result.table)]
    if result.traffic:
        chapters.append(Chapter("recording", "The recording", list(_about(result.traffic, result.prompts))))
    if result.plan:
        chapters.append(plan_chapter(result.plan))
    if result.recommendations:
        chapters.append(recommendation_chapter(result.recommendations, str(result.device)))
    return Report(result.title, chapters)


def sweep_report(result: SweepResult) -> Report:
    curves = _curves(result)
    drafted = [row for row in result.diagnosis.drafted if row.first_tried >= MIN_TRIED]
    nodes = {curve.nodes for curve in result.curves}
    figure = plot_depth(
        curves,
        block_end=result.drafter.depth,
        cliff=result.verdict.depth,
        first_choices=[CountedShare.from_share(row.first_choice, row.first_tried) for row in drafted],
        title=f"{result.title}, {min(nodes)} nodes" if len(nodes) == 1 else result.title,
    )
    method = [
        Chapter("acceptance_vs_depth", "Acceptance versus depth", [READING], table=depth_table(curves)),
        *_multiples(result, "width", lambda point: point.width or "default"),
        *_multiples(result, "block size", lambda point: point.block_size),
        *_budgets(result),
        *diagnosis_chapters(result),
        *([round_chapter(result.example)] if result.example else []),
        _settings(result),
    ]
    gains = plan_chapter(result.plan).text[:1] if result.plan else gains_in_words(result.table)
    return answer_first(result.title, sweep_summary(result).chapters, gains, figure, method)


def points_csv(result: SweepResult) -> str:
    """The content of sweep.csv."""
    columns = "tree", "budget", "width", "block_size", "tokens", "rounds", "accept_length"
    rows = [
        {name: getattr(point, name) for name in columns}
        | {"accept_length_low": point.low, "accept_length_high": point.high}
        | {"nodes": point.nodes, "method": result.method}
        for point in result.points
    ]
    return Table(rows).csv()


def _pooled(points: Sequence[PointResult]) -> Curves:
    return {point.tree: AcceptCurve.pooled(point.rounds, point.survival) for point in points}


def _curves(result: SweepResult) -> Curves:
    """By labels with each one's tree, and the sizes in which they differ. A chain has no width."""
    curves = result.curves
    if not curves:
        return _pooled(nearest(result.points, result.diagnosed))
    nodes = [f"{each.nodes} nodes" for each in curves]
    widths = [None if each.tree == "chain" else f"width {each.width or 'default'}" for each in curves]
    blocks = [f"block {each.block_size}" for each in curves]
    differing = [sizes for sizes in (nodes, widths, blocks) if len(set(sizes) - {None}) > 1]
    labelled = {}
    for curve, *sizes in zip(curves, *differing, strict=True):
        label = ", ".join(filter(None, [curve.tree, *sizes]))
        if result.is_estimate:
            label = result.diagnosed_label if curve.setting == result.diagnosed else f"{label} (estimate)"
        labelled[label] = curve.acceptance
    return labelled


def _multiples(result: SweepResult, axis: str, value_of: Callable[[Setting], object]) -> Iterator[Chapter]:
    """The depth plot at each value of one axis of the sweep, if that has several."""
    by_value: dict[str, list[PointResult]] = {}
    for point in result.points:
        by_value.setdefault(f"{axis} {value_of(point)}", []).append(point)
    groups = {name: nearest(points, result.diagnosed) for name, points in by_value.items()}
    most = max(map(len, groups.values()))  # The block of sweep.served_chain may have only that chain.
    groups = {name: points for name, points in groups.items() if points and len(points) == most}
    if len(groups) > 1:
        ends = {name: result.drafter.at(points[0].block_size).depth for name, points in groups.items()}
        figure = depth_multiples({name: _pooled(points) for name, points in groups.items()}, ends)
        table = _points_table([point for points in groups.values() for point in points], "accept length")
        text = ["The other sizes are the nearest to those of the first plot."]
        yield Chapter(f"depth_by_{axis.replace(' ', '_')}", f"By {axis}", text, figure, table)


def _points_table(points: Sequence[PointResult], measure: str) -> Table:
    columns = "tree", "budget", "width", "block_size", "nodes", "rounds"
    rows = [{name: getattr(each, name) for name in columns} | {measure: each.interval} for each in points]
    return Table(rows)


def _budgets(result: SweepResult) -> Iterator[Chapter]:
    lines = along_budgets(result.points, result.diagnosed)
    costs = [] if result.is_estimate else result.costs
    measure = "estimated accept length" if result.is_estimate else "accept length"
    if lines:
        title = "Budget (estimates)" if result.is_estimate else "Budget"
        text = ["The figure has the width and block size of the first plot."]
        figure = against_budget(lines, costs, measure)
        yield Chapter("budget", title, text, figure, _points_table(result.points, measure))
    if lines and costs:
        text = [f"Measured on {result.device}: medians of interleaved rounds, with the lowest and highest."]
        table = Table(list(map(vars, costs)))
        yield Chapter("cost", "The cost of a round", text, round_cost(lines, costs), table)


def _about(traffic: Traffic, requests: int) -> Iterator[str]:
    yield (
        f"Measured: {requests:,} requests got {traffic.tokens:,} tokens in {traffic.rounds:,} rounds, "
        f"{traffic.tokens / traffic.rounds:.2f} a round, from {' and from '.join(traffic.trees)}. A round "
        f"verified {traffic.mean_nodes:.1f} nodes on average. The median step had {traffic.median_load} "
        f"requests, and the fullest {traffic.peak_load}."
    )
    if len(traffic.trees) > 1:
        yield "Those are pooled here. To see one, give its folder inside the recording."
    yield (
        "Estimated: every other tree and budget, since a server has candidates only where its rounds began. "
        f"The estimates rest on {traffic.estimated_requests:,} requests with {traffic.estimated_tokens:,} "
        f"tokens, and the adaptive tree's use {traffic.head}. Their intervals leave out the estimator's own "
        "error, which is a few percent."
    )


def _settings(result: SweepResult) -> Chapter:
    settings = {"drafter": result.drafter.description, "thinking": thinking_mode(result.enable_thinking)}
    if result.is_estimate:
        del settings["thinking"]  # Each request has its own.
    rows = [{"setting": name, "value": str(value)} for name, value in (settings | result.sampling).items()]
    return Chapter("settings", "Settings", ["run.json has all of them."], table=Table(rows))
