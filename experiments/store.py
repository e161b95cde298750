"""A run's folder: atomic writes, and the record that stops a resume onto other settings."""

import json
import platform
from collections.abc import Iterator, Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any

from ddtree.errors import DDTreeError
from ddtree.files import atomic, check_format, write_json, write_text
from ddtree.hub import read_json

__all__ = ["atomic", "check_format", "environment", "open_run", "write_json", "write_text"]

RUN_FORMAT = 1


def environment() -> dict[str, str]:
    packages = {name: version(name) for name in ("torch", "transformers")}
    return {"python": platform.python_version(), "platform": platform.platform(), **packages}


def open_run(folder: Path, settings: Mapping[str, Any]) -> None:
    """Start a run in `folder`, or check that the one there has the same `settings`."""
    file, settings = folder / "run.json", json.loads(json.dumps(settings))
    if not file.exists():
        write_json(file, {"format": RUN_FORMAT, "settings": settings, "environment": environment()})
        return
    saved = read_json(file)
    check_format(file, saved.get("format"), RUN_FORMAT)
    if changed := list(_changes(saved["settings"], settings)):
        raise DDTreeError(
            f"{folder} holds a run with other settings ({'; '.join(changed[:4])}); set another hydra.run.dir"
        )


def _changes(old: Any, new: Any, key: str = "") -> Iterator[str]:
    if isinstance(old, dict) and isinstance(new, dict):
        for name in sorted(old.keys() | new.keys()):
            yield from _changes(old.get(name), new.get(name), f"{key}.{name}".lstrip("."))
    elif old != new:
        yield f"{key} was {old!r}, is {new!r}"
