"""Redrawing a folder of results, after copying new ones into it."""

from pathlib import Path
from typing import Any

from omegaconf import DictConfig

from ddtree.analysis.report import RESULT_FORMAT
from ddtree.errors import DDTreeError
from ddtree.experiments.harness.setup import plain
from ddtree.experiments.harness.studies import REPORTS, report_of
from ddtree.files import check_format, write_json
from ddtree.hub import read_json


def run(cfg: DictConfig, folder: Path) -> None:
    home, added = Path(cfg.paper.folder), plain(cfg.paper.add) or []
    copies: dict[Path, dict[str, Any]] = {}
    for entry in added if isinstance(added, list) else [added]:
        name, _, source = str(entry).partition(":")
        if not (source and name.replace("-", "_").isidentifier()):
            raise DDTreeError(f"paper.add takes NAME:RUN_FOLDER with a plain name, not {entry!r}")
        copies |= {home / name / file.name: _read(file) for file in _results(Path(source), "")}
    for file, result in copies.items():
        if "example" in result:  # an output can restate its prompt, and no figure shows this text
            result["example"]["context"] = ""
        write_json(file, result)
    for file in _results(home, "*/"):
        report_of(file.name)(_read(file)).write(file.parent, page=False)
        print(f"drew {file}")


def _results(folder: Path, pattern: str) -> list[Path]:
    if found := [file for name in REPORTS for file in sorted(folder.glob(pattern + name))]:
        return found
    raise DDTreeError(f"{folder / pattern} holds none of {', '.join(REPORTS)}")


def _read(file: Path) -> dict[str, Any]:
    result = read_json(file)
    check_format(file, result.get("format"), RESULT_FORMAT)
    return result
