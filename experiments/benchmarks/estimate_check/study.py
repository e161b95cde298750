"""Estimates from the starts of a served tree's rounds, against exact replay of the same texts."""

from pathlib import Path

from tqdm import tqdm

from ddtree.analysis.estimate import estimate
from ddtree.analysis.replay import replay
from ddtree.analysis.report import RESULT_FORMAT
from ddtree.builders import Builder, TreeSpec
from ddtree.builders.adaptive.builder import LATTICE_WIDTH
from ddtree.experiments.harness.schema import OneOrMore, Section
from ddtree.experiments.harness.settings import Settings, Size, TreeSettings
from ddtree.experiments.harness.setup import start_run
from ddtree.experiments.record.models import lazy_models, load_head
from ddtree.experiments.record.recordings import record
from ddtree.files import write_stored
from ddtree.recordings.served import ServedTrace

from .report import ACCURACY_FILE, AccuracyResult, Errors, accuracy_report


class CheckSection(Section):
    trees: OneOrMore[str]
    budgets: OneOrMore[Size]
    served: list[TreeSettings]


class CheckSettings(Settings):
    check: CheckSection


def run(settings: CheckSettings, folder: Path) -> None:
    check = settings.check
    models = lazy_models(settings)
    recording = record(settings, start_run(settings, folder, models), LATTICE_WIDTH, models)
    head = load_head(settings)

    def named(spec: TreeSpec) -> tuple[str, Builder]:
        builder = spec.builder(recording.facts.depth, head)
        return f"{spec.name} {builder.budget}" + (f", width {spec.width}" if spec.width else ""), builder

    builders = dict(named(TreeSpec(tree, budget)) for tree in check.trees for budget in check.budgets)
    exact = dict.fromkeys(builders, 0)  # rounds
    tokens = 0
    for trace in tqdm(recording, "replaying"):
        tokens += len(trace.output)
        for name, rounds in zip(builders, replay(trace, list(builders.values())), strict=True):
            exact[name] += len(rounds.emitted)

    errors: dict[str, dict[str, float]] = {name: {} for name in builders}
    for tree in tqdm(check.served, "estimating"):
        served_name, served = named(TreeSpec(tree.name, tree.budget, tree.width))
        estimated = dict.fromkeys(builders, 0)
        for trace in recording:
            thinned = ServedTrace.thinned(trace, replay(trace, [served])[0], served.budget)
            for name, builder in builders.items():
                estimated[name] += len(estimate(thinned, builder).emitted)
        for name in builders:
            errors[name][served_name] = exact[name] / estimated[name] - 1

    rows = [Errors(name, tokens / exact[name], errors[name]) for name in builders]
    result = AccuracyResult(recording.facts.description, len(recording), tokens, rows)
    write_stored(folder / ACCURACY_FILE, result, RESULT_FORMAT)
    report = accuracy_report(result)
    report.write(folder)
    print(f"\n{report.text()}\n\nResults are in {folder}")
