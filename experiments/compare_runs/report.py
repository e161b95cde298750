"""The result of `+experiment=compare_runs`, and its report."""

from collections.abc import Sequence
from dataclasses import dataclass

from ddtree.analysis.report import Chapter, Report, Table, from_stored
from ddtree.analysis.report.depth import plot_depth
from ddtree.analysis.report.grid import against_budget, along_budgets

from .runs import ComparedRun, TreeResult

COMPARISON_FILE = "compare_runs.json"
LABEL_LENGTH = 32


@dataclass(frozen=True)
class Comparison:
    runs: list[ComparedRun]


def comparison_report(result: Comparison) -> Report:
    runs = result.runs
    about = {key: [run.settings[key] for run in runs] for key in runs[0].settings}
    about["prompts"] = [str(run.prompts or "") for run in runs]
    if any(run.verdict for run in runs):
        about["verdict"] = [run.verdict or "" for run in runs]
    names = ["of the run", *(run.name for run in runs)]
    settings = Table([dict(zip(names, [key, *values], strict=True)) for key, values in about.items()])
    text = [
        f"Gains are over the run {runs[0].name}, with 95% intervals over prompts. Where two runs have "
        "prompts in common, the gain is of those, paired; elsewhere it is of all their prompts, unpaired."
    ]
    gains = Table([_row(run, tree) for run in runs for tree in run.trees])
    chapters = [
        Chapter("runs", "The runs, and the settings in which they differ", table=settings),
        Chapter("gains", "Accept length", text, table=gains),
    ]

    curves = {}
    lines = {}
    for label, run in zip(_labels(runs), runs, strict=True):
        for tree in run.trees:
            # A baseline that is the same in every run is drawn once.
            is_shared = all(any(_is_same(tree, each) for each in other.trees) for other in runs)
            if tree.nodes != 0:
                curves[tree.tree if is_shared else f"{tree.tree}, {label}"] = tree.acceptance
        for name, points in along_budgets(run.points, run.points[-1]).items() if run.points else ():
            lines[f"{name}, {label}"] = points
    if curves:
        figure = plot_depth(curves)
        chapters.insert(0, Chapter("acceptance_vs_depth", "Acceptance versus depth", figure=figure))
    if lines:
        chapters.append(Chapter("budget", "Budget", figure=against_budget(lines)))
    return Report(f"Runs compared with {runs[0].name}", chapters)


def _is_same(one: TreeResult, other: TreeResult) -> bool:
    return (one.tree, one.acceptance.survival) == (other.tree, other.acceptance.survival)


def _labels(runs: Sequence[ComparedRun]) -> list[str]:
    """The settings in which they differ, if those tell them apart and are short, or else their folders."""
    labels = [
        " ".join(f"{key.rpartition('.')[2]}={value}" for key, value in run.settings.items()) for run in runs
    ]
    fit = len(set(labels)) == len(runs) and max(map(len, labels)) <= LABEL_LENGTH
    return labels if fit else [run.name for run in runs]


def _row(run: ComparedRun, tree: TreeResult) -> dict[str, object]:
    row: dict[str, object] = {"run": run.name, "tree": tree.tree, "nodes": tree.nodes}
    row["accept length"] = tree.acceptance.accept_length_interval
    if tree.tokens_per_s is not None:
        row["tokens/s"] = tree.tokens_per_s
    if gain := tree.gain:
        row |= {"gain": gain.ratio, "over": gain.against, "paired prompts": gain.paired_prompts}
    return row


REPORTS = {COMPARISON_FILE: from_stored(Comparison, comparison_report)}
