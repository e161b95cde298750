"""Running the main job's arms, live in our engine or by replay, and the row that each request gives."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import Any

from tqdm import tqdm

from ddtree.analysis.points import Point
from ddtree.analysis.replay import replay
from ddtree.builders import Builder, TreeSpec
from ddtree.builders.adaptive import Adaptive
from ddtree.engine import Engine, Output
from ddtree.engine.text import output_text
from ddtree.experiments.data import Request
from ddtree.experiments.harness.settings import Settings
from ddtree.experiments.record.models import Models, load_head
from ddtree.experiments.record.recorder import Recorder
from ddtree.experiments.record.recordings import make_recorder
from ddtree.files import damaged, read_stored, write_stored
from ddtree.recordings import DrafterFacts
from ddtree.sampling import SamplingParams

ROW_FORMAT = 1
NO_TREE = TreeSpec("chain", budget=0)  # plain decoding
WHOLE_PROMPT_TOKENS = 1024  # A logged turn that repeats more of the turn before doesn't store those again.


@dataclass(frozen=True, kw_only=True)
class Generation:
    arm: str
    index: int
    shared_tokens: int = 0  # of the previous row's prompt and output, which come before `prompt_token_ids`
    prompt_token_ids: list[int]
    token_ids: list[int]
    text: str
    logprobs: list[float]
    accept_lengths: list[int]
    finish_reason: str
    stop_reason: str | int | None = None
    top_logprobs: list[dict[int, float]] | None = None
    source: str
    turn: int
    key: str | None = None  # of the prompt's row, by which runs are paired
    seconds: float | None  # None if it was replayed

    @classmethod
    def read(cls, file: Path) -> "Generation":
        row = read_stored(file, cls, ROW_FORMAT)
        if min(row.accept_lengths, default=0) < 1 or sum(row.accept_lengths) != len(row.token_ids):
            raise damaged(file, "its rounds don't add up to its tokens")
        return row


@dataclass(frozen=True)
class Outcome:
    """One arm on all requests."""

    budget: int
    depth: int  # that its trees can reach within the drafter's block
    rows: list[Generation]


@dataclass(frozen=True)
class _ChosenBudget:
    budget: int
    block_size: int | None = None
    adapter: bool = True

    @classmethod
    def of(cls, engine: Engine) -> "_ChosenBudget":
        chosen = engine.speculation
        if not (chosen and isinstance(chosen.builder, Adaptive)):
            return cls(0)
        return cls(engine.budget, chosen.block_size, chosen.builder.head.adapter is not None)


@dataclass(frozen=True)
class Arms:
    """Each row is saved as it ends, and those that are saved already are not run again."""

    settings: Settings
    requests: Sequence[Request]
    models: Callable[[], Models]
    tokenizer: Any
    folder: Path  # the run's

    @property
    def are_live(self) -> bool:
        """Or else they are replayed along logged answers, or along texts that vLLM decodes plainly."""
        return self.settings.data.answers != "logged" and self.settings.target.backend != "vllm"

    @cached_property
    def recorder(self) -> Recorder:
        return make_recorder(self.settings, self.models)

    @cached_property
    def facts(self) -> DrafterFacts | None:
        """Of the drafter, at the run's own block size."""
        if not self.are_live:
            return self.recorder.facts(self.settings.drafter.block_size)
        drafter = self.models().drafter
        return DrafterFacts.of(drafter, self.settings.drafter.block_size) if drafter else None

    def outcomes(self, trees: Sequence[str], block_size: int | None = None) -> dict[str, Outcome]:
        """At the run's own block size a tree is one of its arms, and so is not run a second time."""
        block_end = self.facts.at(block_size).depth if self.facts else 0
        is_other_size = block_size and self.facts and block_size != self.facts.block_size
        arms = {f"{tree}_block{block_size}" if is_other_size else tree: tree for tree in trees}
        builders = self._decode(arms, block_size) if self.are_live else self._replay(arms, block_size)
        outcomes = {}
        for arm, builder in zip(arms, builders, strict=True):
            rows = [Generation.read(self._file(arm, index)) for index in range(len(self.requests))]
            outcomes[arms[arm]] = Outcome(builder.budget, min(builder.max_depth, block_end), rows)
        return outcomes

    def point(self, tree: str, block_size: int | None = None) -> Point:
        """For replay, where a null budget is the tree's own, and is not chosen by cost."""
        facts = self.recorder.facts(block_size or self.settings.drafter.block_size)
        spec = NO_TREE if tree == "plain" else self.settings.arm_spec(tree)
        return Point.of(spec, facts, load_head(self.settings) if spec.is_adaptive else None)

    def _replay(self, arms: Mapping[str, str], block_size: int | None) -> list[Builder]:
        """Its rows have no time or log-probabilities."""
        points = [self.point(tree, block_size) for tree in arms.values()]
        builders = [point.builder for point in points]
        size = points[0].facts.block_size
        width = max(1, *(builder.width for builder in builders))
        todo = sorted({index for arm in arms for index in self._missing(arm)})
        recording = self.recorder.record([self.requests[index] for index in todo], {size: width})[size]
        for index, trace in zip(tqdm(todo, "replaying"), recording, strict=True):
            request = self.requests[index]
            tokens = trace.output.tolist()
            params = request.params(self.settings.sampling)
            said = tokens[:-1] if tokens[-1] in (params.stop_token_ids or ()) else tokens
            text = output_text(self.tokenizer, request.ids, said) if self.tokenizer else ""
            # A recording doesn't say why a text ended, so only its length tells.
            reason = "length" if len(tokens) == params.max_tokens else "stop"
            reason = reason if request.answer is None else "logged"
            for arm, rounds in zip(arms, replay(trace, builders), strict=True):
                self._save(arm, index, Output(request.ids, tokens, text, [], rounds.emitted.tolist(), reason))
        return builders

    def _decode(self, arms: Mapping[str, str], block_size: int | None) -> list[Builder]:
        engines = {arm: self._engine(tree, block_size) for arm, tree in arms.items()}
        indices = range(len(self.requests))
        for engine in engines.values():
            engine.warm_up(*self._inputs(indices))
        batch_size = self.settings.batch_size
        # Arms take turns, so a slow spell hits them alike.
        at_a_time = 1 if batch_size == 1 else 4 * batch_size
        has_row_settings = any(request.sampling for request in self.requests)
        missing = {arm: self._missing(arm) for arm in arms}
        with tqdm(total=sum(map(len, missing.values())), desc="generating") as progress:
            for first, (arm, engine) in product(indices[::at_a_time], engines.items()):
                todo = [index for index in indices[first : first + at_a_time] if index in missing[arm]]
                inputs = self._inputs(todo)
                # A last or resumed batch may be smaller, and a row's own settings may need other stages.
                if todo and (batch_size > 1 or has_row_settings):
                    engine.warm_up(*inputs)
                start = time.perf_counter()
                for number, output in engine.as_completed(*inputs):
                    self._save(arm, todo[number], output, time.perf_counter() - start)
                    progress.update()
                    start = time.perf_counter()
        plain = NO_TREE.builder(1)
        return [engine.speculation.builder if engine.speculation else plain for engine in engines.values()]

    def _engine(self, tree: str, block_size: int | None) -> Engine:
        """A budget that is chosen by timing is saved, so that a resumed run keeps it."""
        if block_size:
            return self.models().engine(tree, block_size=block_size)
        if tree != "adaptive" or self.settings.tree.budget is not None:
            return self.models().engine(tree)
        file = self.folder / "budget.json"
        if not file.exists():
            engine = self.models().engine(tree)
            engine.warm_up(*self._inputs(range(len(self.requests))))
            write_stored(file, _ChosenBudget.of(engine), ROW_FORMAT)
        chosen = read_stored(file, _ChosenBudget, ROW_FORMAT)
        print(f"budget:  {chosen.budget} nodes, the fastest on this device; tree.budget sets another")
        block_size = chosen.block_size or self.settings.drafter.block_size
        return self.models().engine(tree, adapter=chosen.adapter, budget=chosen.budget, block_size=block_size)

    def _inputs(self, indices: Sequence[int]) -> tuple[list[list[int]], list[SamplingParams]]:
        requests = [self.requests[index] for index in indices]
        return [each.ids for each in requests], [each.params(self.settings.sampling) for each in requests]

    def _file(self, arm: str, index: int) -> Path:
        return self.folder / "results" / arm / f"{index:06d}.json"

    def _missing(self, arm: str) -> set[int]:
        return {index for index in range(len(self.requests)) if not self._file(arm, index).exists()}

    def _save(self, arm: str, index: int, output: Output, seconds: float | None = None) -> None:
        request = self.requests[index]
        row = {name: value for name, value in vars(output).items() if name in Generation.__annotations__}
        row |= {"source": request.source, "turn": request.turn, "key": request.key, "seconds": seconds}
        if request.shared > WHOLE_PROMPT_TOKENS:
            row |= {"shared_tokens": request.shared, "prompt_token_ids": request.new_ids}
        write_stored(self._file(arm, index), Generation(arm=arm, index=index, **row), ROW_FORMAT)
