"""The report of a sweep."""

from collections.abc import Iterator

from ..acceptance import AcceptCurve
from ..diagnosis import Diagnosis
from ..speeds import Setting, loads, predict
from ..sweep.result import SweepResult, compared
from .conclusion import recommendation_section, verdict_section
from .depth import Curve, acceptance_vs_depth
from .diagnosis import calibration, recall, splits, stop_causes
from .grid import against_budget, round_cost, width_by_block
from .page import Chapter, Report, thinking_mode
from .tables import Table
from .tree import round_tree

LIVE = "This drafter can't be replayed exactly, so every point ran live, and there is no diagnosis."
LOGGED = (
    "The answers are the logged ones. Where they were sampled, the adaptive tree can't foresee the noise "
    "that drew them, and would accept more in a server than it does here."
)
OLD_RULES = (
    "This verdict is that of version 0.1.0, whose rules miss mild steps and declines. Run the sweep again in "
    "its folder to judge its stored counts anew."
)
POOLED = "This result has no counts by prompt for the other trees, so their bands take rounds as independent."


def sweep_report(result: SweepResult) -> Report:
    sections = [*conclusion(result).sections, _depths(result)]
    if result.diagnosis:
        sections += _diagnosis(result, result.diagnosis)
    return Report(result.title, [*sections, *_grid(result), _settings(result)])


def conclusion(result: SweepResult) -> Report:
    """The verdict and the recommendation."""
    if result.verdict and result.diagnosis:
        about = [
            f"For {result.diagnosed_label}, from {result.diagnosis.rounds} rounds of {result.prompts} "
            "prompts. Brackets hold 95% intervals over prompts."
        ]
        about += [LOGGED] if result.logged_answers else []
        about += [OLD_RULES] if result.diagnosis.trend is None else []
        sections = [verdict_section(result.verdict, about)]
    else:
        sections = [Chapter("verdict", "No verdict", [LIVE])]
    if result.recommendations:
        sections.append(
            recommendation_section(result.recommendations, str(result.device), result.is_estimate)
        )
    return Report(result.title, sections)


def points_csv(result: SweepResult) -> str:
    """The content of sweep.csv."""
    rows = [
        _asked(point)
        | {"tokens": point.tokens, "rounds": point.rounds, "accept_length": point.accept_length}
        | {"accept_length_low": point.low, "accept_length_high": point.high}
        | {"nodes": point.nodes, "method": result.method}
        for point in result.points
    ]
    return Table(rows).csv()


def _asked(setting: Setting) -> dict[str, object]:
    return {
        "tree": setting.tree,
        "budget": setting.budget,
        "width": setting.width,
        "block_size": setting.block_size,
    }


def _curves(result: SweepResult) -> list[Curve]:
    """The diagnosed setting, and each other tree at its nearest to that."""
    shown: list[tuple[Setting, AcceptCurve]] = [(curve, curve.acceptance) for curve in result.curves]
    if not shown:
        points = [result.points[place] for place in compared(list(result.points), result.diagnosed)]
        shown = [(point, AcceptCurve.pooled(point.rounds, point.survival)) for point in points]
    mark = " (estimate)" if result.is_estimate else ""
    curves = {
        own.tree: Curve(f"{own.tree}, {own.nodes} nodes{mark}", own.tree, found) for own, found in shown
    }
    if result.diagnosis:
        own = result.diagnosed
        label = result.diagnosed_label if result.is_estimate else f"{own.tree}, {own.nodes} nodes"
        curves[own.tree] = Curve(label, own.tree, result.diagnosis.acceptance)
    return list(curves.values())


def _depths(result: SweepResult) -> Chapter:
    text = [
        "The left curves fall even when nothing is wrong. A cliff shows on the right: where only a tree "
        "falls, its budget ran out; where the first choice falls too, the drafter fails. The other trees are "
        "drawn at the swept setting that is nearest to the diagnosed one."
    ]
    text += [] if result.curves else [POOLED]
    if result.diagnosis is None or result.verdict is None:
        figure = acceptance_vs_depth(_curves(result), result.title)
        return Chapter("acceptance_vs_depth", "Acceptance versus depth", text, figure)
    figure = acceptance_vs_depth(
        _curves(result), result.title, result.diagnosis.drafted, result.verdict.depth
    )
    rows = [
        {
            "depth": row.depth,
            "rounds": row.tried,
            "accepted": row.accepted,
            "given the depth before": row.given,
            "share of all rounds": row.reach,
            "if constant": row.constant,
            "perfect selector": row.ceiling,
            "drafts": row.first_tried,
            "first choice right": row.first_choice,
        }
        for row in result.diagnosis.depths
        if row.tried or row.first_tried
    ]
    text.append(f"The table is of {result.diagnosed_label}.")
    return Chapter("acceptance_vs_depth", "Acceptance versus depth", text, figure, Table(rows))


