"""Finding a study or its reports, and running it. Nothing is imported before it is asked for.

The study NAME is `run(settings, folder)` in NAME/study.py, under experiments/ or, if it measures ddtree
itself, under experiments/benchmarks/. The annotation of `settings` is the class that declares its keys.
"""

import warnings
from collections.abc import Callable, Mapping
from importlib import import_module
from inspect import signature
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

from ddtree.errors import DDTreeError
from ddtree.serving.offline.launch import stopping_vllm

from .privacy import as_private_as_its_input
from .resume import resumed
from .store import hold_folder

if TYPE_CHECKING:
    from ddtree.analysis.report import Report

    from .settings import Settings

PACKAGE = "ddtree.experiments"
FOLDER = Path(__file__).parents[1]
BENCHMARKS = "benchmarks"

MakeReport = Callable[[Mapping[str, Any]], "Report"]


def study_folders() -> dict[str, Path]:
    """Every study's folder, by its name."""
    files = [*FOLDER.glob("*/study.py"), *FOLDER.glob(f"{BENCHMARKS}/*/study.py")]
    return {file.parent.name: file.parent for file in sorted(files)}


def find_study(name: Any) -> Any:
    """The `run` of the study with this name."""
    folders = study_folders()
    if not isinstance(name, str) or name not in folders:
        raise DDTreeError(f"unknown study {name!r}; choose from {', '.join(folders)}")
    return _import(folders[name] / "study.py").run


def reports() -> dict[str, MakeReport]:
    """The function that makes a result file's report, by the file's name: each report.py's `REPORTS`."""
    makers: dict[str, MakeReport] = {}
    for folder in study_folders().values():
        if (folder / "report.py").exists():
            makers |= getattr(_import(folder / "report.py"), "REPORTS", {})
    return makers


def _import(file: Path) -> ModuleType:
    return import_module(".".join([PACKAGE, *file.relative_to(FOLDER).with_suffix("").parts]))


def read_settings(config: DictConfig) -> "Settings":
    """The settings of the study that `config` names. No `DictConfig` gets past this module."""
    from .settings import Settings  # It imports torch, which `--help` must not wait for.

    values = _resolved(config)
    first_parameter, *_ = signature(find_study(values.get("study")), eval_str=True).parameters.values()
    annotation = first_parameter.annotation
    declares_keys = isinstance(annotation, type) and issubclass(annotation, Settings)
    return (annotation if declares_keys else Settings).read(values)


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
            find_study(settings.study)(settings, folder)


def _resolved(config: DictConfig) -> Any:
    return OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
