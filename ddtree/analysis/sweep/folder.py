"""The recording that a finished sweep was replayed from."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ddtree.builders import TreeSpec
from ddtree.errors import DDTreeError
from ddtree.files import read_stored
from ddtree.recordings import Recording, TraceFiles
from ddtree.recordings.splits import Markers
from ddtree.recordings.stored import TRACE_FORMAT, Text

from ..diagnosis import Tally, tally
from ..replay import replay
from .prompt import PromptResult, RecordedAt, prompt_files
from .result import SweepResult

RECORD_AGAIN = "run the sweep again with the same hydra.run.dir and an empty prompts/ folder"


def sweep_recording(folder: Path, block_size: int | None) -> Recording:
    """None is the block size that the sweep diagnosed."""
    result = SweepResult.read(folder)
    if result.method != "replay":
        raise DDTreeError(f"the drafter of {folder} can't be replayed, so that sweep recorded nothing")
    size = result.drafter.block_size if block_size is None else block_size
    sizes = sorted({setting.block_size or 0 for setting in (result.diagnosed, *result.points)})
    if size not in sizes:
        raise DDTreeError(f"{folder} was recorded at block sizes {sizes}, not at {size!r}")

    places = []
    unplaced = {}
    for index, file in enumerate(prompt_files(folder, result.prompts)):
        prompt = PromptResult.read(file)
        places.append(prompt.recorded_at)
        if prompt.recorded_at is None:
            unplaced[index] = prompt
    found = _search(folder, result, unplaced) if unplaced else {}
    files = [(place or found[index]).files(folder, size) for index, place in enumerate(places)]
    widths = [own.recorded_width() for own in files]
    if not all(widths):
        raise DDTreeError(f"{files[widths.index(0)].lattice} is missing or out of date; {RECORD_AGAIN}")
    return Recording(files, min(widths), result.drafter.at(size), result.markers)


@dataclass(frozen=True)
class _Run:
    settings: dict[str, Any]


@dataclass(frozen=True)
class _Continuations:
    sampling: dict[str, Any]


def _search(folder: Path, result: SweepResult, prompts: Mapping[int, PromptResult]) -> dict[int, RecordedAt]:
    """Version 0.1.0 didn't note where its traces are, so they are known by the counts that they gave."""
    lengths = {prompt.length for prompt in prompts.values()}
    chain = TreeSpec("chain").builder(result.drafter.depth)
    by_counts = {}
    for files in _candidates(folder, result):
        if files.recorded_width() and len(Text.read(files.text).tokens) in lengths:
            trace = files.read(width=1)
            counts = tally(trace, chain, replay(trace, [chain])[0], 0, Markers())
            by_counts[_signature(len(trace.tokens), counts)] = files

    found = {}
    for index, prompt in prompts.items():
        if prompt.tally is None or not (own := by_counts.get(_signature(prompt.length, prompt.tally))):
            raise DDTreeError(f"the recording of prompt {index} of {folder} can't be found; {RECORD_AGAIN}")
        (source,) = prompt.tally.splits["data set"]
        found[index] = RecordedAt.of(TraceFiles(source, own.text, own.lattice), folder)
    return found


def _signature(length: int, counts: Tally) -> tuple[float, ...]:
    """What depends on the text and the drafter, and not on the tree or the width."""
    return length, counts.tokens, counts.stated[0], *counts.first_right


def _candidates(folder: Path, result: SweepResult) -> Iterator[TraceFiles]:
    """All traces with the sweep's sampling and block size, in the folders that its runs name."""
    folder = folder.resolve()
    runs = folder.parent.glob("*/run.json") if folder.name.startswith("merged-") else folder.glob("run.json")
    named = [read_stored(run, _Run, 1).settings.get("recordings") for run in runs]
    paths = {Path(recordings["folder"]).expanduser() for recordings in named if recordings}
    # A relative path was relative to where the sweep was started, which is usually above its folder.
    roots = {start / path for path in paths for start in (Path.cwd(), folder, *folder.parents)}
    for settings in sorted(file for root in roots for file in root.glob("*/settings.json")):
        if read_stored(settings, _Continuations, TRACE_FORMAT).sampling == result.sampling:
            for lattice in sorted(settings.parent.glob(f"*/block-{result.drafter.block_size}/*.safetensors")):
                yield TraceFiles("", settings.parent / "texts" / lattice.name, lattice)
