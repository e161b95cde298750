"""A sweep from start to end, in one process or as one shard of many."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from filelock import FileLock
from omegaconf import DictConfig

from ddtree.analysis.recommendation import recommend
from ddtree.analysis.recordings.record import digest
from ddtree.analysis.report import RESULT_FORMAT
from ddtree.errors import DDTreeError
from ddtree.experiments.harness.recordings import identify, lazy_models, make_recorder
from ddtree.experiments.harness.setup import Models, Request, plain, revisions, start_run
from ddtree.experiments.harness.store import open_run
from ddtree.files import write_json, write_text
from ddtree.prompts import load_tokenizer

from .merge import merge
from .points import check_whole, grid, make_points
from .prompts import decode_prompts, replay_prompts
from .report import conclusion, points_table, sweep_report
from .speed import concurrencies, measure


def run(cfg: DictConfig, folder: Path) -> None:
    sweep(cfg, folder, lazy_models(cfg))


def sweep(cfg: DictConfig, folder: Path, models: Callable[[], Models]) -> dict[str, Any] | None:
    """The content of sweep.json, or None while other shards have prompts to finish."""
    _check(cfg)
    requests, recorder = start_run(cfg, folder, models), make_recorder(cfg, models)
    points, focus = make_points(cfg, recorder)
    if cfg.sweep.shards > 1:
        folder = folder.parent / f"merged-{digest(_shared_settings(cfg, requests))[:8]}"
    files = [folder / "prompts" / f"{index:06d}.json" for index in range(len(requests))]
    own = list(zip(files, requests, strict=True))[cfg.sweep.shard :: cfg.sweep.shards]
    if todo := {file: request for file, request in own if not file.exists()}:
        if focus.facts.replayable:
            replay_prompts(todo, points, focus, recorder, load_tokenizer(cfg.target.path))
        else:
            print("This drafter can't be replayed exactly, so every point runs live.")
            decode_prompts(todo, points, recorder, models)
    if waiting := sum(not file.exists() for file in files):
        print(
            f"Shard {cfg.sweep.shard} is done. The last shard merges {folder}; {waiting} prompts are to come."
        )
        return None

    with FileLock(folder / ".lock"):  # two shards can end together
        if cfg.sweep.shards > 1:
            open_run(folder, _shared_settings(cfg, requests), revisions(cfg))
        result = {"format": RESULT_FORMAT, **_about(cfg), **merge(files, points, focus)}
        result |= measure(cfg, points, requests, result["median_length"], recorder, models, folder / "costs")
        model = cfg.drafter.path if focus.facts.reads_target else None
        result["recommendations"] = recommend(result["points"], result["costs"], model, cfg.drafter.head)
        write_json(folder / "sweep.json", result)
        write_text(folder / "sweep.csv", points_table(result, exact=True).csv())
        if cfg.sweep.report:
            sweep_report(result).write(folder)
    print(f"\n{conclusion(result)}\n\nResults are in {folder}")
    return result


def _check(cfg: DictConfig) -> None:
    if "sweep" not in cfg:
        raise DDTreeError("start a sweep with +experiment=sweep")
    if cfg.drafter.path is None:
        raise DDTreeError("a sweep needs a drafter; set drafter.path")
    grid(cfg)
    concurrencies(cfg)
    check_whole("recordings.batch_size", cfg.recordings.batch_size)
    check_whole("sweep.shards", cfg.sweep.shards)
    check_whole("sweep.shard", cfg.sweep.shard, 0)
    if cfg.sweep.shard >= cfg.sweep.shards:
        raise DDTreeError(f"sweep.shard must be below sweep.shards, which is {cfg.sweep.shards}")


def _shared_settings(cfg: DictConfig, requests: Sequence[Request]) -> dict[str, Any]:
    """What the shards of one sweep agree on. Each may have a device and a recordings folder of its own."""
    settings = plain(cfg)
    del settings["sweep"]["shard"], settings["target"]["device"], settings["recordings"]
    prompts = digest([request.ids for request in requests if request.turn == 1])
    return dict(settings, prompts=prompts, models=digest(identify(cfg)))


def title(cfg: DictConfig) -> str:
    return " with ".join(Path(cfg[role].path.removeprefix("shipped:")).name for role in ("target", "drafter"))


def _about(cfg: DictConfig) -> dict[str, Any]:
    return {
        "title": title(cfg),
        "sampling": plain(cfg.sampling),
        "enable_thinking": cfg.data.chat_template_kwargs.get("enable_thinking"),
    }
