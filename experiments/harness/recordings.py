"""From a Hydra config to recordings."""

from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from omegaconf import DictConfig

from ddtree.analysis.recordings import Recorder, Recording
from ddtree.drafters import Drafter
from ddtree.errors import DDTreeError
from ddtree.hub import fingerprint, locate
from ddtree.target import Target
from ddtree.target.load import resolve_device, resolve_dtype

from .setup import Models, Request, sampling_params

MODEL_FILES = ("config.json", "generation_config.json", "shortlist.json", "model*.safetensors")


def lazy_models(cfg: DictConfig) -> Callable[[], Models]:
    return cache(lambda: Models.load(cfg))


def identify(cfg: DictConfig) -> dict[str, dict[str, Any]]:
    """What tells the target and the drafter from any others, wherever they are kept."""
    if cfg.drafter.path is None:
        raise DDTreeError("this study needs a drafter; set drafter.path")
    dtype = str(resolve_dtype(cfg.target.dtype, resolve_device(cfg.target.device)))
    # The confidence cut changes the candidates.
    cut = {"min_confidence": cfg.drafter.min_confidence} if cfg.drafter.min_confidence else {}
    return {"target": {"dtype": dtype, **_files(cfg.target.path)}, "drafter": _files(cfg.drafter.path) | cut}


def _files(name: str) -> dict[str, str]:
    if name == "ngram":
        return {"name": name}
    folder = locate(name)
    return {file.name: fingerprint(file) for pattern in MODEL_FILES for file in sorted(folder.glob(pattern))}


def make_recorder(cfg: DictConfig, models: Callable[[], Models]) -> Recorder:
    """`models` is called only if something has to be recorded."""

    def load() -> tuple[Target, Drafter]:
        drafter = models().drafter
        assert drafter is not None
        return models().target, drafter

    names, where = identify(cfg), cfg.recordings
    folder = Path(where.folder).expanduser()
    return Recorder(folder, names["target"], names["drafter"], sampling_params(cfg), load, where.batch_size)


def record(
    cfg: DictConfig, requests: Sequence[Request], width: int, models: Callable[[], Models] | None = None
) -> Recording:
    """The configured drafter at its configured block size, with `width` candidates per state."""
    recorder = make_recorder(cfg, models or lazy_models(cfg))
    size = recorder.facts(cfg.drafter.block_size).block_size
    return recorder.record([r.ids for r in requests], [r.source for r in requests], {size: width})[size]
