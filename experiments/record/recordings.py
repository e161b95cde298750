"""From a run's settings to recordings."""

from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from ddtree.experiments.data import Request
from ddtree.experiments.harness.settings import Settings
from ddtree.hub import CONFIG_FILES, fingerprint, identity, locate
from ddtree.prompts import load_tokenizer
from ddtree.recordings import Recording
from ddtree.target.config import stop_ids
from ddtree.target.load import resolve_device, resolve_dtype

from .models import Models, backend_of, lazy_models
from .recorder import Recorder
from .vllm_backend import vllm_identity


def identify(settings: Settings) -> dict[str, dict[str, Any]]:
    """What tells the target and the drafter from any others, wherever they are kept."""
    name = settings.needed_drafter()
    drafter: dict[str, Any] = {"name": name} if name == "ngram" else identity(name)
    if settings.drafter.min_confidence:
        drafter["min_confidence"] = settings.drafter.min_confidence
    if settings.drafter.shortlist:
        drafter["shortlist.json"] = fingerprint(Path(settings.drafter.shortlist).expanduser())
    if settings.target.backend == "vllm":
        return {"target": vllm_identity(settings) | identity(settings.target.checkpoint), "drafter": drafter}
    dtype = str(resolve_dtype(settings.target.dtype, resolve_device(settings.target.device)))
    return {"target": {"dtype": dtype, **identity(settings.target.checkpoint)}, "drafter": drafter}


def make_recorder(settings: Settings, models: Callable[[], Models]) -> Recorder:
    """`models` is called only if something has to be recorded."""
    names = identify(settings)
    folder = Path(settings.recordings.folder).expanduser()
    batch_size = settings.recordings.batch_size
    backend = cache(lambda: backend_of(settings, models))
    target = settings.target.checkpoint
    ends = stop_ids(locate(target, CONFIG_FILES), load_tokenizer(target))
    return Recorder(folder, names["target"], names["drafter"], settings.sampling, backend, batch_size, ends)


def has_recordings(settings: Settings) -> bool:
    """Whether the target may have been recorded before, going by its config.json. It fetches no weights."""
    config = locate(settings.target.checkpoint, CONFIG_FILES) / "config.json"
    earlier = Path(settings.recordings.folder).expanduser().glob("*/settings.json")
    return config.exists() and any(fingerprint(config).encode() in file.read_bytes() for file in earlier)


def record(
    settings: Settings, requests: Sequence[Request], width: int, models: Callable[[], Models] | None = None
) -> Recording:
    """The configured drafter at its configured block size, with `width` candidates per state."""
    recorder = make_recorder(settings, models or lazy_models(settings))
    size = recorder.facts(settings.drafter.block_size).block_size
    return recorder.record(requests, {size: width})[size]
