"""A run's record, run.json, which stops a resume onto other settings."""

import platform
import secrets
from collections.abc import Iterator, Mapping, Sequence
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from ddtree.errors import DDTreeError
from ddtree.files import check_format, write_json
from ddtree.hub import read_json

from .redact import redact
from .saved import as_saved, with_defaults

RUN_FORMAT = 1
PACKAGES = ("ddtree", "torch", "transformers", "tokenizers", "triton", "datasets")


def environment() -> dict[str, str]:
    found = {"python": platform.python_version(), "platform": platform.platform()}
    for name in PACKAGES:
        try:
            found[name] = version(name)
        except PackageNotFoundError:
            continue
    return found


def open_run(
    folder: Path,
    settings: BaseModel,
    revisions: Mapping[str, str] | None = None,
    leave_out: Sequence[str] = (),
    **facts: str,
) -> None:
    """Start a run in `folder`, or check that the one there has the same settings and checkpoints.

    The dotted keys `leave_out` may differ. `facts`, such as a digest of the prompts, count as settings.
    """
    current, revisions = redact(as_saved(settings, leave_out) | facts), dict(revisions or {})
    saved = _read(folder)
    if saved is None:
        if any(folder.glob("results/*/*.json")):
            raise DDTreeError(f"{folder} holds results but no run.json; set another hydra.run.dir")
        record = {"settings": current, "revisions": revisions, "environment": environment()}
        write_json(folder / "run.json", {"format": RUN_FORMAT, **record})
        return
    changed = list(_changes(with_defaults(saved["settings"], settings, leave_out), current))
    for role, old in saved.get("revisions", {}).items():
        if revisions.get(role, old) != old:
            changed.append(f"the {role}'s files changed")
    if changed:
        raise DDTreeError(
            f"{folder} holds a run with other settings ({'; '.join(changed[:4])}); set another hydra.run.dir"
        )


def remove_leftovers(folder: Path) -> None:
    """Of writes that were killed. Deeper folders may be shared with jobs that are still writing."""
    for pattern in (".*.partial", "*/.*.partial", "results/*/.*.partial"):
        for leftover in folder.glob(pattern):
            leftover.unlink(missing_ok=True)


def run_seed(folder: Path) -> int:
    """The seed of the run in `folder`, or a new one if there is no run yet."""
    saved = _read(folder)
    seed = saved and saved["settings"].get("sampling", {}).get("seed")
    return seed if isinstance(seed, int) else secrets.randbits(31)


def forget_if_empty(folder: Path) -> None:
    """A run that failed before its first result leaves its folder free for other settings."""
    if all(file.name == "run.json" for file in folder.rglob("*") if file.is_file()):
        (folder / "run.json").unlink(missing_ok=True)


def _read(folder: Path) -> dict[str, Any] | None:
    file = folder / "run.json"
    if not file.exists():
        return None
    saved = read_json(file)
    if not isinstance(saved.get("settings"), dict):
        raise DDTreeError(f"{file} is not the record of a ddtree run; set another hydra.run.dir")
    check_format(file, saved.get("format"), RUN_FORMAT)
    return saved


def _changes(old: Any, new: Any, key: str = "") -> Iterator[str]:
    if isinstance(old, dict) and isinstance(new, dict):
        for name in sorted(old.keys() | new.keys()):
            yield from _changes(old.get(name), new.get(name), f"{key}.{name}".lstrip("."))
    elif old != new:
        yield f"{key} was {old!r}, is {new!r}"
