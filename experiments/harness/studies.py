"""Finding the studies and their reports. Nothing is imported before it is asked for.

The study NAME is `run(settings, folder)` in NAME/study.py, under experiments/ or, if it measures ddtree
itself, under experiments/benchmarks/. The annotation of `settings` is the class that declares its keys.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib import import_module
from inspect import signature
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from ddtree.errors import DDTreeError

if TYPE_CHECKING:
    from ddtree.analysis.report import Report

    from .settings import Settings

PACKAGE = "ddtree.experiments"
FOLDER = Path(__file__).parents[1]
BENCHMARKS = "benchmarks"

MakeReport = Callable[[Mapping[str, Any]], "Report"]


@dataclass(frozen=True)
class Study:
    run: Callable[[Any, Path], None]
    settings_class: type["Settings"]


def study_folders() -> dict[str, Path]:
    """Every study's folder, by its name."""
    files = [*FOLDER.glob("*/study.py"), *FOLDER.glob(f"{BENCHMARKS}/*/study.py")]
    return {file.parent.name: file.parent for file in sorted(files)}


def find_study(name: Any) -> Study:
    from .settings import Settings  # It imports torch, which `--help` must not wait for.

    folders = study_folders()
    if not isinstance(name, str) or name not in folders:
        raise DDTreeError(f"unknown study {name!r}; choose from {', '.join(folders)}")
    run = _import(folders[name] / "study.py").run
    first_parameter, *_ = signature(run, eval_str=True).parameters.values()
    annotation = first_parameter.annotation
    declares_keys = isinstance(annotation, type) and issubclass(annotation, Settings)
    return Study(run, annotation if declares_keys else Settings)


def reports() -> dict[str, MakeReport]:
    """The function that makes a result file's report, by the file's name: each report.py's `REPORTS`."""
    makers: dict[str, MakeReport] = {}
    for folder in study_folders().values():
        if (folder / "report.py").exists():
            makers |= getattr(_import(folder / "report.py"), "REPORTS", {})
    return makers


def _import(file: Path) -> ModuleType:
    return import_module(".".join([PACKAGE, *file.relative_to(FOLDER).with_suffix("").parts]))
