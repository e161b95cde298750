"""Recording in two cached stages: the target's continuations, then a drafter's candidates along them."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import mean
from typing import Any, Protocol

import torch
from tqdm import tqdm

from ddtree.errors import DDTreeError
from ddtree.files import read_stored, write_json, write_stored
from ddtree.recordings.facts import DrafterFacts
from ddtree.recordings.stored import TRACE_FORMAT, Recording, Text, TraceFiles, digest
from ddtree.sampling import SamplingParams, continuation_settings

from .backend import Backend, with_seed
from .forecast import Pace


class Recordable(Protocol):
    """A request, as far as recording goes."""

    @property
    def source(self) -> str: ...

    @property
    def ids(self) -> list[int]: ...

    @property
    def answer(self) -> list[int] | None:
        """A logged answer, which takes the place of a continuation."""

    def params(self, run: SamplingParams) -> SamplingParams: ...


@dataclass(frozen=True)
class _Missing:
    """The candidates that one text lacks, by block size."""

    request: Recordable
    text: Path
    files: dict[int, TraceFiles]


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
    ) -> None:
        """`target` and `drafter` identify the models behind `load`, which should cache its result."""
        self.params = params
        self.batch_size = batch_size
        self._load = load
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

    def continue_prompts(self, requests: Sequence[Recordable]) -> list[Path]:
        """The file of each request's `Text`, which is decoded plainly if it isn't there yet."""
        files = [self._text_file(request) for request in requests]
        missing = {file: request for file, request in zip(files, requests, strict=True) if not file.exists()}
        if missing:
            write_json(self.folder / "settings.json", {"format": TRACE_FORMAT, **self._settings})
        for file, request in missing.items():
            if request.answer is not None:
                # Our noise didn't draw it, so it is marked as greedy, and no builder consults the noise.
                Text(torch.tensor(request.ids + request.answer), len(request.ids), 0, 0.0).write(file)
        if unanswered := {file: request for file, request in missing.items() if request.answer is None}:
            self._decode(list(unanswered), list(unanswered.values()))
        return files

    def record(self, requests: Sequence[Recordable], widths: Mapping[int, int]) -> dict[int, Recording]:
        """A recording for each block size in `widths`, with that many candidates per state."""
        facts = {size: self.facts(size) for size in widths}
        if not all(each.replayable for each in facts.values()):
            raise DDTreeError(f"this drafter can't be replayed exactly: {self.facts().description}")
        texts = [self._text_file(request) for request in requests]
        recordings = {}
        missing: dict[Path, _Missing] = {}
        for size, width in widths.items():
            files = [
                TraceFiles(request.source, text, self.drafter_folder / f"block-{size}" / text.name)
                for request, text in zip(requests, texts, strict=True)
            ]
            recordings[size] = Recording(files, width, facts[size])
            for request, own in zip(requests, files, strict=True):
                if own.recorded_width() < width:
                    missing.setdefault(own.text, _Missing(request, own.text, {})).files[size] = own
        if missing:
            self._fill(list(missing.values()), widths)
        return recordings

    def _fill(self, missing: Sequence[_Missing], widths: Mapping[int, int]) -> None:
        """The first texts go ahead, to tell what the others will take."""
        pace = self._fill_first(missing[: self.batch_size], widths)
        if later := missing[1:]:
            to_decode = sum(not own.text.exists() and own.request.answer is None for own in later)
            pace.announce(to_decode, len(later), self.folder)
        self.continue_prompts([own.request for own in later])
        for own in tqdm(later, "candidates", disable=not later):
            self._draft(own, widths)

    def _fill_first(self, batch: Sequence[_Missing], widths: Mapping[int, int]) -> Pace:
        """The texts of a batch, and the candidates of its first."""
        self._load().facts(None)  # Loading the models is not part of the pace.
        to_decode = sum(not own.text.exists() for own in batch)
        start = time.perf_counter()
        self.continue_prompts([own.request for own in batch])
        decoded = time.perf_counter()
        self._draft(batch[0], widths)
        drafted = time.perf_counter()
        tokens = [len(text.tokens) - text.prompt_length for text in (Text.read(own.text) for own in batch)]
        return Pace(
            tokens_per_text=mean(tokens),
            decoding_seconds_per_text=(decoded - start) / max(to_decode, 1),
            drafting_seconds_per_token=(drafted - decoded) / tokens[0],
            bytes_per_token=sum(own.lattice.stat().st_size for own in batch[0].files.values()) / tokens[0],
        )

    def _text_file(self, request: Recordable) -> Path:
        return self.folder / "texts" / f"{self._name(request)}.safetensors"

    def _name(self, request: Recordable) -> str:
        if request.answer is not None:
            return digest([request.ids, "logged", request.answer])
        own = continuation_settings(request.params(self.params))
        return digest(request.ids if own == self._settings["sampling"] else [request.ids, own])

    def _decode(self, files: Sequence[Path], requests: Sequence[Recordable]) -> None:
        params = [with_seed(request.params(self.params)) for request in requests]
        outputs = self._load().continuations([request.ids for request in requests], params)
        for index, output in tqdm(outputs, "continuations", len(requests)):
            prompt, own = requests[index].ids, params[index]
            assert own.seed is not None
            temperature = 0.0 if own.greedy else float(own.temperature)
            Text(torch.tensor(prompt + output.token_ids), len(prompt), own.seed, temperature).write(
                files[index]
            )

    def _draft(self, missing: _Missing, widths: Mapping[int, int]) -> None:
        text = Text.read(missing.text)
        wanted = {size: widths[size] for size in missing.files}
        for size, lattice in self._load().candidates(text.tokens[:-1], text.prompt_length - 1, wanted):
            missing.files[size].write_lattice(lattice, widths[size], text)
