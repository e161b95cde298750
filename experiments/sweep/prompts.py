"""Every point's rounds on each prompt, saved a file per prompt."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from ddtree.analysis.diagnosis import tally
from ddtree.analysis.diagnosis.thinking import think_markers
from ddtree.analysis.recordings import Recorder, Trace, replay, tree_at
from ddtree.builders import Builder
from ddtree.experiments.harness.setup import Models, Request
from ddtree.files import write_json

from .points import Point, live_engine

PROMPT_FORMAT = 1
DIAGNOSIS_WIDTH = 16  # for top-k recall, however narrow the trees are
DRAWN_NODES = 32
CONTEXT, QUOTE = 12, 6  # tokens shown before a round; tokens in a row that count as quoting the prompt

Todo = Mapping[Path, Request]  # by the file that each result goes to


def replay_prompts(
    todo: Todo, points: Sequence[Point], focus: Point, recorder: Recorder, tokenizer: Any
) -> None:
    widths = {focus.facts.block_size: DIAGNOSIS_WIDTH}
    for point in (focus, *points):
        widths[point.facts.block_size] = max(widths.get(point.facts.block_size, 1), point.builder.width)
    requests, markers = list(todo.values()), think_markers(tokenizer)
    recordings = recorder.record([r.ids for r in requests], [r.source for r in requests], widths)
    for index, file in enumerate(tqdm(todo, "replaying")):
        lengths = {}
        for size, recording in recordings.items():
            places = [place for place, point in enumerate(points) if point.facts.block_size == size]
            for place, rounds in zip(
                places, replay(recording[index], [points[p].builder for p in places]), strict=True
            ):
                lengths[place] = rounds.emitted
        trace = recordings[focus.facts.block_size][index]
        _save(
            file,
            len(trace.tokens),
            [lengths[place] for place in range(len(points))],
            tally=tally(trace, focus.builder, focus.facts.window, markers),
            example=example_round(trace, focus.builder, tokenizer),
        )


def decode_prompts(
    todo: Todo, points: Sequence[Point], recorder: Recorder, models: Callable[[], Models]
) -> None:
    """The same files, without the diagnosis, for a drafter that can't be replayed."""
    files, size = list(todo), recorder.batch_size
    for first in tqdm(range(0, len(files), size), "decoding live"):
        group = files[first : first + size]
        prompts, found = [todo[file].ids for file in group], list[Any]()
        for place, point in enumerate(points):
            same = (
                p
                for p in range(place)
                if (points[p].builder, points[p].facts) == (point.builder, point.facts)
            )
            if (earlier := next(same, None)) is not None:
                found.append(found[earlier])
            else:
                outputs = live_engine(models(), point.fields(), size).generate(prompts, recorder.params)
                found.append([output.accept_lengths for output in outputs])
        for index, file in enumerate(group):
            _save(file, len(prompts[index]) + sum(found[0][index]), [lengths[index] for lengths in found])


def _save(file: Path, length: int, accept_lengths: Sequence[Any], **more: Any) -> None:
    """Item n - 1 of a point's histogram counts the rounds that emitted n tokens."""
    histograms = [np.bincount(lengths)[1:].tolist() for lengths in accept_lengths]
    write_json(file, {"format": PROMPT_FORMAT, "length": length, "histograms": histograms, **more})


def example_round(trace: Trace, builder: Builder, tokenizer: Any) -> dict[str, Any]:
    """One of the prompt's longest rounds, by preference one that the first choices alone would have lost.

    Reports get shared, and copying is no typical round, so one that quotes the prompt is the last resort.
    """
    prompt, output = trace.tokens[: trace.prompt_length].tolist(), trace.output.tolist()
    known = _runs(prompt)

    def quotes(anchor: int, emitted: int) -> bool:
        """Whether any token that is shown is part of a quote."""
        start, end = anchor - CONTEXT - (QUOTE - 1), anchor + emitted + QUOTE - 1
        return not known.isdisjoint(_runs(output[max(start, 0) : end]))

    def decode(ids: list[int]) -> str:
        return str(tokenizer.decode(ids)) if tokenizer else " ".join(map(str, ids))

    def describe(anchor: int, emitted: int) -> dict[str, Any]:
        tree, path = tree_at(trace, builder, anchor)
        graph, path = tree.to_networkx(), path[:emitted]
        parents = tree.parent[0].tolist()
        nodes = [
            {
                "node": node,
                "parent": parents[node],
                "text": decode([about["token"]]),
                "chance": round(float(np.exp(about["score"])), 3),
            }
            for node, about in graph.nodes(data=True)
            if node <= DRAWN_NODES or node in path
        ]
        return {
            "branches": any(parents.index(parents[node]) != node for node in path),
            "quotes": quotes(anchor, emitted),
            "context": decode(output[max(anchor - CONTEXT, 0) : anchor]),
            "size": len(graph) - 1,
            "nodes": nodes,
            "path": path,
            "next": decode([output[anchor + emitted - 1]]),
        }

    rounds = replay(trace, [builder])[0]
    spans = zip(rounds.anchors.tolist(), rounds.emitted.tolist(), strict=True)
    longest = sorted(spans, key=lambda span: (quotes(*span), -span[1]))[:4]
    return max((describe(*span) for span in longest), key=interest)


def _runs(tokens: list[int]) -> set[tuple[int, ...]]:
    return {tuple(tokens[start : start + QUOTE]) for start in range(len(tokens) - QUOTE + 1)}


def interest(example: Mapping[str, Any]) -> tuple[bool, bool, int]:
    return not example["quotes"], example["branches"], len(example["path"])
