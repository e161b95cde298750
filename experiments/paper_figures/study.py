"""Redrawing a folder of results, after copying new ones into it."""

from pathlib import Path
from typing import Any

from ddtree.analysis.report import RESULT_FORMAT
from ddtree.errors import DDTreeError
from ddtree.experiments.harness.schema import OneOrMore, Section
from ddtree.experiments.harness.settings import Settings
from ddtree.experiments.harness.studies import reports
from ddtree.files import check_format, write_json
from ddtree.hub import read_json


class PaperSection(Section):
    folder: str = "paper_figures"
    add: OneOrMore[str] | None = None


class PaperSettings(Settings):
    paper: PaperSection = PaperSection()


def run(settings: PaperSettings, folder: Path) -> None:
    home, added = Path(settings.paper.folder), settings.paper.add or []
    copies: dict[Path, dict[str, Any]] = {}
    for entry in added:
        name, _, source = entry.partition(":")
        if not (source and name.replace("-", "_").isidentifier()):
            raise DDTreeError(f"paper.add takes NAME:RUN_FOLDER with a plain name, not {entry!r}")
        copies |= {home / name / file.name: _read(file) for file in _results(Path(source), "")}
    for file, result in copies.items():
        if "example" in result:  # an output can restate its prompt, and no figure shows this text
            result["example"]["context"] = ""
        write_json(file, result)
    for file in _results(home, "*/"):
        reports()[file.name](_read(file)).write(file.parent, page=False)
        print(f"drew {file}")


def _results(folder: Path, pattern: str) -> list[Path]:
    if found := [file for name in reports() for file in sorted(folder.glob(pattern + name))]:
        return found
    raise DDTreeError(f"{folder / pattern} holds none of {', '.join(reports())}")


def _read(file: Path) -> dict[str, Any]:
    result = read_json(file)
    check_format(file, result.get("format"), RESULT_FORMAT)
    return result
