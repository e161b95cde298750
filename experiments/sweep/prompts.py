"""Every point's rounds on each prompt, saved a file per prompt."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from tqdm import tqdm

from ddtree.analysis.acceptance import histogram
from ddtree.analysis.decoded import decode
from ddtree.analysis.sweep.prompt import Point, PromptResult, replay_prompt
from ddtree.engine import Output
from ddtree.errors import DDTreeError
from ddtree.experiments.data import Request
from ddtree.experiments.record.models import Models
from ddtree.experiments.record.recorder import Recorder
from ddtree.recordings import RecordedAt
from ddtree.recordings.splits import Markers

from .points import live_engine, recorded_widths

Todo = Mapping[Path, Request]  # by the file that each result goes to


def replay_prompts(
    todo: Todo, points: Sequence[Point], diagnosed: Point, recorder: Recorder, tokenizer: Any
) -> None:
    recordings = recorder.record(list(todo.values()), recorded_widths(points, diagnosed))
    markers = Markers.of(tokenizer)
    for index, (file, request) in enumerate(tqdm(todo.items(), "replaying")):
        traces = {size: recording[index] for size, recording in recordings.items()}
        result = replay_prompt(traces, points, diagnosed, markers, tokenizer)
        recorded_at = RecordedAt.of(recordings[diagnosed.facts.block_size].requests[index], file.parents[1])
        replace(result, recorded_at=recorded_at, key=request.key).write(file)


def decode_prompts(
    todo: Todo, points: Sequence[Point], recorder: Recorder, models: Callable[[], Models]
) -> None:
    """The same files, without the diagnosis, for a drafter that can't be replayed."""
    if any(request.answer is not None for request in todo.values()):
        raise DDTreeError("data.answers=logged is scored by replay, and this drafter can't be replayed")
    print("This drafter can't be replayed exactly, so every point runs live.")
    files = list(todo)
    for first in tqdm(range(0, len(files), recorder.batch_size), "decoding live"):
        group = files[first : first + recorder.batch_size]
        by_point = _decode([todo[file] for file in group], points, recorder, models())
        for file, outputs in zip(group, zip(*by_point, strict=True), strict=True):
            result = PromptResult(
                length=len(outputs[0].prompt_token_ids) + len(outputs[0].token_ids),
                histograms=[histogram(output.accept_lengths) for output in outputs],
                output=decode(models().tokenizer, outputs[0].token_ids),
                key=todo[file].key,
            )
            result.write(file)


def _decode(
    requests: Sequence[Request], points: Sequence[Point], recorder: Recorder, models: Models
) -> list[list[Output]]:
    """Each point's outputs. Points that come to the same builder are decoded once."""
    prompts = [request.ids for request in requests]
    params = [request.params(recorder.params) for request in requests]
    shapes = [(point.builder, point.facts) for point in points]
    outputs: list[list[Output]] = []
    for index, point in enumerate(points):
        same = shapes.index(shapes[index])
        if same < index:
            outputs.append(outputs[same])
        else:
            outputs.append(live_engine(models, point.setting, recorder.batch_size).generate(prompts, params))
    return outputs
