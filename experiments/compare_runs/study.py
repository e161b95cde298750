"""`+experiment=compare_runs`: finished runs or sweeps side by side, each against the first."""

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ddtree.analysis.acceptance import paired_gain
from ddtree.analysis.report import RESULT_FORMAT, Report
from ddtree.errors import DDTreeError
from ddtree.experiments.harness.schema import OneOrMore
from ddtree.experiments.harness.settings import Settings
from ddtree.experiments.harness.store import refuse_other_results
from ddtree.files import write_stored

from .report import COMPARISON_FILE, Comparison, comparison_report
from .runs import READERS, ComparedRun, Gain, TreeResult, read_run

MIN_PAIRS = 2
# These follow from other settings, or change no result.
UNTELLING = ("prompts", "models", "recordings.", "sweep.shard", "sweep.report")
OPEN_GROUPS = ("data.chat_template_kwargs.", "sampling.logit_bias.", "tree.options.")


class CompareRunsSettings(Settings):
    runs: OneOrMore[str | int]  # A multirun's folders are named by numbers.


def run(settings: CompareRunsSettings, folder: Path) -> None:
    if len(settings.runs) < 2:
        raise DDTreeError("name at least two folders of finished runs or sweeps: 'runs=[A,B]'")
    compare([Path(str(name)).expanduser() for name in settings.runs], folder)


def compare_multirun(folders: Sequence[Path], out: Path) -> None:
    """After a multirun, for those of its jobs that are of a kind that can be compared."""
    comparable = [folder for folder in folders if any((folder / name).is_file() for name in READERS)]
    if len(comparable) >= 2:
        compare(comparable, out)


def compare(folders: Sequence[Path], out: Path) -> None:
    refuse_other_results(out, COMPARISON_FILE)
    runs = [read_run(folder) for folder in folders]
    differing = _differing_keys(runs)
    comparison = Comparison([])
    for name, each in zip(_names(folders), runs, strict=True):
        settings = {key: _shown(each.settings.get(key) if each.settings else "") for key in differing}
        trees = [replace(tree, gain=_gain(each, tree, runs[0])) for tree in each.trees]
        comparison.runs.append(replace(each, name=name, settings=settings, trees=trees))
    write_stored(out / COMPARISON_FILE, comparison, RESULT_FORMAT)
    report = comparison_report(comparison)
    report.write(out)
    tables = [chapter for chapter in report.chapters if chapter.table]
    print(f"\n{Report(report.title, tables).text()}\n\nThe comparison is in {out}")


def _names(folders: Sequence[Path]) -> list[str]:
    """The shortest ends of the paths that tell them apart."""
    paths = [folder.resolve().parts for folder in folders]
    if len(set(paths)) < len(paths):
        raise DDTreeError("runs names one folder twice")
    length = 1
    while len({parts[-length:] for parts in paths}) < len(paths):
        length += 1
    return ["/".join(parts[-length:]) for parts in paths]


def _differing_keys(runs: Sequence[ComparedRun]) -> list[str]:
    """A key that only some runs have is another study's or version's, unless its group takes any key."""
    runs = [each for each in runs if each.settings]  # A server's counters have none.
    keys = dict.fromkeys(key for each in runs for key in each.settings if not key.startswith(UNTELLING))
    shared = [key for key in keys if key.startswith(OPEN_GROUPS) or all(key in run.settings for run in runs)]
    return [key for key in shared if any(run.settings.get(key) != runs[0].settings.get(key) for run in runs)]


def _shown(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def _gain(compared: ComparedRun, ours: TreeResult, first: ComparedRun) -> Gain | None:
    if compared is first or ours.nodes == 0:
        return None
    trees = {tree.tree: tree for tree in first.trees}
    theirs = trees.get(ours.tree) or trees.get(first.settings.get("tree.name", "")) or first.trees[-1]
    pairs = compared.shared_prompts(first)
    if len(pairs) < MIN_PAIRS:
        ratio = ours.acceptance.accept_length_interval.over(theirs.acceptance.accept_length_interval)
        return Gain(theirs.tree, ratio, 0)
    here, there = map(list, zip(*pairs, strict=True))
    conversations = [compared.conversations[index] for index in here] if compared.conversations else []
    ratio = paired_gain(ours.acceptance.histograms[here], theirs.acceptance.histograms[there], conversations)
    return Gain(theirs.tree, ratio, len(here))
