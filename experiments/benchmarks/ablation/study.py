"""`+experiment=ablation`: the adaptive tree and each of its ingredients against `ddtree`, by exact replay."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from pathlib import Path

from pydantic import Field, TypeAdapter
from tqdm import tqdm

from ddtree.analysis.acceptance import AcceptCurve, Histogram, histogram, paired_gain, reach_counts
from ddtree.analysis.replay import replay
from ddtree.analysis.report import RESULT_FORMAT
from ddtree.analysis.statistics import Bootstrap, Estimate, ratio
from ddtree.builders import TreeSpec
from ddtree.builders.adaptive import AdaptiveHead
from ddtree.builders.adaptive.builder import LATTICE_WIDTH
from ddtree.errors import DDTreeError
from ddtree.experiments.data import Request
from ddtree.experiments.harness.schema import Count, Section
from ddtree.experiments.harness.settings import SamplingChanges, Size
from ddtree.experiments.harness.setup import start_run
from ddtree.experiments.record.material import FitSettings, Material
from ddtree.experiments.record.models import lazy_models, load_head
from ddtree.experiments.record.recordings import record
from ddtree.files import write_json
from ddtree.recordings import Recording

from .report import ablation_report
from .result import ABLATION_FILE, DEEP, AblationResult, AdaptiveGain, SamplingResult

EVERYTHING = {"table": True, "context": True, "noise": True, "adapter": True}
NOTHING = dict.fromkeys(EVERYTHING, False)
WITHOUT_CONTEXT = "all but the context"
# Each has a scorer fitted for it.
INGREDIENTS = {
    "calibration": NOTHING,
    **{f"calibration + {name}": NOTHING | {name: True} for name in ("table", "adapter", "context", "noise")},
    WITHOUT_CONTEXT: EVERYTHING | {"context": False},
    "all but the adapter": EVERYTHING | {"adapter": False},
}
COMPARED = ("chain", "ddtree", "adaptive")
LOOP_GRAM = 8


class AblationSampling(Section):
    name: str
    limit: Count | None = None
    ingredients: bool = False
    sampling: SamplingChanges


class AblationSection(Section):
    budgets: list[Size] = Field(min_length=1)
    ingredient_limit: Count | None
    samplings: list[AblationSampling] = Field(min_length=1)


class AblationSettings(FitSettings):
    ablation: AblationSection


def run(settings: AblationSettings, folder: Path) -> None:
    study = settings.ablation
    if len(study.samplings) > 1 and (settings.data.row_settings or settings.data.answers == "logged"):
        raise DDTreeError(
            "with data.row_settings or data.answers=logged the rows decide the sampling; "
            "list one entry in ablation.samplings"
        )
    models = lazy_models(settings)
    requests = start_run(settings, folder, models)
    head = load_head(settings)
    material = cache(lambda: Material.gather(settings, folder / "fit", models))

    def head_of(arm: str) -> AdaptiveHead:
        if arm not in INGREDIENTS:
            return AdaptiveHead.unfitted(head.sources.vocab_size) if arm == "unfitted" else head
        file = folder / "heads" / f"{arm}.head"
        if not file.exists():
            material().fit(**INGREDIENTS[arm]).save(file)
        return AdaptiveHead.load(file, head.sources.vocab_size)

    samplings = []
    for setting in study.samplings:
        sampled = settings.changed(sampling=setting.sampling)
        chosen = [requests[index] for index in _first_of_each(requests, setting.limit)]
        arms = _Arms(record(sampled, chosen, max(LATTICE_WIDTH, *study.budgets), models), head_of)
        variants = ["unfitted"] * bool(head.scorer) + list(INGREDIENTS) * bool(settings.fit.sources)
        variants = [arm for arm in variants if sampled.sampling.temperature or "noise" not in arm]
        variants = [arm for arm in variants if settings.fit.adapter.passes or "adapter" not in arm]
        shown = [*variants, "adaptive"] if variants and setting.ingredients else []

        groups = [group for group, prompts in arms.groups.items() if prompts]
        rows = []
        curves = {}
        for budget in study.budgets:
            rows += [arms.group_row(group, budget, WITHOUT_CONTEXT in shown) for group in groups]
            curves[str(budget)] = {
                arm: arms.curve(arm, budget, arms.groups["all"]).survival_intervals for arm in COMPARED
            }
        few = _first_of_each(chosen, study.ingredient_limit)
        ingredients = [arms.ingredient_row(arm, study.budgets[0], few) for arm in shown]
        samplings.append(SamplingResult(setting.name, rows, curves, ingredients))
    result = AblationResult(Path(settings.target.path).name, samplings)
    stored = TypeAdapter(AblationResult).dump_python(result, mode="json", by_alias=True)
    write_json(folder / ABLATION_FILE, {"format": RESULT_FORMAT, **stored})
    report = ablation_report(result)
    report.write(folder)
    print(f"\n{report.text()}")


def _first_of_each(requests: Sequence[Request], limit: int | None) -> list[int]:
    """The indices of each data set's first `limit` requests."""
    seen: Counter[str] = Counter()
    kept = []
    for index, request in enumerate(requests):
        seen[request.source] += 1
        if limit is None or seen[request.source] <= limit:
            kept.append(index)
    return kept