def _diagnosis(result: SweepResult, diagnosis: Diagnosis) -> Iterator[Chapter]:
    stops = [
        {"depth": depth, **dict(zip(diagnosis.stops, counts, strict=True))}
        for depth, counts in enumerate(zip(*diagnosis.stops.values(), strict=True), 1)
        if any(counts)
    ]
    text = ["A round stops at the first depth that it doesn't accept."]
    figure = stop_causes(diagnosis.stops, result.diagnosed_label)
    yield Chapter("stop_causes", "Why rounds stopped", text, figure, Table(stops))

    ceilings = ", ".join(f"{v.value:.2f} at width {k}" for k, v in diagnosis.ceilings.items() if k != "tree")
    text = [
        f"The tree's accept length is {diagnosis.accept_length.value:.2f}. A perfect selector, which accepts "
        f"every token that is among the candidates, would reach {ceilings}."
    ]
    text += ["Those ceilings are estimates."] if result.is_estimate else []
    recalls = [
        {"depth": row.depth, "drafts": row.seen, **{f"top {k}": share for k, share in row.recall.items()}}
        for row in diagnosis.drafted
        if row.seen
    ]
    yield Chapter("recall", "Top-k recall and the ceiling", text, recall(diagnosis.drafted), Table(recalls))

    text = ["Above the diagonal, the drafter is under-confident, and best-first trees stay too shallow."]
    bins = [
        {"stated": each.stated, "drafts": each.count, "right": each.right} for each in diagnosis.calibration
    ]
    figure = calibration(diagnosis.calibration, diagnosis.drafted)
    yield Chapter("calibration", "Calibration", text, figure, Table(bins))

    parts = [
        {"split": kind, "part": label, "prompts": part.prompts, "rounds": part.rounds}
        | {"accept length": part.accept_length, "first choice right": part.first_choice}
        for kind, labels in diagnosis.splits.items()
        for label, part in labels.items()
    ]
    window = result.drafter.window
    text = [f"The drafter's window is {window} tokens." if window else "The drafter has no attention window."]
    yield Chapter("splits", "By kind of text", text, splits(diagnosis.splits), Table(parts))

    if example := result.example:
        kind = "that left the first choices" if example.branches else "of the run"
        text = [f"One of the longest rounds {kind}, so not a typical one."]
        if len(example.nodes) - 1 < example.size:
            text.append(f"It shows {len(example.nodes) - 1} of {example.size} drafted nodes.")
        context = [f"The output before it: {example.context}"] if example.context else []
        yield Chapter("tree", "One round", text, round_tree(example), code=context)


def _grid(result: SweepResult) -> Iterator[Chapter]:
    points = result.points
    costs = result.costs
    first_context = [load for load in loads(costs) if load[1] == costs[0].context]
    speeds = {load[0]: predict(points, costs, load) for load in first_context}
    rows = [
        _asked(point)
        | {
            "tokens": point.tokens,
            "rounds": point.rounds,
            "nodes": point.nodes,
            "estimated accept length" if result.is_estimate else "accept length": point.interval,
        }
        for point in points
    ]
    title = "Budget (estimates)" if result.is_estimate else "Budget"
    text = ["Each budget at its best width and block size."]
    by_budget = against_budget(points, speeds)
    if result.is_estimate:
        by_budget.axes[0].set_ylabel("estimated tokens per round")
    yield Chapter("budget", title, text, by_budget, Table(rows))
    if not result.is_estimate and (figure := width_by_block(points, result.diagnosed)):
        yield Chapter("width_by_block", "Width and block size", figure=figure)
    if costs:
        how = "" if result.is_estimate else ": medians of interleaved rounds, with the lowest and highest"
        text = [f"Measured on {result.device}{how}."]
        yield Chapter("cost", "The cost of a round", text, round_cost(costs), Table([vars(c) for c in costs]))


def _settings(result: SweepResult) -> Chapter:
    settings = {"drafter": result.drafter.description, "thinking": thinking_mode(result.enable_thinking)}
    if result.is_estimate:
        del settings["thinking"]  # Each request has its own.
    rows = [{"setting": name, "value": str(value)} for name, value in (settings | result.sampling).items()]
    return Chapter("settings", "Settings", ["run.json has all of them."], table=Table(rows))
