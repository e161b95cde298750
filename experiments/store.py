"""A run's folder: atomic writes, and the record that stops a resume onto other settings."""

import json
import os
import platform
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

from ddtree.errors import DDTreeError
from ddtree.hub import read_json

RUN_FORMAT = 1


@contextmanager
def atomic(file: Path) -> Iterator[Path]:
    """A path to write to, which replaces `file` only once it is complete."""
    file.parent.mkdir(parents=True, exist_ok=True)
    partial = file.with_name(f".{file.name}.{os.getpid()}.partial")
    try:
        yield partial
        with partial.open("rb+") as written:
            os.fsync(written.fileno())
        partial.replace(file)
    finally:
        partial.unlink(missing_ok=True)


def write_text(file: Path, text: str) -> None:
    with atomic(file) as partial:
        partial.write_text(text, encoding="utf-8")


def write_json(file: Path, content: Any) -> None:
    write_text(file, json.dumps(content, indent=2) + "\n")


def check_format(file: Path, found: Any, newest: int) -> None:
    if not str(found).isdigit() or not 1 <= int(found) <= newest:
        raise DDTreeError(f"{file} has format {found}, and this ddtree reads up to {newest}; upgrade it")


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
