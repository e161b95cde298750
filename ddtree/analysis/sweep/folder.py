"""A finished sweep's folder, read back: its counts, and the recording that it was replayed from."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ddtree.builders import TreeSpec
from ddtree.builders.adaptive import HEAD_FILE
from ddtree.errors import DDTreeError
from ddtree.files import read_stored
from ddtree.hub import fingerprint, folder_at_hand, locate
from ddtree.recordings import RecordedAt, Recording, TraceFiles
from ddtree.recordings.earlier import lattices_near
from ddtree.recordings.splits import Markers
from ddtree.recordings.stored import Text

from ..acceptance import stacked
from ..diagnosis import Tally, tally
from ..replay import replay
from ..speeds import Points
from .prompt import PromptResult, read_prompts
from .result import SWEEP_FILE, SweepResult

RECORD_AGAIN = "run the sweep again with the same hydra.run.dir and an empty prompts/ folder"


@dataclass(frozen=True)
class SweptFiles(TraceFiles):
    conversation: int  # The turns of one are resampled together.


@dataclass(frozen=True, kw_only=True)
class SweepRecording(Recording):
    head: Path | None  # the adaptive tree's in that sweep; None if it was unfitted


def read_sweep(folder: Path) -> tuple[SweepResult, list[PromptResult], Points]:
    result = SweepResult.read(folder / SWEEP_FILE)
    prompts = read_prompts(folder, result.prompts, result.points, has_tallies=result.method == "replay")
    points = {
        point.setting: stacked([prompt.histograms[index] for prompt in prompts], len(point.survival))
        for index, point in enumerate(result.points)
    }
    return result, prompts, points


def sweep_recording(folder: Path, block_size: int | None) -> SweepRecording:
    """None is the block size that the sweep diagnosed."""
    result, prompts, _ = read_sweep(folder)
    if result.method != "replay":
        raise DDTreeError(f"the drafter of {folder} can't be replayed, so that sweep recorded nothing")
    size = result.drafter.block_size if block_size is None else block_size
    sizes = sorted({setting.block_size or 0 for setting in (result.diagnosed, *result.points)})
    if size not in sizes:
        raise DDTreeError(f"{folder} was recorded at block sizes {sizes}, not at {size!r}")

    by_counts = _by_counts(folder, result, [prompt for prompt in prompts if prompt.recorded_at is None])
    files = []
    for index, prompt in enumerate(prompts):
        recorded_at = prompt.recorded_at
        if not recorded_at and prompt.tally and (lattice := by_counts.get(_key(prompt.length, prompt.tally))):
            (source,) = prompt.tally.splits["data set"]
            recorded_at = RecordedAt.of(TraceFiles(source, lattice), folder)
        if not recorded_at:
            raise DDTreeError(f"the recording of prompt {index} of {folder} can't be found; {RECORD_AGAIN}")
        stored = recorded_at.files(folder, size)
        conversation = result.conversations[index] if result.conversations else index
        files.append(SweptFiles(stored.source, stored.lattice, conversation))
    widths = [each.recorded_width() for each in files]
    if not all(widths):
        raise DDTreeError(f"{files[widths.index(0)].lattice} is missing or out of date; {RECORD_AGAIN}")
    return SweepRecording(files, min(widths), result.drafter.at(size), result.markers, head=_head(folder))


@dataclass(frozen=True)
class _Began:
    """What is needed of a sweep's run.json."""

    settings: dict[str, Any]
    revisions: dict[str, str]


def _head(folder: Path) -> Path | None:
    """The sweep's copy of its head. Earlier releases kept none, so the original serves if it is unchanged."""
    copy = folder / HEAD_FILE
    if copy.exists():
        return copy
    record = folder / "run.json"
    run = read_stored(record, _Began, 1) if record.exists() else _Began({}, {})
    used = run.revisions.get("head", "unfitted")
    if used == "unfitted":
        return None
    drafter = run.settings["drafter"]
    path = drafter["path"]
    home = locate(path) if path.startswith("shipped:") else folder_at_hand(path, drafter.get("revision"))
    original = Path(drafter.get("head") or (home or folder) / HEAD_FILE).expanduser()
    return original if original.is_file() and fingerprint(original) == used else copy


def _by_counts(folder: Path, result: SweepResult, prompts: Sequence[PromptResult]) -> dict[object, Path]:
    """Files of candidates by the counts that they give, for prompts that don't note where theirs are."""
    lengths = {prompt.length for prompt in prompts}
    chain = TreeSpec("chain").builder(result.drafter.depth)
    lattices = {}
    for lattice in lattices_near(folder, result.sampling, result.drafter.block_size) if prompts else ():
        files = TraceFiles("", lattice)
        if files.recorded_width() and len(Text.read(files.text).tokens) in lengths:
            trace = files.read(width=1)
            counts = tally(trace, chain, replay(trace, [chain])[0], 0, Markers())
            lattices[_key(len(trace.tokens), counts)] = lattice
    return lattices


def _key(length: int, counts: Tally) -> object:
    """The counts that depend on the text and the drafter, and not on the tree or the width."""
    return length, counts.tokens, counts.stated[0], *counts.first_right
