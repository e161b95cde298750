"""From Hydra's config to a study's typed settings. No `DictConfig` gets past this module."""

from typing import TYPE_CHECKING, Any

from omegaconf import DictConfig, OmegaConf

from .studies import find_study

if TYPE_CHECKING:
    from .settings import Settings


def read_settings(config: DictConfig) -> "Settings":
    """The settings of the study that `config` names."""
    values: Any = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
    return find_study(values.get("study")).settings_class.read(values)
