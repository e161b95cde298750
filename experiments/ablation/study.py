"""`+experiment=ablation`: the adaptive tree and each of its ingredients against `ddtree`, by exact replay."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from ddtree.analysis.recordings import Recording, replay
from ddtree.analysis.report import RESULT_FORMAT
from ddtree.analysis.statistics import Bootstrap, estimate, ratio
from ddtree.builders import make_builder
from ddtree.builders.adaptive import AdaptiveHead
from ddtree.builders.adaptive.builder import LATTICE_WIDTH
from ddtree.experiments.harness.material import Material
from ddtree.experiments.harness.recordings import lazy_models, record
from ddtree.experiments.harness.setup import Request, load_head, start_run
from ddtree.files import atomic, write_json
from ddtree.hub import read_json

from .report import ablation_report
from .settings import AblationSection, AblationSettings

# Each is fitted anew, with the calibrated scorer and this source alone.
INGREDIENTS = {
    "calibration": (False, False, False),
    "calibration + table": (True, False, False),
    "calibration + context": (False, True, False),
    "calibration + noise": (False, False, True),
}
DEEP = 8
Lengths = list[list[int]]  # per prompt, the tokens that each round emitted


def run(settings: AblationSettings, folder: Path) -> None:
    study, models = settings.ablation, lazy_models(settings)
    requests, head = start_run(settings, folder, models), load_head(settings)
    material = cache(lambda: Material.gather(settings, folder / "fit", models))

    def head_of(arm: str) -> AdaptiveHead:
        if arm not in INGREDIENTS:
            return AdaptiveHead.unfitted(head.sources.vocab_size) if arm == "unfitted" else head
        file = folder / "heads" / f"{arm}.head"
        if not file.exists():
            with atomic(file) as partial:
                material().fit(*INGREDIENTS[arm]).save(partial)
        return AdaptiveHead.load(file, head.sources.vocab_size)

    result: dict[str, Any] = {
        "format": RESULT_FORMAT,
        "title": Path(settings.target.path).name,
        "samplings": [],
    }
    for place, setting in enumerate(study.samplings):
        sampled = settings.changed(sampling=setting.sampling)
        chosen = [requests[i] for i in _first_of_each([r.source for r in requests], setting.limit)]
        recording = record(sampled, chosen, max(LATTICE_WIDTH, *study.budgets), models)
        parts = ["unfitted"] * bool(head.scorer) + list(INGREDIENTS) * bool(settings.fit.sources)
        parts = [arm for arm in parts if sampled.sampling.temperature or "noise" not in arm]
        found = _study(
            recording, chosen, study, parts if setting.ingredients else [], head_of, folder / f"{place}"
        )
        result["samplings"].append({"name": setting.name, **found})
    write_json(folder / "ablation.json", result)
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
    grams = [tuple(tokens[i : i + 8]) for i in range(len(tokens) - 7)]
    return len(set(grams)) < len(grams) * 2 / 3


def _study(
    recording: Recording,
    requests: Sequence[Request],
    study: AblationSection,
    parts: Sequence[str],
    head_of: Callable[[str], AdaptiveHead],
    folder: Path,
) -> dict[str, Any]:
    depth, sources = recording[0].lattice.tokens.shape[1], [request.source for request in requests]

    def lengths(arm: str, budget: int, prompts: Sequence[int]) -> Lengths:
        file = folder / f"{arm}-{budget}.json"
        if not file.exists():
            stock = arm in ("chain", "ddtree")
            builder = make_builder(
                arm if stock else "adaptive", depth, budget, None, None if stock else head_of(arm)
            )
            rounds = [
                replay(recording[i], [builder])[0].emitted.tolist() for i in tqdm(prompts, f"{arm} {budget}")
            ]
            write_json(file, {"format": RESULT_FORMAT, "lengths": dict(zip(prompts, rounds, strict=True))})
        saved = read_json(file)["lengths"]
        return [saved[str(index)] for index in prompts]

    everything, looping = range(len(requests)), [loops(trace.output.tolist()) for trace in recording]
    groups = {source: [i for i in everything if sources[i] == source] for source in dict.fromkeys(sources)}
    groups |= {"all": list(everything), "all without loops": [i for i in everything if not looping[i]]}
    rows, curves = [], {}
    for budget in study.budgets:
        arms = {arm: lengths(arm, budget, everything) for arm in ("chain", "ddtree", "adaptive")}
        curves[str(budget)] = {arm: _curve(found) for arm, found in arms.items()}
        for group, members in filter(lambda item: item[1], groups.items()):
            chain, stock, ours = ([found[i] for i in members] for found in arms.values())
            row = {"budget": budget, "prompts": group, "count": len(members)}
            rows.append(
                row | {"chain": _gain(chain, stock)["length"], "ddtree": _gain(stock, stock)["length"]}
            )
            rows[-1] |= _gain(ours, stock)

    budget, few, ingredients = study.budgets[0], _first_of_each(sources, study.ingredient_limit), []
    for arm in [*parts, "adaptive"] if parts else []:
        ours, stock = lengths(arm, budget, few), lengths("ddtree", budget, few)
        clean = [
            [found for found, i in zip(arm, few, strict=True) if not looping[i]] for arm in (ours, stock)
        ]
        row = {"budget": budget, "tree": arm, "count": len(few), **_gain(ours, stock)}
        ingredients.append(row | {"ratio without loops": _gain(*clean)["ratio"] if clean[0] else None})
    return {"rows": rows, "curves": curves, "ingredients": ingredients}


def _counts(lengths: Lengths) -> np.ndarray:
    """[prompts, 3]: tokens, rounds, and rounds that reach the depth DEEP."""
    return np.array([[sum(each), len(each), sum(n > DEEP for n in each)] for each in lengths])


def _gain(ours: Lengths, stock: Lengths) -> dict[str, Any]:
    bootstrap = Bootstrap(len(ours))
    (tokens, rounds, deep), (_, stock_rounds, stock_deep) = (
        bootstrap.totals(_counts(x)).T for x in (ours, stock)
    )
    return {
        "length": estimate(tokens / rounds),
        "ratio": estimate(stock_rounds / rounds),  # both emit the same tokens
        "deep": estimate(deep / rounds),
        "deep ratio": estimate(ratio(deep / rounds, stock_deep / stock_rounds)),
    }


def _curve(lengths: Lengths) -> list[dict[str, Any]]:
    """The share of rounds that reach depths 1, 2, ..., with intervals."""
    deepest = max(map(max, lengths))
    reached = Bootstrap(len(lengths)).totals(
        np.array([[sum(n > d for n in each) for d in range(deepest)] for each in lengths])
    )
    return [estimate(reached[:, depth] / reached[:, 0]) for depth in range(1, deepest)]
