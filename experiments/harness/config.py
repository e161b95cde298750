"""From Hydra's config to a study's typed settings, and its run. No `DictConfig` gets past this module."""

import warnings
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from ddtree.serving.offline.launch import stopping_vllm

from .privacy import as_private_as_its_input
from .resume import resumed
from .store import hold_folder
from .studies import find_study

if TYPE_CHECKING:
    from .settings import Settings


def read_settings(config: DictConfig) -> "Settings":
    """The settings of the study that `config` names."""
    values: Any = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
    return find_study(values.get("study")).settings_class.read(values)


def run_job(config: DictConfig, folder: Path) -> None:
    """Start or resume one of Hydra's jobs."""
    hydra = HydraConfig.get()
    overrides = list(hydra.overrides.task)
    settings = read_settings(config)
    for name in settings.model_extra or {}:
        if any(override.startswith((f"+{name}.", f"++{name}.")) for override in overrides):
            warnings.warn(f"{settings.study} reads no {name}.* keys; --cfg job lists the keys", stacklevel=1)
    with hold_folder(folder), stopping_vllm():
        settings = resumed(settings, folder, partial(_is_given, overrides), hydra.mode == RunMode.MULTIRUN)
        with as_private_as_its_input(settings, folder):
            find_study(settings.study).run(settings, folder)


def _is_given(overrides: Sequence[str], key: str) -> bool:
    """Whether an override sets `key`, a key inside it, or a group around it, as `tree={budget:4}` does."""
    for override in overrides:
        name, _, value = override.lstrip("+~").partition("=")
        if f"{name}.".startswith(f"{key}.") or (key.startswith(f"{name}.") and value.startswith("{")):
            return True
    return False
