"""From Hydra's config to a study's typed settings, and its run. No `DictConfig` gets past this module."""

import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hydra.core.hydra_config import HydraConfig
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
    values = _resolved(config)
    return find_study(values.get("study")).settings_class.read(values)


def run_job(config: DictConfig, folder: Path) -> None:
    """Start or resume one of Hydra's jobs."""
    overrides = list(HydraConfig.get().overrides.task)
    settings = read_settings(config)
    for name in settings.model_extra or {}:
        if any(override.startswith((f"+{name}.", f"++{name}.")) for override in overrides):
            warnings.warn(f"{settings.study} reads no {name}.* keys; --cfg job lists the keys", stacklevel=1)
    with hold_folder(folder), stopping_vllm():
        settings = resumed(settings, _resolved(config), overrides, folder)
        with as_private_as_its_input(settings, folder):
            find_study(settings.study).run(settings, folder)


def _resolved(config: DictConfig) -> Any:
    return OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
