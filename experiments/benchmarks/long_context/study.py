"""`+experiment=long_context`: recorded answers, replayed as if they ended much longer requests.

Only the builder sees the longer text. The drafter's candidates are those of the short request, so any target
will do, whatever its own length limit.
"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from ddtree.analysis.replay import replay
from ddtree.analysis.report import RESULT_FORMAT
from ddtree.analysis.statistics import Bootstrap, Estimate
from ddtree.builders import Builder, TreeSpec
from ddtree.builders.adaptive.builder import LATTICE_WIDTH
from ddtree.errors import DDTreeError
from ddtree.experiments.harness.schema import Count, Section
from ddtree.experiments.harness.settings import Settings
from ddtree.experiments.harness.setup import start_run
from ddtree.experiments.record.models import lazy_models, load_head
from ddtree.experiments.record.recordings import record
from ddtree.files import write_json
from ddtree.kernels.backend import TORCH
from ddtree.recordings import Trace

from .report import long_context_report

SNIPPET = 12  # tokens
TIMED_ANCHORS = 8  # of each answer


class LongContextSection(Section):
    budgets: list[Count] = Field(default=[7, 16, 64], min_length=1)
    distances: list[Count] = Field(default=[500, 30_000], min_length=2, max_length=2)
    contexts: list[Count] = Field(default=[2048, 131_072], min_length=2, max_length=2)
    repeats: Count = 5


class LongContextSettings(Settings):
    long_context: LongContextSection = LongContextSection()


def run(settings: LongContextSettings, folder: Path) -> None:
    study = settings.long_context
    models = lazy_models(settings)
    traces = list(record(settings, start_run(settings, folder, models), LATTICE_WIDTH, models))
    if len(traces) < 2:
        raise DDTreeError("this study needs two prompts or more, since each is padded with the others' text")
    if (longest := max(len(trace.tokens) for trace in traces)) > min(*study.distances, *study.contexts):
        raise DDTreeError(
            f"long_context.distances and .contexts must hold the longest text, of {longest} tokens"
        )

    head = load_head(settings)
    rows = []
    for budget in study.budgets:
        builder = TreeSpec("adaptive", budget).builder(traces[0].lattice.tokens.shape[1], head)
        rows.append(
            {"budget": budget} | _acceptance(traces, builder, study) | _build_times(traces, builder, study)
        )
    result = {"format": RESULT_FORMAT, "prompts": len(traces), **study.model_dump(mode="json"), "rows": rows}
    write_json(folder / "long_context.json", result)
    report = long_context_report(result)
    report.write(folder)
    print(f"\n{report.text()}\n\nResults are in {folder}")


def lengthened(traces: Sequence[Trace], index: int, context: int, distance: int | None = None) -> Trace:
    """One trace with `context` tokens before its answer, and a copy of that answer `distance` back.

    The padding is snippets of the other texts, which match the answer's common phrases as real text does.
    """
    trace = traces[index]
    others = torch.cat([other.tokens for place, other in enumerate(traces) if place != index])
    starts = torch.randint(
        len(others), (context // SNIPPET + 1, 1), generator=torch.Generator().manual_seed(index)
    )
    padding = others[(starts + torch.arange(SNIPPET)) % len(others)].flatten()
    tokens: Tensor = torch.cat([padding[: context - trace.prompt_length], trace.tokens])
    if distance is not None:
        tokens[context - distance :][: len(trace.output)] = trace.output
    return replace(trace, tokens=tokens, prompt_length=context)


def _acceptance(traces: Sequence[Trace], builder: Builder, study: LongContextSection) -> dict[str, Any]:
    context = max(study.distances) + max(len(trace.tokens) for trace in traces)
    bootstrap = Bootstrap(len(traces))
    tokens = bootstrap.totals(np.array([len(trace.output) for trace in traces]))

    def accept_length(distance: int | None) -> np.ndarray:
        longer = (lengthened(traces, index, context, distance) for index in range(len(traces)))
        rounds = [len(replay(trace, [builder])[0].emitted) for trace in longer]
        return np.asarray(tokens / bootstrap.totals(np.array(rounds)))

    near, far = map(accept_length, study.distances)
    draws = {"no repeat": accept_length(None), "near": near, "far": far, "far / near": far / near}
    return {name: vars(Estimate.of(values)) for name, values in draws.items()}


@torch.inference_mode()
def _build_times(traces: Sequence[Trace], builder: Builder, study: LongContextSection) -> dict[str, Any]:
    """Milliseconds a build on the CPU, with no repeat. The two contexts take turns at every anchor."""
    seconds = np.zeros((study.repeats, 2))
    builds = 0
    for index, trace in enumerate(traces):
        pair = [lengthened(traces, index, context) for context in study.contexts]
        for anchor in torch.linspace(0, len(trace.output) - 1, TIMED_ANCHORS).long():
            rounds = [longer.at(anchor[None]) for longer in pair]
            builds += 1
            for repeat, which in np.ndindex(seconds.shape):
                start = perf_counter()
                builder(*rounds[which], TORCH)
                seconds[repeat, which] += perf_counter() - start
    short, long = (1000 * seconds / builds).T
    runs = {"short": short, "long": long, "long / short": long / short}
    return {name: vars(Estimate.spread(values.tolist())) for name, values in runs.items()}
