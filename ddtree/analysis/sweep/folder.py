"""The recording that a finished sweep was replayed from."""

from collections.abc import Sequence
from pathlib import Path

from ddtree.builders import TreeSpec
from ddtree.errors import DDTreeError
from ddtree.recordings import RecordedAt, Recording, TraceFiles
from ddtree.recordings.earlier import lattices_near
from ddtree.recordings.splits import Markers
from ddtree.recordings.stored import Text

from ..diagnosis import Tally, tally
from ..replay import replay
from .prompt import PromptResult, prompt_files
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

    prompts = [PromptResult.read(file) for file in prompt_files(folder, result.prompts)]
    by_counts = _by_counts(folder, result, [prompt for prompt in prompts if prompt.recorded_at is None])
    files = []
    for index, prompt in enumerate(prompts):
        recorded_at = prompt.recorded_at
        if not recorded_at and prompt.tally and (lattice := by_counts.get(_key(prompt.length, prompt.tally))):
            (source,) = prompt.tally.splits["data set"]
            recorded_at = RecordedAt.of(TraceFiles(source, lattice), folder)
        if not recorded_at:
            raise DDTreeError(f"the recording of prompt {index} of {folder} can't be found; {RECORD_AGAIN}")
        files.append(recorded_at.files(folder, size))
    widths = [each.recorded_width() for each in files]
    if not all(widths):
        raise DDTreeError(f"{files[widths.index(0)].lattice} is missing or out of date; {RECORD_AGAIN}")
    return Recording(files, min(widths), result.drafter.at(size), result.markers)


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
