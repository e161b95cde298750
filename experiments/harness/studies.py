"""Finding a study, or the report of a result, by name. Nothing is imported before it is asked for."""

from collections.abc import Callable, Mapping
from pathlib import Path
from pkgutil import resolve_name
from types import ModuleType
from typing import TYPE_CHECKING, Any

from ddtree.errors import DDTreeError

if TYPE_CHECKING:
    from ddtree.analysis.report import Report

PACKAGE = "ddtree.experiments"
FOLDER = Path(__file__).parents[1]
# These check a sweep, and so live in its folder.
INSIDE_SWEEP = ("recommendation_check", "replay_benchmark")
REPORTS = {
    "summary.json": "compare.report:compare_report",
    "sweep.json": "sweep.report:sweep_report",
    "server.json": "server_depth.report:server_report",
    "replay_benchmark.json": "sweep.check_reports:benchmark_report",
    "recommendation_check.json": "sweep.check_reports:check_report",
    "ablation.json": "ablation.report:ablation_report",
    "speed.json": "speed.report:speed_report",
}


def find_study(name: str) -> ModuleType:
    """The module with the study's `run`."""
    if name in INSIDE_SWEEP:
        return resolve_name(f"{PACKAGE}.sweep.{name}")
    if not (str(name).isidentifier() and (FOLDER / name / "study.py").exists()):
        raise DDTreeError(f"unknown study {name!r}; --help lists the presets")
    return resolve_name(f"{PACKAGE}.{name}")


def report_of(file_name: str) -> Callable[[Mapping[str, Any]], "Report"]:
    return resolve_name(f"{PACKAGE}.{REPORTS[file_name]}")