def loops(tokens: Sequence[int]) -> bool:
    """Whether a third of an output's 8-grams repeat an earlier one."""
    grams = [tuple(tokens[i : i + LOOP_GRAM]) for i in range(len(tokens) - LOOP_GRAM + 1)]
    return len(set(grams)) < len(grams) * 2 / 3


@dataclass(frozen=True)
class _Arms:
    """The trees on one recording. `prompts` are indices into it."""

    recording: Recording
    head_of: Callable[[str], AdaptiveHead]
    replayed: dict[tuple[str, int], dict[int, Histogram]] = field(default_factory=dict)  # by arm and budget

    @cached_property
    def groups(self) -> dict[str, list[int]]:
        """The prompts of each data set, all of them, and those whose output doesn't loop."""
        groups: dict[str, list[int]] = {}
        for index, files in enumerate(self.recording.requests):
            groups.setdefault(files.source, []).append(index)
        clean = [index for index, trace in enumerate(self.recording) if not loops(trace.output.tolist())]
        return groups | {"all": list(range(len(self.recording))), "all without loops": clean}

    def histograms(self, arm: str, budget: int, prompts: Sequence[int]) -> list[Histogram]:
        known = self.replayed.setdefault((arm, budget), {})
        if missing := [index for index in prompts if index not in known]:
            spec = TreeSpec(arm if arm in COMPARED else "adaptive", budget)
            builder = spec.builder(
                self.recording.facts.depth, self.head_of(arm) if spec.is_adaptive else None
            )
            for index in tqdm(missing, f"{arm} {budget}"):
                known[index] = histogram(replay(self.recording[index], [builder])[0].emitted)
        return [known[index] for index in prompts]

    def curve(self, arm: str, budget: int, prompts: Sequence[int]) -> AcceptCurve:
        return AcceptCurve.of(self.histograms(arm, budget, prompts))

    def gain(self, arm: str, budget: int, prompts: Sequence[int], over: str = "ddtree") -> Estimate:
        return paired_gain(self.histograms(arm, budget, prompts), self.histograms(over, budget, prompts))

    def group_row(self, group: str, budget: int, also_without_context: bool) -> AdaptiveGain:
        prompts = self.groups[group]
        return replace(
            self._row("adaptive", budget, prompts),
            prompts=group,
            chain=self.curve("chain", budget, prompts).accept_length_interval,
            ddtree=self.curve("ddtree", budget, prompts).accept_length_interval,
            over_chain=self.gain("adaptive", budget, prompts, over="chain"),
            without_context=self.gain(WITHOUT_CONTEXT, budget, prompts) if also_without_context else None,
        )

    def ingredient_row(self, arm: str, budget: int, prompts: Sequence[int]) -> AdaptiveGain:
        clean = [index for index in prompts if index in self.groups["all without loops"]]
        without_loops = self.gain(arm, budget, clean) if clean else None
        return replace(self._row(arm, budget, prompts), ratio_without_loops=without_loops)

    def _row(self, arm: str, budget: int, prompts: Sequence[int]) -> AdaptiveGain:
        reached, ddtree_reached = (
            Bootstrap(len(prompts)).totals(reach_counts(self.histograms(tree, budget, prompts), DEEP))
            for tree in (arm, "ddtree")
        )
        deep = reached[:, DEEP] / reached[:, 0]
        ddtree_deep = ddtree_reached[:, DEEP] / ddtree_reached[:, 0]
        return AdaptiveGain(
            tree=arm,
            budget=budget,
            count=len(prompts),
            length=self.curve(arm, budget, prompts).accept_length_interval,
            ratio=self.gain(arm, budget, prompts),
            deep=Estimate.share(reached[:, DEEP], reached[:, 0]),
            deep_ratio=Estimate.of(ratio(deep, ddtree_deep)),
        )
