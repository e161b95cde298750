"""Keeping what a run writes as private as what it reads."""

import stat
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ddtree.files import private_files

from .store import RUN_FILE

if TYPE_CHECKING:
    from .settings import Settings

# The keys that name a server's recording, those that name text, and those that name what was made from text.
TRAFFIC_KEYS = ("fit.recording", "train.recording")
TEXT_KEYS = ("data.path", "fit.sources.path", "fit.answers", "train.sources.path")
OTHER_KEYS = ("train.test_sources", "train.init", "runs")


def why_peoples_text(settings: "Settings") -> str | None:
    """Why the run's texts are taken for people's, or None if they pass for public."""
    from ddtree.experiments.data import is_request_log  # It imports torch, which --help must not wait for.

    if settings.data.answers == "logged":
        return "logged answers are people's text"
    if recording := next(_paths(settings, TRAFFIC_KEYS), None):
        return f"{recording} holds people's text"
    for path in _paths(settings, TEXT_KEYS):
        if _is_closed(path):
            return f"not everyone may read {path}"
        if is_request_log(path, settings.data):
            return f"{path} is a log of requests"
    return None


@contextmanager
def as_private_as_its_input(settings: "Settings", folder: Path) -> Iterator[None]:
    """Only its owner can read what a run on private input writes meanwhile, wherever that goes."""
    recordings = Path(settings.recordings.folder).expanduser().resolve()
    inputs = list(_paths(settings, TEXT_KEYS + OTHER_KEYS))
    # A sweep's report quotes its text, and that of a server's recording only counts.
    inputs += [sweep for sweep in _paths(settings, ["recording"]) if (sweep / "sweep.json").exists()]
    closed = (path for path in inputs if _is_closed(path) or _is_shut_in(path, folder.resolve(), recordings))
    reason = why_peoples_text(settings) or next((f"not everyone may read {path}" for path in closed), None)
    if reason:
        print(f"private: {reason}, so only you can read this run's files.")
        print(f"         Its text goes to {folder}, and any tokens that it records to {recordings}")
    with private_files() if reason else nullcontext():
        yield


def _paths(settings: "Settings", keys: Sequence[str]) -> Iterator[Path]:
    """The files and folders that these dotted keys name, where the study has such keys."""
    for key in keys:
        values: list[Any] = [settings]
        for name in key.split("."):
            values = [getattr(value, name, None) for value in values]
            values = [item for value in values for item in (value if isinstance(value, list) else [value])]
        paths = (Path(str(value)).expanduser() for value in values if value is not None)
        yield from filter(Path.exists, paths)


def _is_closed(path: Path) -> bool:
    """Whether some users may not read it. A run's folder is made before the run, so its record counts too."""
    return any(each.exists() and not each.stat().st_mode & stat.S_IROTH for each in (path, path / RUN_FILE))


def _is_shut_in(path: Path, *outputs: Path) -> bool:
    """Whether it lies in a folder that some users may not enter, and that an output lies outside."""
    shut = (above for above in path.resolve().parents if not above.stat().st_mode & stat.S_IXOTH)
    return any(not output.is_relative_to(above) for above in shut for output in outputs)
