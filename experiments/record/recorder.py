"""Recording in two cached stages: the target's continuations, then a drafter's candidates along them."""

import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import mean
from typing import Any

import torch
from tqdm import tqdm

from ddtree.drafters.recording import Turn
from ddtree.experiments.data import Request
from ddtree.files import read_stored, write_json, write_stored
from ddtree.recordings.facts import DrafterFacts
from ddtree.recordings.stored import TRACE_FORMAT, Recording, Text, TraceFiles, digest
from ddtree.sampling import SamplingParams, continuation_settings
from ddtree.space import disk_shortage, size_text

from .backend import Backend, with_seed


@dataclass(frozen=True)
class _StoredFacts:
    drafter: dict[str, Any]
    facts: DrafterFacts


class Recorder:
    """Fills a folder that runs share. Models are loaded only when something is missing from it."""

    def __init__(
        self,
        folder: Path,
        target: Mapping[str, Any],
        drafter: Mapping[str, Any],
        params: SamplingParams,
        load: Callable[[], Backend],
        batch_size: int = 32,
        model_stop_ids: Sequence[int] = (),
    ) -> None:
        """`target` and `drafter` identify the models behind `load`, which should cache its result."""
        self.params = params
        self.batch_size = batch_size
        self._load = load
        self._model_stop_ids = model_stop_ids
        self._settings = {"target": dict(target), "sampling": continuation_settings(params)}
        self._drafter_identity = dict(drafter)
        self.folder = folder / digest(self._settings)
        self.drafter_folder = self.folder / digest({"drafter": self._drafter_identity})

    def facts(self, block_size: int | None = None) -> DrafterFacts:
        """None is the drafter's own block size."""
        file = self.drafter_folder / f"block-{block_size or 'default'}.json"
        if not file.exists():
            facts = self._load().facts(block_size)
            write_stored(file, _StoredFacts(self._drafter_identity, facts), TRACE_FORMAT)
        return read_stored(file, _StoredFacts, TRACE_FORMAT).facts

    def continue_prompts(self, requests: Sequence[Request]) -> list[Path]:
        """The file of each request's `Text`, which is decoded plainly if it isn't there yet."""
        files = [self._text_file(request) for request in requests]
        # A logged turn's file starts with tokens of the turns before it, so those are written too.
        turns = {id(turn): turn for request in requests for turn in request.turns}.values()
        missing = {file: turn for turn in turns if not (file := self._text_file(turn)).exists()}
        if missing:
            write_json(self.folder / "settings.json", {"format": TRACE_FORMAT, **self._settings})
        for file, turn in missing.items():
            if turn.answer is not None:
                prompt = turn.ids
                # Our noise didn't draw it, so it is marked as greedy, and no builder consults the noise.
                text = Text(torch.tensor(prompt + turn.answer), len(prompt), seed=0, temperature=0.0)
                text.write(file, self._text_file(turn.earlier).name if turn.earlier else "", turn.shared)
        if unanswered := {file: request for file, request in missing.items() if request.answer is None}:
            self._decode(list(unanswered), list(unanswered.values()))
        return files

    def record(self, requests: Sequence[Request], widths: Mapping[int, int]) -> dict[int, Recording]:
        """A recording for each block size in `widths`, with that many candidates per state."""
        facts = {size: self.facts(size) for size in widths}
        texts = [(self._text_file(request), request) for request in requests]
        self.continue_prompts([request for request in requests if request.answer is not None])
        # A conversation is drafted in one go, up to the last turn that lacks something.
        last_turns = {id(each.turns[0]): (text, each) for text, each in texts if self._lacking(text, widths)}
        if missing := dict(last_turns.values()):
            self._begin(missing, widths)
            later = list(missing.values())[1:]
            self.continue_prompts(later)
            for request in tqdm(later, "candidates", disable=not later):
                self._draft(request, widths)
        files = {size: [self._request_files(text, size, each) for text, each in texts] for size in widths}
        return {size: Recording(files[size], widths[size], facts[size]) for size in widths}

    def _begin(self, missing: Mapping[Path, Request], widths: Mapping[int, int]) -> None:
        """Decode one batch and draft along its first text, and say from that what the rest will take."""
        self._load().facts(None)  # Loading the models is not part of the pace.
        batch = list(missing)[: self.batch_size]
        undecoded = {text for text in missing if not text.exists() and missing[text].answer is None}
        start = time.perf_counter()
        self.continue_prompts([missing[text] for text in batch])
        decoded = time.perf_counter()
        written_bytes = self._draft(missing[batch[0]], widths)
        drafting_seconds = time.perf_counter() - decoded
        if len(missing) == 1:
            return

        lengths = [sum(map(self._output_length, missing[text].turns)) for text in batch]
        times_the_first = (len(missing) - 1) * mean(lengths) / lengths[0]
        seconds_per_text = (decoded - start) / max(len(undecoded.intersection(batch)), 1)
        seconds = len(undecoded.difference(batch)) * seconds_per_text + times_the_first * drafting_seconds
        size = times_the_first * written_bytes
        print(
            f"record:  {len(missing) - 1:,} more texts will take about {size_text(size)} and "
            f"{tqdm.format_interval(seconds)}, at {size_text(written_bytes / lengths[0])} a token",
            flush=True,
        )
        if shortage := disk_shortage(self.folder, size):
            warnings.warn(
                f"the recordings may need {shortage}; set recordings.folder to another disk, or record fewer "
                "prompts, tokens or block sizes",
                stacklevel=1,
            )

    def _files(self, text: Path, block_size: int) -> TraceFiles:
        return TraceFiles("", self.drafter_folder / f"block-{block_size}" / text.name)

    def _request_files(self, text: Path, block_size: int, request: Request) -> TraceFiles:
        stop_ids = request.params(self.params).ending_ids(self._model_stop_ids)
        return TraceFiles(request.source, self._files(text, block_size).lattice, stop_ids)

    def _lacking(self, text: Path, widths: Mapping[int, int]) -> dict[int, int]:
        """Those of `widths` that aren't recorded along this text yet."""
        return {size: n for size, n in widths.items() if self._files(text, size).recorded_width() < n}

    def _text_file(self, request: Request) -> Path:
        sampling = continuation_settings(request.params(self.params))
        if request.answer is not None:
            name = request.logged_digest
        else:
            name = digest(request.ids if sampling == self._settings["sampling"] else [request.ids, sampling])
        return self.folder / "texts" / f"{name}.safetensors"

    def _decode(self, files: Sequence[Path], requests: Sequence[Request]) -> None:
        params = [with_seed(request.params(self.params)) for request in requests]
        outputs = self._load().continuations([request.ids for request in requests], params)
        for index, tokens, _ in tqdm(outputs, "continuations", len(requests)):
            prompt, drawn = requests[index].ids, params[index]
            assert drawn.seed is not None
            temperature = 0.0 if drawn.greedy else float(drawn.temperature)
            Text(torch.tensor(prompt + tokens), len(prompt), drawn.seed, temperature).write(files[index])

    def _output_length(self, request: Request) -> int:
        return len(request.answer or Text.read(self._text_file(request)).tokens[len(request.ids) :])

    def _draft(self, last: Request, widths: Mapping[int, int]) -> int:
        """Record the candidates that a request and its earlier turns lack, and return their bytes."""
        files = [self._text_file(request) for request in last.turns]
        turns = []
        read = 0  # tokens of the turn before; its last was not read, since no anchor follows it
        for file, request in zip(files, last.turns, strict=True):
            text = Text.read(file)
            shared = min(request.shared, read, text.prompt_length - 1)
            tokens = text.tokens[shared:-1].clone()  # A view would keep the whole text.
            turns.append(Turn(tokens, text.prompt_length - 1, self._lacking(file, widths), shared))
            read = len(text.tokens) - 1
        written = 0
        for file, by_size in zip(files, self._load().candidates(turns), strict=True):
            for size, lattice in by_size.items():
                self._files(file, size).write_lattice(lattice, widths[size], Text.read(file))
                written += self._files(file, size).lattice.stat().st_size
        return written
