"""The result of `+experiment=compare_runs`, and its report."""

from collections.abc import Sequence
from dataclasses import dataclass

from matplotlib.figure import Figure

from ddtree.analysis.acceptance import AcceptCurve
from ddtree.analysis.report import Chapter, Report, Table, from_stored
from ddtree.analysis.report.depth import Curve, acceptance_vs_depth
from ddtree.analysis.report.grid import node_axis, plot_accept_lengths
from ddtree.analysis.report.style import DASHES, legend_below, literal, new_figure, styled
from ddtree.analysis.speeds import PointResult
from ddtree.analysis.statistics import Estimate

COMPARISON_FILE = "compare_runs.json"


@dataclass(frozen=True)
class Gain:
    """A tree's accept length over that of a tree in the first run."""

    against: str  # the same tree, or that run's main one if it lacks this
    ratio: Estimate
    paired_prompts: int  # The ratio is of these alone. With 0, it is of all prompts, and unpaired.


@dataclass(frozen=True)
class TreeResult:
    tree: str
    nodes: int | None
    acceptance: AcceptCurve
    tokens_per_s: float | None
    gain: Gain | None  # None in the first run


@dataclass(frozen=True)
class RunResult:
    name: str
    prompts: int | None
    settings: dict[str, str]  # those that differ among the runs
    verdict: str | None
    trees: list[TreeResult]
    points: list[PointResult]  # of a sweep


@dataclass(frozen=True)
class Comparison:
    runs: list[RunResult]


def comparison_report(result: Comparison) -> Report:
    runs = result.runs
    about = [{"of the run": key, **{run.name: run.settings[key] for run in runs}} for key in runs[0].settings]
    about.append({"of the run": "prompts", **{run.name: str(run.prompts or "") for run in runs}})
    if any(run.verdict for run in runs):
        about.append({"of the run": "verdict", **{run.name: run.verdict or "" for run in runs}})
    text = [
        f"Gains are over the run {runs[0].name}, with 95% intervals over prompts. Where two runs have "
        "prompts in common, the gain is of those, paired; elsewhere it is of all their prompts, unpaired."
    ]
    drawn = runs[: len(DASHES)]
    note = [f"The figures show the first {len(drawn)} runs."] if len(drawn) < len(runs) else []
    curves = [
        Curve(f"{run.name}, {series.tree}", series.tree, series.acceptance, index)
        for index, run in enumerate(drawn)
        for series in run.trees
        if series.nodes != 0
    ]
    sections = [
        Chapter("runs", "The runs, and the settings in which they differ", table=Table(about)),
        Chapter(
            "gains",
            "Accept length",
            text,
            table=Table([_row(run, series) for run in runs for series in run.trees]),
        ),
        Chapter("acceptance_vs_depth", "Acceptance versus depth", note, acceptance_vs_depth(curves)),
    ]
    if any(run.points for run in drawn):
        text = ["Each budget at its best width and block size."]
        sections.append(Chapter("budget", "Budget", text, _against_budget(drawn)))
    return Report(f"Runs compared with {runs[0].name}", sections)


def _row(run: RunResult, series: TreeResult) -> dict[str, object]:
    row = {"run": run.name, "tree": series.tree, "nodes": series.nodes}
    row["accept length"] = series.acceptance.accept_length_interval
    if series.tokens_per_s is not None:
        row["tokens/s"] = series.tokens_per_s
    if gain := series.gain:
        row |= {"gain": gain.ratio, "over": gain.against, "paired prompts": gain.paired_prompts}
    return row


@styled
def _against_budget(runs: Sequence[RunResult]) -> Figure:
    figure, (panel,) = new_figure()
    for index, run in enumerate(runs):
        for tree in dict.fromkeys(point.tree for point in run.points):
            label = literal(f"{run.name}, {tree}")
            plot_accept_lengths(panel, run.points, tree, label=label, linestyle=DASHES[index])
    node_axis(panel, [point.nodes for run in runs for point in run.points], ylabel="tokens per round")
    legend_below(figure)
    return figure


REPORTS = {COMPARISON_FILE: from_stored(Comparison, comparison_report)}
