"""A run's folder: its lock, and its record, run.json, which stops a resume onto other settings."""

import platform
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from pydantic import BaseModel

from ddtree.errors import DDTreeError
from ddtree.files import read_stored, write_json

from .redact import redact
from .saved import CHANGED_DEFAULTS, as_saved, differences, with_defaults, without

RUN_FILE = "run.json"
RUN_FORMAT = 1
MERGED_PREFIX = "merged-"  # of the folder that the shards of a sweep share
NO_HEAD = "unfitted"
LOCK_FILE = ".run.lock"
PACKAGES = ("ddtree", "torch", "transformers", "tokenizers", "triton", "datasets")
# What the studies read back when they resume. A new study keeps such files under results/.
RESUMED_FILES = (
    "results/*/*.json",
    "results/*.json",
    "budget.json",
    "turns/[0-9]*.json",
    "prompts/[0-9]*.json",
    "costs/*-requests-*.json",
    "answers/[0-9]*.safetensors",
    "drafts/[0-9]*.safetensors",
    "checkpoint.safetensors",
    "heads/*.head",
    "[0-9]*/ddtree-*.json",
)
SHOWN_DIFFERENCES = 4


@dataclass(frozen=True)
class RunRecord:
    settings: dict[str, Any]
    revisions: dict[str, str] = field(default_factory=dict)
    environment: dict[str, str] = field(default_factory=dict)
    defaults_version: int = 0  # how many of CHANGED_DEFAULTS had been made when the run began


def environment() -> dict[str, str]:
    found = {"python": platform.python_version(), "platform": platform.platform()}
    for name in PACKAGES:
        try:
            found[name] = version(name)
        except PackageNotFoundError:
            continue
    return found


@contextmanager
def hold_folder(folder: Path) -> Iterator[None]:
    """Keep other runs out of `folder`, and tidy it afterwards. The system frees a killed run's lock."""
    try:
        lock = FileLock(folder / LOCK_FILE).acquire(timeout=0)
    except Timeout:
        raise DDTreeError(f"another run is using {folder}; set another hydra.run.dir") from None
    with lock:
        is_new = not (folder / RUN_FILE).exists()
        try:
            yield
        except Exception:
            if is_new:
                _forget_if_empty(folder)
            raise
        _remove_leftovers(folder)


def read_record(folder: Path) -> RunRecord | None:
    file = folder / RUN_FILE
    if not file.exists():
        return None
    return read_stored(file, RunRecord, RUN_FORMAT, advice="set another hydra.run.dir")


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
    current = RunRecord(
        settings=redact(as_saved(settings, leave_out) | facts),
        revisions=dict(revisions or {}),
        environment=environment(),
        defaults_version=len(CHANGED_DEFAULTS),
    )
    saved = read_record(folder)
    if saved is None:
        # A merged folder's name is a digest of its settings, so it needs no record to vouch for it.
        has_results = any(any(folder.glob(pattern)) for pattern in RESUMED_FILES)
        if has_results and not folder.name.startswith(MERGED_PREFIX):
            raise DDTreeError(f"{folder} holds results but no run.json; set another hydra.run.dir")
        write_json(folder / RUN_FILE, {"format": RUN_FORMAT, **vars(current)})
        return

    # The commits are compared below, so a run whose branch has moved resumes with its own commit pinned.
    pins = [f"{role}.revision" for role in ("target", "drafter") if role in current.revisions]
    earlier_settings = with_defaults(saved.settings, settings, [*leave_out, *pins])
    changes = list(differences(earlier_settings, without(current.settings, pins)))
    earlier = {"head": NO_HEAD} | saved.revisions  # Version 0.1.0 named a head only if there was one.
    for role, now in current.revisions.items():
        if earlier.get(role, now) != now:
            changes.append(f"the {role}'s files changed")
    if changes:
        shown = "; ".join(changes[:SHOWN_DIFFERENCES])
        raise DDTreeError(f"{folder} holds a run with other settings ({shown}); set another hydra.run.dir")


def _remove_leftovers(folder: Path) -> None:
    """Of writes that were killed. Deeper folders may be shared with jobs that are still writing."""
    for pattern in (".*.partial", "*/.*.partial", "results/*/.*.partial"):
        for leftover in folder.glob(pattern):
            leftover.unlink(missing_ok=True)


def _forget_if_empty(folder: Path) -> None:
    """A run that failed before its first result leaves its folder free for other settings."""
    if all(file.name in (RUN_FILE, LOCK_FILE) for file in folder.rglob("*") if file.is_file()):
        (folder / RUN_FILE).unlink(missing_ok=True)
