"""Redrawing a folder of results, after copying new ones into it."""

from pathlib import Path
from typing import Any

from pydantic import ValidationError

from ddtree.analysis.report import RESULT_FORMAT
from ddtree.analysis.report.style import LOOK, Look, Width
from ddtree.errors import DDTreeError
from ddtree.experiments.harness.schema import OneOrMore, Section
from ddtree.experiments.harness.settings import Settings
from ddtree.experiments.harness.studies import reports
from ddtree.files import check_format, damaged, write_json
from ddtree.hub import read_json

ADD_AGAIN = "add its run again"


class PaperSection(Section):
    folder: str
    add: OneOrMore[str] | None = None
    width: Width | None = None
    titles: bool


class PaperSettings(Settings):
    paper: PaperSection


def run(settings: PaperSettings, folder: Path) -> None:
    home = Path(settings.paper.folder)
    copies: dict[Path, dict[str, Any]] = {}
    for entry in settings.paper.add or []:
        name, _, source = entry.partition(":")
        if not (source and name.replace("-", "_").isidentifier()):
            raise DDTreeError(f"paper.add takes NAME:RUN_FOLDER with a plain name, not {entry!r}")
        copies |= {home / name / file.name: _read(file) for file in _results(Path(source), "")}
    for file, result in copies.items():
        if result.get("example"):  # An output can restate its prompt, and no figure shows this text.
            result["example"]["context"] = ""
        write_json(file, result)
    earlier = LOOK.set(Look(settings.paper.width, settings.paper.titles))
    try:
        for file in _results(home, "*/"):
            reports()[file.name](_read(file)).write(file.parent, page=False)
            print(f"drew {file}")
    except ValidationError as error:
        fault = error.errors()[0]
        raise damaged(file, f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}", ADD_AGAIN) from None
    except KeyError as error:
        raise damaged(file, f"it has no {error}", ADD_AGAIN) from None
    finally:
        LOOK.reset(earlier)


def _results(folder: Path, pattern: str) -> list[Path]:
    if files := [file for name in reports() for file in sorted(folder.glob(pattern + name))]:
        return files
    raise DDTreeError(f"{folder / pattern} holds none of {', '.join(reports())}")


def _read(file: Path) -> dict[str, Any]:
    result = read_json(file)
    check_format(file, result.get("format"), RESULT_FORMAT)
    return result
