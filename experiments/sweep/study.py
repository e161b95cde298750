"""A sweep from start to end, in one process or as one shard of many."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from filelock import FileLock

from ddtree.analysis.recommendation import recommend
from ddtree.analysis.recordings.record import digest
from ddtree.analysis.report import RESULT_FORMAT
from ddtree.experiments.harness.recordings import identify, lazy_models, make_recorder
from ddtree.experiments.harness.saved import first_form
from ddtree.experiments.harness.setup import Models, Request, revisions, start_run
from ddtree.experiments.harness.store import open_run
from ddtree.files import write_json, write_text
from ddtree.prompts import load_tokenizer
from ddtree.sampling import continuation_settings

from .merge import merge
from .points import make_points
from .prompts import decode_prompts, replay_prompts
from .report import conclusion, points_table, sweep_report
from .settings import SweepSettings
from .speed import measure

OWN_TO_A_SHARD = ("sweep.shard", "target.device", "recordings")


def run(settings: SweepSettings, folder: Path) -> None:
    sweep(settings, folder, lazy_models(settings))


def sweep(settings: SweepSettings, folder: Path, models: Callable[[], Models]) -> dict[str, Any] | None:
    """The content of sweep.json, or None while other shards have prompts to finish."""
    requests, recorder = start_run(settings, folder, models), make_recorder(settings, models)
    points, focus = make_points(settings, recorder)
    if settings.sweep.shards > 1:
        shared = first_form(settings, OWN_TO_A_SHARD) | _shared_facts(settings, requests)
        folder = folder.parent / f"merged-{digest(shared)[:8]}"
    files = [folder / "prompts" / f"{index:06d}.json" for index in range(len(requests))]
    own = list(zip(files, requests, strict=True))[settings.sweep.shard :: settings.sweep.shards]
    if todo := {file: request for file, request in own if not file.exists()}:
        if focus.facts.replayable:
            replay_prompts(todo, points, focus, recorder, load_tokenizer(settings.target.checkpoint))
        else:
            print("This drafter can't be replayed exactly, so every point runs live.")
            decode_prompts(todo, points, recorder, models)
    if waiting := sum(not file.exists() for file in files):
        print(
            f"Shard {settings.sweep.shard} is done. The last shard merges {folder}; "
            f"{waiting} prompts are to come."
        )
        return None

    with FileLock(folder / ".lock"):  # two shards can end together
        if settings.sweep.shards > 1:
            open_run(
                folder, settings, revisions(settings), OWN_TO_A_SHARD, **_shared_facts(settings, requests)
            )
        result = {"format": RESULT_FORMAT, **_about(settings), **merge(files, points, focus)}
        result |= measure(
            settings, points, requests, result["median_length"], recorder, models, folder / "costs"
        )
        model = settings.drafter.path if focus.facts.reads_target else None
        result["recommendations"] = recommend(result["points"], result["costs"], model, settings.drafter.head)
        write_json(folder / "sweep.json", result)
        write_text(folder / "sweep.csv", points_table(result, exact=True).csv())
        if settings.sweep.report:
            sweep_report(result).write(folder)
    print(f"\n{conclusion(result)}\n\nResults are in {folder}")
    return result


def _shared_facts(settings: SweepSettings, requests: Sequence[Request]) -> dict[str, str]:
    """What the shards of one sweep agree on, beside their settings."""
    prompts = digest([request.ids for request in requests if request.turn == 1])
    return {"prompts": prompts, "models": digest(identify(settings))}


def title(settings: SweepSettings) -> str:
    paths = settings.target.path, settings.needed_drafter()
    return " with ".join(Path(path.removeprefix("shipped:")).name for path in paths)


def _about(settings: SweepSettings) -> dict[str, Any]:
    return {
        "title": title(settings),
        "sampling": continuation_settings(settings.sampling),
        "enable_thinking": settings.data.enable_thinking,
    }
