"""Estimates from the starts of a served tree's rounds, against exact replay of the same texts."""

from pathlib import Path
from statistics import mean
from typing import Any

from tqdm import tqdm

from ddtree.analysis.estimate import estimate
from ddtree.analysis.replay import replay
from ddtree.analysis.report import RESULT_FORMAT, Table
from ddtree.builders import Builder, TreeSpec
from ddtree.builders.adaptive.builder import LATTICE_WIDTH
from ddtree.experiments.harness.schema import OneOrMore, Section
from ddtree.experiments.harness.settings import Settings, Size, TreeSettings
from ddtree.experiments.harness.setup import start_run
from ddtree.experiments.record.models import lazy_models, load_head
from ddtree.experiments.record.recordings import record
from ddtree.files import write_json
from ddtree.recordings.served import ServedTrace


class CheckSection(Section):
    trees: OneOrMore[str]
    budgets: OneOrMore[Size]
    served: list[TreeSettings]


class CheckSettings(Settings):
    check: CheckSection


def run(settings: CheckSettings, folder: Path) -> None:
    check = settings.check
    models = lazy_models(settings)
    traces = list(record(settings, start_run(settings, folder, models), LATTICE_WIDTH, models))
    head = load_head(settings)

    def named(spec: TreeSpec) -> tuple[str, Builder]:
        builder = spec.builder(traces[0].lattice.tokens.shape[1], head)
        return f"{spec.name} {builder.budget}" + (f", width {spec.width}" if spec.width else ""), builder

    as_served = {}  # for each served tree, what its server would have recorded
    for name, served in (named(TreeSpec(**dict(tree))) for tree in check.served):
        as_served[name] = [
            ServedTrace.thinned(trace, replay(trace, [served])[0], served.budget) for trace in traces
        ]

    builders = dict(named(TreeSpec(tree, budget)) for tree in check.trees for budget in check.budgets)
    tokens = sum(len(trace.output) for trace in traces)
    rows: list[dict[str, Any]] = []
    errors = []  # of the estimates of another tree than the served one
    for name, builder in tqdm(builders.items(), "estimating"):
        rounds = sum(len(replay(trace, [builder])[0].emitted) for trace in traces)
        by_served = {
            served_name: rounds / sum(len(estimate(trace, builder).emitted) for trace in thinned) - 1
            for served_name, thinned in as_served.items()
        }
        errors += [error for served_name, error in by_served.items() if served_name != name]
        rows.append({"setting": name, "exact": tokens / rounds, "by_served": by_served})
    write_json(folder / "estimate_check.json", {"format": RESULT_FORMAT, "tokens": tokens, "rows": rows})

    print("\nExact accept lengths, and the error of their estimates when a column's tree was served:")
    print(Table([_shown(**row) for row in rows]).text())
    if errors:
        size = mean(map(abs, errors))
        print(f"Errors are from {min(errors):+.1%} to {max(errors):+.1%}, and of mean size {size:.1%}.")
    print(f"Results are in {folder}")


def _shown(setting: str, exact: float, by_served: dict[str, float]) -> dict[str, object]:
    return {"tree": setting, "exact": exact} | {name: f"{error:+.1%}" for name, error in by_served.items()}
