"""From a run's settings to recordings."""

from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from ddtree.analysis.recordings import Recorder, Recording
from ddtree.drafters import Drafter
from ddtree.hub import fingerprint, locate
from ddtree.target import Target
from ddtree.target.load import resolve_device, resolve_dtype

from .settings import Settings
from .setup import Models, Request

MODEL_FILES = ("config.json", "generation_config.json", "shortlist.json", "model*.safetensors")


def lazy_models(settings: Settings) -> Callable[[], Models]:
    return cache(lambda: Models.load(settings))


def identify(settings: Settings) -> dict[str, dict[str, Any]]:
    """What tells the target and the drafter from any others, wherever they are kept."""
    drafter = settings.needed_drafter()
    dtype = str(resolve_dtype(settings.target.dtype, resolve_device(settings.target.device)))
    # The confidence cut changes the candidates.
    cut = {"min_confidence": settings.drafter.min_confidence} if settings.drafter.min_confidence else {}
    return {
        "target": {"dtype": dtype, **_files(settings.target.checkpoint)},
        "drafter": _files(drafter) | cut,
    }


def _files(name: str) -> dict[str, str]:
    if name == "ngram":
        return {"name": name}
    folder = locate(name)
    return {file.name: fingerprint(file) for pattern in MODEL_FILES for file in sorted(folder.glob(pattern))}


def make_recorder(settings: Settings, models: Callable[[], Models]) -> Recorder:
    """`models` is called only if something has to be recorded."""

    def load() -> tuple[Target, Drafter]:
        drafter = models().drafter
        assert drafter is not None
        return models().target, drafter

    names, where = identify(settings), settings.recordings
    folder = Path(where.folder).expanduser()
    return Recorder(folder, names["target"], names["drafter"], settings.sampling, load, where.batch_size)


def record(
    settings: Settings, requests: Sequence[Request], width: int, models: Callable[[], Models] | None = None
) -> Recording:
    """The configured drafter at its configured block size, with `width` candidates per state."""
    recorder = make_recorder(settings, models or lazy_models(settings))
    size = recorder.facts(settings.drafter.block_size).block_size
    return recorder.record([r.ids for r in requests], [r.source for r in requests], {size: width})[size]
