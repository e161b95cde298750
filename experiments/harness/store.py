"""A run's folder: its lock, and its record, run.json, which stops a resume onto other settings."""

import hashlib
import platform
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from pydantic import BaseModel

from ddtree.errors import DDTreeError
from ddtree.files import read_stored, write_stored

from .redact import redact
from .saved import FREE_KEYS, as_saved, completed, differences, without

RUN_FILE = "run.json"
RUN_FORMAT = 1
MERGED_PREFIX = "merged-"  # of the folder that the shards of a sweep share
PER_SHARD_KEYS = ("sweep.shard", "target.device", "recordings")  # The shards of a sweep may differ in these.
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
)
SHOWN_DIFFERENCES = 4
# The keys that choose a file which `revisions` knows by its content, so a run may resume with another name
# for it: the commit of a branch that has moved, or a copy of a head.
NAMING_KEYS = {"target": "target.revision", "drafter": "drafter.revision", "head": "drafter.head"}


@dataclass(frozen=True)
class RunRecord:
    settings: dict[str, Any]
    revisions: dict[str, str] = field(default_factory=dict)
    environment: dict[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, settings: BaseModel, revisions: Mapping[str, str], facts: Mapping[str, str]) -> "RunRecord":
        return cls(redact(as_saved(settings) | dict(facts)), dict(revisions), environment())


def environment() -> dict[str, str]:
    """The platform, and the versions of Python and of those PACKAGES that are installed."""
    versions = {"python": platform.python_version(), "platform": platform.platform()}
    for name in PACKAGES:
        with suppress(PackageNotFoundError):
            versions[name] = version(name)
    return versions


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
    record = read_stored(file, RunRecord, RUN_FORMAT, advice="set another hydra.run.dir")
    # Up to 0.2.0, whose trees had no options, a sweep's null budget stood for 64 nodes.
    tree = record.settings.get("tree", {})
    is_earlier_sweep = record.settings.get("study") == "sweep" and "options" not in tree
    if (
        is_earlier_sweep
        and tree.get("budget") is None
        and tree.get("name") not in ("plain", "chain", "fixed")
    ):
        tree["budget"] = 64
    return record


def refuse_other_results(folder: Path, result_file: str) -> None:
    """For a study that keeps no run.json: it may replace its own results, and no other study's."""
    has_other_report = (folder / "report.html").exists() and not (folder / result_file).exists()
    is_recording = (folder / "requests.log").exists()  # It has a server.json of another kind.
    if has_other_report or is_recording or (folder / RUN_FILE).exists():
        raise DDTreeError(
            f"{folder} holds other results, which this would replace; set another hydra.run.dir"
        )


def open_run(
    folder: Path, settings: BaseModel, revisions: Mapping[str, str] | None = None, **facts: str
) -> None:
    """Start a run in `folder`, or check that the one there has the same settings and checkpoints.

    `facts`, such as a digest of the prompts, count as settings.
    """
    current = RunRecord.of(settings, revisions or {}, facts)
    saved = read_record(folder)
    if saved is None:
        _begin(folder, current)
    elif changes := _changes(saved, current, settings):
        shown = "; ".join(changes[:SHOWN_DIFFERENCES])
        raise DDTreeError(f"{folder} holds a run with other settings ({shown}); set another hydra.run.dir")


def open_merged(parent: Path, settings: BaseModel, revisions: Mapping[str, str], **facts: str) -> Path:
    """The folder in `parent` that this shard of a sweep shares with the others. The first one makes it."""
    current = RunRecord.of(settings, revisions, facts)
    with FileLock(parent / ".merge.lock"):
        for folder in sorted(parent.glob(f"{MERGED_PREFIX}*/")):
            saved = read_record(folder)
            if saved and not _changes(saved, current, settings, PER_SHARD_KEYS):
                return folder
        shared = replace(current, settings=without(current.settings, PER_SHARD_KEYS))
        name = hashlib.sha256(repr((shared.settings, shared.revisions)).encode()).hexdigest()[:8]
        folder = parent / f"{MERGED_PREFIX}{name}"
        _begin(folder, shared)
    return folder


def _begin(folder: Path, record: RunRecord) -> None:
    if any(any(folder.glob(pattern)) for pattern in RESUMED_FILES):
        raise DDTreeError(f"{folder} holds results but no run.json; set another hydra.run.dir")
    write_stored(folder / RUN_FILE, record, RUN_FORMAT)


def _changes(
    saved: RunRecord, current: RunRecord, settings: BaseModel, may_differ: Sequence[str] = ()
) -> list[str]:
    """What keeps the `saved` run from going on as `current`, whose `settings` these are."""
    naming_keys = [key for role, key in NAMING_KEYS.items() if role in current.revisions]
    ignored = [*may_differ, *FREE_KEYS, *naming_keys]
    earlier_settings = without(completed(saved.settings, settings), ignored)
    changes = list(differences(earlier_settings, without(current.settings, ignored)))
    earlier = {"head": NO_HEAD} | saved.revisions  # Version 0.1.0 named a head only if there was one.
    changed_roles = [role for role, now in current.revisions.items() if earlier.get(role, now) != now]
    return changes + [f"the {role}'s files changed" for role in changed_roles]


def _remove_leftovers(folder: Path) -> None:
    """Delete what killed writes left. Deeper folders may be shared with jobs that are still writing."""
    for pattern in (".*.partial", "*/.*.partial", "results/*/.*.partial"):
        for leftover in folder.glob(pattern):
            leftover.unlink(missing_ok=True)


def _forget_if_empty(folder: Path) -> None:
    """A run that failed before its first result leaves its folder free for other settings."""
    if all(file.name in (RUN_FILE, LOCK_FILE) for file in folder.rglob("*") if file.is_file()):
        (folder / RUN_FILE).unlink(missing_ok=True)
