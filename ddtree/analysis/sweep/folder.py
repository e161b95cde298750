"""A sweep's folder: each prompt's counts, and the recording that they were replayed from."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ddtree.builders import TreeSpec
from ddtree.builders.adaptive import HEAD_FILE
from ddtree.errors import DDTreeError
from ddtree.files import damaged, read_stored, write_stored
from ddtree.hub import fingerprint, folder_at_hand, locate
from ddtree.recordings import RecordedAt, Recording, TraceFiles
from ddtree.recordings.earlier import lattices_near
from ddtree.recordings.splits import Markers
from ddtree.recordings.stored import Text

from ..acceptance import stacked
from ..diagnosis import Tally, tally
from ..points import Points, Setting
from ..replay import replay
from .example import ExampleRound
from .result import SWEEP_FILE, SweepResult

PROMPT_FORMAT = 1
RECORD_AGAIN = "run the sweep again with the same hydra.run.dir and an empty prompts/ folder"


@dataclass(frozen=True, kw_only=True)
class SweptFiles(TraceFiles):
    conversation: int  # The turns of one are resampled together.


@dataclass(frozen=True, kw_only=True)
class SweepRecording(Recording):
    head: Path | None  # the adaptive tree's in that sweep; None if it was unfitted


@dataclass(frozen=True)
class PromptResult:
    """The content of prompts/INDEX.json."""

    length: int  # of the prompt and output together
    histograms: list[list[int]]  # for each point, item n - 1 counts the rounds that emitted n tokens
    tally: Tally
    example: ExampleRound
    # Version 0.1.0 stored none of the rest.
    recorded_at: RecordedAt | None = None
    output: str | None = None
    key: str | None = None  # of the row, by which runs are paired

    @classmethod
    def read(cls, file: Path) -> "PromptResult":
        return read_stored(file, cls, PROMPT_FORMAT)

    def write(self, file: Path) -> None:
        write_stored(file, self, PROMPT_FORMAT)


def prompt_files(sweep_folder: Path, prompts: int) -> list[Path]:
    return [sweep_folder / "prompts" / f"{index:06d}.json" for index in range(prompts)]


def read_prompts(
    folder: Path, count: int, depths: Mapping[Setting, int]
) -> tuple[list[PromptResult], Points]:
    """The prompts without their outputs' text, and each point's histograms, down to at least its depth."""
    prompts = []
    for file in prompt_files(folder, count):
        prompt = PromptResult.read(file)
        pairs = zip(prompt.histograms, depths, strict=False)
        fit = all(0 < len(counts) <= setting.nodes + 1 for counts, setting in pairs)
        if not fit or len(prompt.histograms) != len(depths):
            raise damaged(file, "its histograms are not those of this sweep's points")
        prompts.append(replace(prompt, output=None))
    by_point = zip(*(prompt.histograms for prompt in prompts), strict=True)
    return prompts, dict(zip(depths, map(stacked, by_point, depths.values()), strict=True))


def read_sweep(folder: Path) -> tuple[SweepResult, list[PromptResult], Points]:
    result = SweepResult.read(folder / SWEEP_FILE)
    depths = {point.setting: len(point.survival) for point in result.points}
    return result, *read_prompts(folder, result.prompts, depths)


def sweep_recording(folder: Path, block_size: int | None) -> SweepRecording:
    """None is the block size that the sweep diagnosed."""
    result, prompts, _ = read_sweep(folder)
    size = result.drafter.block_size if block_size is None else block_size
    sizes = sorted({setting.block_size or 0 for setting in (result.diagnosed, *result.points)})
    if size not in sizes:
        raise DDTreeError(f"{folder} was recorded at block sizes {sizes}, not at {size!r}")

    by_counts = _by_counts(folder, result, [prompt for prompt in prompts if prompt.recorded_at is None])
    files = []
    for index, prompt in enumerate(prompts):
        recorded_at = prompt.recorded_at
        if not recorded_at and (lattice := by_counts.get(_key(prompt.length, prompt.tally))):
            (source,) = prompt.tally.splits["data set"]
            recorded_at = RecordedAt.of(TraceFiles(source, lattice), folder)
        if not recorded_at:
            raise DDTreeError(f"the recording of prompt {index} of {folder} can't be found; {RECORD_AGAIN}")
        stored = recorded_at.files(folder, size)
        conversation = result.conversations[index] if result.conversations else index
        files.append(SweptFiles(**vars(stored), conversation=conversation))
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
