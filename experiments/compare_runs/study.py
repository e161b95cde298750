"""`+experiment=compare_runs`: finished runs or sweeps side by side, each against the first."""

import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ddtree.analysis.acceptance import Acceptance, accept_length_draws, paired_gain
from ddtree.analysis.report import RESULT_FORMAT, Report
from ddtree.analysis.statistics import Estimate
from ddtree.errors import DDTreeError
from ddtree.experiments.harness.schema import OneOrMore
from ddtree.experiments.harness.settings import Settings
from ddtree.files import write_stored

from .report import COMPARISON_FILE, Comparison, Gain, RunResult, TreeResult, comparison_report
from .runs import Run, is_comparable, read_run

MIN_PAIRS = 2
# These follow from other settings, or change no result.
UNTELLING = ("prompts", "models", "recordings.", "sweep.shard", "sweep.report")
OPEN_GROUPS = ("data.chat_template_kwargs.", "sampling.logit_bias.")


class CompareRunsSettings(Settings):
    runs: OneOrMore[str | int]  # A multirun's folders are named by numbers.


def run(settings: CompareRunsSettings, folder: Path) -> None:
    if len(settings.runs) < 2:
        raise DDTreeError("name at least two folders of finished runs or sweeps: 'runs=[A,B]'")
    compare([Path(str(name)).expanduser() for name in settings.runs], folder)


def compare_multirun(folders: Sequence[Path], out: Path) -> None:
    """After a multirun, for those of its jobs that are main jobs or sweeps."""
    comparable = [folder for folder in folders if is_comparable(folder)]
    if len(comparable) >= 2:
        compare(comparable, out)


def compare(folders: Sequence[Path], out: Path) -> None:
    if is_comparable(out):
        raise DDTreeError(f"{out} holds a run, whose report this would replace; set another hydra.run.dir")
    runs = [read_run(folder) for folder in folders]
    differing = _differing_keys(runs)
    results = [
        RunResult(
            name=name,
            prompts=len(own.keys),
            settings={key: _shown(own.settings.get(key)) for key in differing},
            verdict=own.verdict,
            trees=[_tree_result(own, tree, runs[0]) for tree in own.trees],
            points=own.points,
        )
        for name, own in zip(_names(folders), runs, strict=True)
    ]
    write_stored(out / COMPARISON_FILE, Comparison(results), RESULT_FORMAT)
    report = comparison_report(Comparison(results))
    report.write(out)
    tables = [section for section in report.sections if section.table]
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


def _differing_keys(runs: Sequence[Run]) -> list[str]:
    """A key that only some runs have is another study's or version's, unless its group takes any key."""
    keys = dict.fromkeys(key for own in runs for key in own.settings if not key.startswith(UNTELLING))
    shared = [key for key in keys if key.startswith(OPEN_GROUPS) or all(key in own.settings for own in runs)]
    return [key for key in shared if any(own.settings.get(key) != runs[0].settings.get(key) for own in runs)]


def _shown(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def _tree_result(own: Run, tree: str, first: Run) -> TreeResult:
    series = own.trees[tree]
    gain = None if own is first or not series.nodes else _gain(own, tree, first)
    return TreeResult(tree, series.nodes, Acceptance.of(series.histograms), series.tokens_per_s, gain)


def _gain(own: Run, tree: str, first: Run) -> Gain:
    against = tree if tree in first.trees else first.main_tree
    ours = own.trees[tree].histograms
    theirs = first.trees[against].histograms
    pairs = own.shared_prompts(first)
    if len(pairs) >= MIN_PAIRS:
        ratio = paired_gain([ours[here] for here, _ in pairs], [theirs[there] for _, there in pairs])
        return Gain(against, ratio, len(pairs))
    # Runs of equal size get the same resamples, so one side's are shifted to make the two independent.
    their_draws = accept_length_draws(theirs)
    independent = np.append(their_draws[0], np.roll(their_draws[1:], 1))
    return Gain(against, Estimate.of(accept_length_draws(ours) / independent), 0)
