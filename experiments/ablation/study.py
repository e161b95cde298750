"""`+experiment=ablation`: the adaptive tree and each of its ingredients against `ddtree`, by exact replay."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

from pydantic import TypeAdapter
from tqdm import tqdm

from ddtree.analysis.acceptance import AcceptCurve, accept_length_draws, histogram, paired_gain, reach_counts
from ddtree.analysis.replay import replay
from ddtree.analysis.report import RESULT_FORMAT
from ddtree.analysis.statistics import Bootstrap, Estimate, ratio
from ddtree.builders import TreeSpec
from ddtree.builders.adaptive import AdaptiveHead
from ddtree.builders.adaptive.builder import LATTICE_WIDTH
from ddtree.errors import DDTreeError
from ddtree.experiments.fit.material import Material
from ddtree.experiments.harness.setup import start_run
from ddtree.experiments.record.models import lazy_models, load_head
from ddtree.experiments.record.recordings import record
from ddtree.files import atomic, damaged, read_stored, write_json, write_stored
from ddtree.recordings import Recording

from .report import ablation_report
from .result import (
    ABLATION_FILE,
    DEEP,
    AblationResult,
    AdaptiveGain,
    GroupGain,
    IngredientGain,
    SamplingResult,
)
from .settings import AblationSettings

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
Histograms = list[list[int]]  # of each prompt's rounds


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
            with atomic(file) as partial:
                material().fit(**INGREDIENTS[arm]).save(partial)
        return AdaptiveHead.load(file, head.sources.vocab_size)

    samplings = []
    for number, setting in enumerate(study.samplings):
        sampled = settings.changed(sampling=setting.sampling)
        chosen = [requests[i] for i in _first_of_each([r.source for r in requests], setting.limit)]
        recording = record(sampled, chosen, max(LATTICE_WIDTH, *study.budgets), models)
        arms = _Arms(recording, head_of, folder / f"{number}")
        variants = ["unfitted"] * bool(head.scorer) + list(INGREDIENTS) * bool(settings.fit.sources)
        variants = [arm for arm in variants if sampled.sampling.temperature or "noise" not in arm]
        variants = [arm for arm in variants if settings.fit.adapter.passes or "adapter" not in arm]
        few = _first_of_each(arms.sources, study.ingredient_limit)
        shown = [*variants, "adaptive"] if variants and setting.ingredients else []
        rows = [row for budget in study.budgets for row in arms.by_group(budget, WITHOUT_CONTEXT in shown)]
        samplings.append(
            SamplingResult(
                name=setting.name,
                rows=rows,
                curves={str(budget): arms.curves(budget) for budget in study.budgets},
                ingredients=[arms.ingredient(arm, study.budgets[0], few) for arm in shown],
            )
        )
    result = AblationResult(Path(settings.target.path).name, samplings)
    stored = TypeAdapter(AblationResult).dump_python(result, mode="json", by_alias=True)
    write_json(folder / ABLATION_FILE, {"format": RESULT_FORMAT, **stored})
    report = ablation_report(result)
    report.write(folder)
    print(f"\n{report.text()}")


def _first_of_each(sources: Sequence[str], limit: int | None) -> list[int]:
    seen: Counter[str] = Counter()
    kept = []
    for index, source in enumerate(sources):
        seen[source] += 1
        if limit is None or seen[source] <= limit:
            kept.append(index)
    return kept


def loops(tokens: Sequence[int]) -> bool:
    """Whether a third of an output's 8-grams repeat an earlier one."""
    grams = [tuple(tokens[i : i + LOOP_GRAM]) for i in range(len(tokens) - LOOP_GRAM + 1)]
    return len(set(grams)) < len(grams) * 2 / 3


@dataclass(frozen=True)
class _Replayed:
    lengths: dict[int, list[int]]  # by prompt: the tokens that each round emitted


