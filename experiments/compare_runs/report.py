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
    about = [{"of the run": key, **{run.name: run.settings[key] for run in runs}} for key in runs[0].settings]
    about.append({"of the run": "prompts", **{run.name: str(run.prompts or "") for run in runs}})
    if any(run.verdict for run in runs):
        about.append({"of the run": "verdict", **{run.name: run.verdict or "" for run in runs}})
    text = [
        f"Gains are over the run {runs[0].name}, with 95% intervals over prompts. Where two runs have "
        "prompts in common, the gain is of those, paired; elsewhere it is of all their prompts, unpaired."
    ]
    labelled = list(zip(_labels(runs), runs, strict=True))
    trees = [(label, tree) for label, run in labelled for tree in run.trees if tree.nodes != 0]
    # A baseline that is the same in every run is drawn once.
    repeated = [
        first for first in runs[0].trees if sum(_is_same(first, tree) for _, tree in trees) == len(runs)
    ]
    curves = {
        tree.tree
        if any(_is_same(first, tree) for first in repeated)
        else f"{tree.tree}, {label}": tree.acceptance
        for label, tree in trees
    }
    lines = {
        f"{tree}, {label}": points
        for label, run in labelled
        for tree, points in (along_budgets(run.points, run.points[-1]) if run.points else {}).items()
    }
    chapters = (
        [Chapter("acceptance_vs_depth", "Acceptance versus depth", figure=plot_depth(curves))]
        if curves
        else []
    )
    chapters += [
        Chapter("runs", "The runs, and the settings in which they differ", table=Table(about)),
        Chapter(
            "gains",
            "Accept length",
            text,
            table=Table([_row(run, each) for run in runs for each in run.trees]),
        ),
    ]
    chapters += [Chapter("budget", "Budget", figure=against_budget(lines))] if lines else []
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
