"""Recording in two cached stages: the target's continuations, then a drafter's candidates along them."""

import secrets
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor
from tqdm import tqdm

from ddtree.drafters import Drafter
from ddtree.drafters.recording import candidates_along
from ddtree.engine import Engine
from ddtree.errors import DDTreeError
from ddtree.files import read_stored, write_json, write_stored
from ddtree.sampling import SamplingParams, continuation_settings
from ddtree.target import Target
from ddtree.tree import Lattice

from .facts import DrafterFacts
from .stored import TRACE_FORMAT, Recording, Text, TraceFiles, digest

CHUNK = 256  # tokens in one pass of the target
KEPT_TAPS = 2048  # The target reads a longer text again for each block size, so that memory stays flat.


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


class Loaded(Protocol):
    @property
    def target(self) -> Target: ...

    @property
    def drafter(self) -> Drafter | None: ...

    @property
    def tokenizer(self) -> Any: ...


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
        load: Callable[[], Loaded],
        batch_size: int = 32,
    ) -> None:
        """`target` and `drafter` identify the models that `load` returns, which should cache them."""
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
            facts = DrafterFacts.of(self._drafter(), block_size)
            write_stored(file, _StoredFacts(self._drafter_identity, facts), TRACE_FORMAT)
        return read_stored(file, _StoredFacts, TRACE_FORMAT).facts

    def continue_prompts(self, requests: Sequence[Recordable]) -> list[Path]:
        """The file of each request's `Text`, which is decoded plainly if it isn't there yet."""
        files = [self.folder / "texts" / f"{self._name(request)}.safetensors" for request in requests]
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
        texts = self.continue_prompts(requests)
        recordings = {}
        missing: dict[Path, dict[int, TraceFiles]] = {}
        for size, width in widths.items():
            files = [
                TraceFiles(request.source, text, self.drafter_folder / f"block-{size}" / text.name)
                for request, text in zip(requests, texts, strict=True)
            ]
            recordings[size] = Recording(files, width, facts[size])
            for own in files:
                if own.recorded_width() < width:
                    missing.setdefault(own.text, {})[size] = own
        for text, wanted in tqdm(missing.items(), "candidates", disable=not missing):
            self._draft(Text.read(text), wanted, widths)
        return recordings

    def _drafter(self) -> Drafter:
        drafter = self._load().drafter
        assert drafter is not None
        return drafter

    def _name(self, request: Recordable) -> str:
        if request.answer is not None:
            return digest([request.ids, "logged", request.answer])
        own = continuation_settings(request.params(self.params))
        return digest(request.ids if own == self._settings["sampling"] else [request.ids, own])

    def _decode(self, files: Sequence[Path], requests: Sequence[Recordable]) -> None:
        models = self._load()
        engine = Engine(models.target, models.tokenizer, batch_size=self.batch_size)
        asked = [request.params(self.params) for request in requests]
        seeds = [secrets.randbits(63) if own.seed is None else own.seed for own in asked]
        params = [replace(own, seed=seed) for own, seed in zip(asked, seeds, strict=True)]
        outputs = engine.as_completed([request.ids for request in requests], params)
        for index, output in tqdm(outputs, "continuations", len(requests)):
            tokens = torch.tensor(output.prompt_token_ids + output.token_ids)
            temperature = 0.0 if params[index].greedy else float(params[index].temperature)
            Text(tokens, len(output.prompt_token_ids), seeds[index], temperature).write(files[index])

    @torch.inference_mode()
    def _draft(self, text: Text, files: Mapping[int, TraceFiles], widths: Mapping[int, int]) -> None:
        """Each block size is its own pass of the drafter."""
        target = self._load().target
        drafter = self._drafter()
        tokens = text.tokens[:-1].to(target.device)
        is_short = len(tokens) <= KEPT_TAPS
        kept = list(_taps(target, tokens, drafter.taps)) if is_short else []
        for size, own in files.items():
            taps = kept if is_short else _taps(target, tokens, drafter.taps)
            parts = candidates_along(drafter, tokens, taps, text.prompt_length - 1, size, widths[size])
            own.write_lattice(_joined_on_cpu(parts), widths[size], text)


def _taps(target: Target, tokens: Tensor, layers: tuple[int, ...]) -> Iterator[Tensor]:
    """The output of the target's `layers` along tokens [S], in chunks [n, width] that are made on demand."""
    if layers:
        cache = target.new_cache(1, len(tokens))
        for start in range(0, len(tokens), CHUNK):
            yield target.prefill(tokens[None, start : start + CHUNK], cache, start, layers).taps[0]


def _joined_on_cpu(parts: Iterable[Lattice]) -> Lattice:
    columns: dict[str, list[Tensor]] = {}
    for part in parts:
        for name, column in vars(part).items():
            if column is not None:
                columns.setdefault(name, []).append(column.cpu())
    return Lattice(**{name: torch.cat(pieces) for name, pieces in columns.items()})
