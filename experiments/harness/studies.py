"""Finding the studies and their reports by where they lie. Nothing is imported before it is asked for.

The study NAME is `run(settings, folder)` in experiments/NAME/study.py, and the annotation of its first
parameter is its settings class. One that builds on another is the module NAME.py in that one's folder, and
a small one may be experiments/NAME.py.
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

MakeReport = Callable[[Mapping[str, Any]], "Report"]


@dataclass(frozen=True)
class Study:
    run: Callable[[Any, Path], None]
    settings_class: type["Settings"]


def find_study(name: Any) -> Study:
    if isinstance(name, str) and name.isidentifier():
        for pattern in (f"**/{name}/study.py", f"**/{name}.py"):
            for file in sorted(FOLDER.glob(pattern)):
                if name != "study" and (run := getattr(_import(file), "run", None)):
                    return Study(run, _settings_class(run))
    raise DDTreeError(f"unknown study {name!r}; --help lists the presets")


def _settings_class(run: Callable[..., None]) -> type["Settings"]:
    from .settings import Settings  # It imports torch, which `--help` must not wait for.

    first_parameter, *_ = signature(run, eval_str=True).parameters.values()
    annotation = first_parameter.annotation
    return annotation if isinstance(annotation, type) and issubclass(annotation, Settings) else Settings


def reports() -> dict[str, MakeReport]:
    """By the name of a result file, the function that makes its report.

    A study states its own as `REPORTS`, in a module with `report` in its name.
    """
    found: dict[str, MakeReport] = {}
    for file in sorted(FOLDER.glob("*/**/*report*.py")):
        found |= getattr(_import(file), "REPORTS", {})
    return found


def _import(file: Path) -> ModuleType:
    return import_module(".".join([PACKAGE, *file.relative_to(FOLDER).with_suffix("").parts]))
