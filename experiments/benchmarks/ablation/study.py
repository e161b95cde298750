"""`+experiment=ablation`: the adaptive tree and each of its ingredients against `ddtree`, by exact replay."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import Field, TypeAdapter
from tqdm import tqdm

from ddtree.analysis.acceptance import AcceptCurve, histogram, paired_gain, reach_counts, stacked
from ddtree.analysis.replay import replay
from ddtree.analysis.report import RESULT_FORMAT
from ddtree.analysis.statistics import Bootstrap, Estimate, ratio
from ddtree.builders import TreeSpec
from ddtree.builders.adaptive import AdaptiveHead, head_file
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

from .report import ABLATION_FILE, DEEP, AblationResult, AdaptiveGain, SamplingResult, ablation_report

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

    has_head = head_file(settings.drafter.checkpoint, settings.drafter.head) is not None
    variants = ["unfitted"] * has_head + list(INGREDIENTS) * bool(settings.fit.sources)
    variants = [arm for arm in variants if settings.fit.adapter.passes or "adapter" not in arm]
    samplings = []
    for setting in study.samplings:
        sampled = settings.changed(sampling=setting.sampling)
        chosen = [requests[index] for index in _first_of_each(requests, setting.limit)]
        recording = record(sampled, chosen, max(LATTICE_WIDTH, *study.budgets), models)
        shown = [arm for arm in variants if sampled.sampling.temperature or "noise" not in arm]
        shown = [*shown, "adaptive"] if shown and setting.ingredients else []
        few = _first_of_each(chosen, study.ingredient_limit)
        samplings.append(_compared(setting.name, recording, head_of, study.budgets, shown, few))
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


def _compared(
    name: str,
    recording: Recording,
    head_of: Callable[[str], AdaptiveHead],
    budgets: Sequence[int],
    variants: Sequence[str],
    few: list[int],
) -> SamplingResult:
    """The trees on each group of the prompts, and the `variants` on the prompts with the indices `few`."""
    sources = np.array([files.source for files in recording.requests])
    is_clean = np.array([not loops(trace.output.tolist()) for trace in recording])
    groups = {source: sources == source for source in sources.tolist()}
    groups |= {"all": np.ones_like(is_clean), "all without loops": is_clean}

    def replayed(arm: str, budget: int, prompts: Sequence[int] = range(len(recording))) -> np.ndarray:
        spec = TreeSpec(arm if arm in COMPARED else "adaptive", budget)
        builder = spec.builder(recording.facts.depth, head_of(arm) if spec.is_adaptive else None)
        rounds = (replay(recording[index], [builder])[0] for index in tqdm(prompts, f"{arm} {budget}"))
        return stacked([histogram(each.emitted) for each in rounds])

    arms = [*COMPARED, *({WITHOUT_CONTEXT} & set(variants))]
    counts = {budget: {arm: replayed(arm, budget) for arm in arms} for budget in budgets}
    rows = []
    curves = {}
    for budget, by_arm in counts.items():
        rows += [_group_row(budget, by_arm, group, mask) for group, mask in groups.items() if mask.any()]
        curves[str(budget)] = {arm: AcceptCurve.of(by_arm[arm]).survival_intervals for arm in COMPARED}

    ingredients = []
    budget, clean = budgets[0], is_clean[few]
    ddtree = counts[budget]["ddtree"][few]
    for arm in variants:
        ours = counts[budget][arm][few] if arm in arms else replayed(arm, budget, few)
        without_loops = paired_gain(ours[clean], ddtree[clean]) if clean.any() else None
        ingredients.append(_gain(budget, ours, ddtree, tree=arm, ratio_without_loops=without_loops))
    return SamplingResult(name, rows, curves, ingredients)


def _group_row(budget: int, counts: dict[str, np.ndarray], group: str, mask: np.ndarray) -> AdaptiveGain:
    chain, ddtree, adaptive = (counts[arm][mask] for arm in COMPARED)
    blind = counts.get(WITHOUT_CONTEXT)
    return replace(
        _gain(budget, adaptive, ddtree, prompts=group),
        chain=AcceptCurve.of(chain).accept_length_interval,
        ddtree=AcceptCurve.of(ddtree).accept_length_interval,
        over_chain=paired_gain(adaptive, chain),
        without_context=None if blind is None else paired_gain(blind[mask], ddtree),
    )


def _gain(budget: int, ours: np.ndarray, ddtree: np.ndarray, **more: Any) -> AdaptiveGain:
    """From two trees' histograms [prompts, 1 + depths]. `more` are further fields of the row."""
    curve = AcceptCurve.of(ours, DEEP)
    length, deep = curve.accept_length_interval, curve.survival_intervals[DEEP - 1]
    reached = [Bootstrap(len(ours)).totals(reach_counts(each, DEEP)) for each in (ours, ddtree)]
    deep_ratio = Estimate.of(ratio(*(draws[:, DEEP] / draws[:, 0] for draws in reached)))
    return AdaptiveGain(budget, len(ours), length, paired_gain(ours, ddtree), deep, deep_ratio, **more)
