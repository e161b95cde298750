"""The main job by replay: along logged answers, or with `target.backend=vllm`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from statistics import median
from typing import Any

from tqdm import tqdm

from ddtree.analysis.replay import replay
from ddtree.analysis.speeds import PLAIN
from ddtree.analysis.sweep.prompt import Point
from ddtree.builders import TreeSpec
from ddtree.engine import Output
from ddtree.engine.text import output_text
from ddtree.experiments.data import Request
from ddtree.experiments.harness.settings import Settings
from ddtree.experiments.record.models import Models, load_head
from ddtree.experiments.record.recorder import Recorder
from ddtree.experiments.record.recordings import make_recorder
from ddtree.experiments.record.step_times import time_steps
from ddtree.files import write_stored
from ddtree.sampling import SamplingParams

from .rows import ROW_FORMAT, Generation, Outcome, arm_name, row_files
from .summary import Predicted

TIMING_REPEATS = 5


@dataclass(frozen=True)
class Replayer:
    settings: Settings
    requests: Sequence[Request]
    models: Callable[[], Models]
    tokenizer: Any
    folder: Path  # the run's

    @cached_property
    def recorder(self) -> Recorder:
        return make_recorder(self.settings, self.models)

    @property
    def block_end(self) -> int:
        return self.recorder.facts(self.settings.drafter.block_size).depth

    def point(self, arm: str, block_size: int | None = None) -> Point:
        """A null budget is the tree's own, and is not chosen by cost."""
        facts = self.recorder.facts(block_size or self.settings.drafter.block_size)
        spec = TreeSpec("chain", budget=0) if arm == "plain" else self.settings.arm_spec(arm)
        head = load_head(self.settings) if spec.is_adaptive else None
        return Point(spec, facts, spec.builder(facts.depth, head))

    def outcomes(self, trees: Sequence[str], block_size: int | None = None) -> dict[str, Outcome]:
        """With no time or log-probabilities."""
        requests = self.requests
        usual = self.recorder.facts(self.settings.drafter.block_size).block_size
        points = {arm_name(t, block_size, usual): self.point(t, block_size) for t in trees}
        files = {arm: row_files(self.folder, arm, len(requests)) for arm in points}
        todo = [i for i in range(len(requests)) if not all(of_arm[i].exists() for of_arm in files.values())]
        builders = [point.builder for point in points.values()]
        (size,) = {point.facts.block_size for point in points.values()}
        width = max(1, *(builder.width for builder in builders))
        recording = self.recorder.record([requests[index] for index in todo], {size: width})[size]
        for index, trace in zip(tqdm(todo, "replaying"), recording, strict=True):
            request = requests[index]
            tokens = trace.output.tolist()
            params = request.params(self.settings.sampling)
            said = tokens[:-1] if tokens[-1] in (params.stop_token_ids or ()) else tokens
            text = output_text(self.tokenizer, request.ids, said) if self.tokenizer else ""
            reason = _finish_reason(request, params, len(tokens))
            for arm, rounds in zip(points, replay(trace, builders), strict=True):
                output = Output(request.ids, tokens, text, [], rounds.emitted.tolist(), reason)
                write_stored(files[arm][index], Generation.of(arm, index, request, output, None), ROW_FORMAT)
        return {
            tree: Outcome(builder.budget, builder.max_depth, list(map(Generation.read, of_arm)))
            for tree, builder, of_arm in zip(trees, builders, files.values(), strict=True)
        }

    def predict(self, outcomes: Mapping[str, Outcome]) -> dict[str, Predicted]:
        """From vLLM's steps with `batch_size` requests, each at the middle of a typical answer."""
        settings = self.settings
        points = {arm: self.point(arm) for arm in outcomes}
        rows = {arm: outcome.rows for arm, outcome in outcomes.items()}
        context = int(
            median(len(row.prompt_token_ids) + len(row.token_ids) / 2 for row in rows[next(iter(rows))])
        )
        params = self.requests[0].params(settings.sampling)
        load = settings.batch_size, context
        timings = time_steps(
            settings, list(points.values()), [load], params, TIMING_REPEATS, self.folder / "costs"
        )
        if not timings.costs:
            return {}
        ms_by_shape = {cost.shape: cost.ms.value for cost in timings.costs}
        predicted = {}
        for arm, point in points.items():
            ms = ms_by_shape[point.setting.shape if point.builder.budget else PLAIN.shape]
            tokens = sum(len(row.token_ids) for row in rows[arm])
            rounds = sum(len(row.accept_lengths) for row in rows[arm])
            tokens_per_s = 1000 * settings.batch_size * tokens / (rounds * ms)
            predicted[arm] = Predicted(ms, tokens_per_s, *load, str(timings.device))
        return predicted


def _finish_reason(request: Request, params: SamplingParams, tokens: int) -> str:
    """A recording doesn't say why a text ended, so only its length tells."""
    if request.answer is not None:
        return "logged"
    return "length" if tokens == params.max_tokens else "stop"