@dataclass(frozen=True)
class _Arms:
    """The trees on one recording. Each one's rounds are saved in `folder`."""

    recording: Recording
    head_of: Callable[[str], AdaptiveHead]
    folder: Path

    @property
    def sources(self) -> list[str]:
        return [files.source for files in self.recording.requests]

    @cached_property
    def without_loops(self) -> set[int]:
        return {index for index, trace in enumerate(self.recording) if not loops(trace.output.tolist())}

    def histograms(self, arm: str, budget: int, prompts: Sequence[int]) -> Histograms:
        """The first call for an arm and a budget must name all the prompts that later ones do."""
        file = self.folder / f"{arm}-{budget}.json"
        if not file.exists():
            spec = TreeSpec(arm if arm in COMPARED else "adaptive", budget)
            builder = spec.builder(
                self.recording.facts.depth, self.head_of(arm) if spec.is_adaptive else None
            )
            lengths = {
                index: replay(self.recording[index], [builder])[0].emitted.tolist()
                for index in tqdm(prompts, f"{arm} {budget}")
            }
            write_stored(file, _Replayed(lengths), RESULT_FORMAT)
        lengths = read_stored(file, _Replayed, RESULT_FORMAT).lengths
        if missing := [index for index in prompts if not lengths.get(index)]:
            raise damaged(file, f"it lacks prompt {missing[0]}")
        return [histogram(lengths[index]) for index in prompts]

    def by_group(self, budget: int, also_without_context: bool) -> list[GroupGain]:
        sources = self.sources
        everything = range(len(sources))
        groups = {name: [i for i in everything if sources[i] == name] for name in dict.fromkeys(sources)}
        groups |= {"all": list(everything), "all without loops": sorted(self.without_loops)}
        names = [*COMPARED, WITHOUT_CONTEXT] if also_without_context else COMPARED
        arms = {arm: self.histograms(arm, budget, everything) for arm in names}
        rows = []
        for name, members in groups.items():
            if not members:
                continue
            group = {arm: [histograms[index] for index in members] for arm, histograms in arms.items()}
            without_context = group.get(WITHOUT_CONTEXT)
            rows.append(
                GroupGain(
                    **vars(_gain(group["adaptive"], group["ddtree"], budget)),
                    prompts=name,
                    chain=_length(group["chain"]),
                    ddtree=_length(group["ddtree"]),
                    over_chain=paired_gain(group["adaptive"], group["chain"]),
                    without_context=paired_gain(without_context, group["ddtree"])
                    if without_context
                    else None,
                )
            )
        return rows

    def curves(self, budget: int) -> dict[str, list[Estimate]]:
        everything = range(len(self.recording))
        return {
            arm: AcceptCurve.of(self.histograms(arm, budget, everything)).survival_intervals
            for arm in COMPARED
        }

    def ingredient(self, arm: str, budget: int, prompts: Sequence[int]) -> IngredientGain:
        def both(chosen: Sequence[int]) -> tuple[Histograms, Histograms]:
            return self.histograms(arm, budget, chosen), self.histograms("ddtree", budget, chosen)

        gain = _gain(*both(prompts), budget)
        clean = [index for index in prompts if index in self.without_loops]
        return IngredientGain(
            **vars(gain), tree=arm, ratio_without_loops=paired_gain(*both(clean)) if clean else None
        )


def _length(histograms: Histograms) -> Estimate:
    return Estimate.of(accept_length_draws(histograms))


def _gain(ours: Histograms, ddtree: Histograms, budget: int) -> AdaptiveGain:
    bootstrap = Bootstrap(len(ours))
    reached, ddtree_reached = (bootstrap.totals(reach_counts(arm, DEEP)) for arm in (ours, ddtree))
    deep = reached[:, DEEP] / reached[:, 0]
    ddtree_deep = ddtree_reached[:, DEEP] / ddtree_reached[:, 0]
    return AdaptiveGain(
        budget=budget,
        count=len(ours),
        length=_length(ours),
        ratio=paired_gain(ours, ddtree),
        deep=Estimate.share(reached[:, DEEP], reached[:, 0]),
        deep_ratio=Estimate.of(ratio(deep, ddtree_deep)),
    )
