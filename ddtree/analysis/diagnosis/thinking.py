"""Telling a model's reasoning from its answer."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

Markers = tuple[int, int] | None  # the ids of <think> and </think>


def think_markers(tokenizer: Any) -> Markers:
    vocabulary = tokenizer.get_vocab() if tokenizer else {}
    if "<think>" in vocabulary and "</think>" in vocabulary:
        return vocabulary["<think>"], vocabulary["</think>"]
    return None


def phases(tokens: Sequence[int], markers: Markers) -> np.ndarray:
    """For each token, whether what follows it is "reasoning" or "answer". A prompt may open the reasoning."""
    ids, places = np.asarray(tokens), np.arange(len(tokens))
    opened, closed = (np.maximum.accumulate(np.where(ids == m, places, -1)) for m in markers or (-1, -1))
    return np.where(opened > closed, "reasoning", "answer")


def by_phase(outputs: Sequence[Mapping[str, Any]], markers: Markers) -> dict[str, dict[str, Any]]:
    """Totals of the rounds that start in each phase. `outputs` have the fields of an `Output`."""
    lengths: dict[str, list[int]] = {}
    for output in outputs:
        prompt, emitted = output["prompt_token_ids"], np.array(output["accept_lengths"])
        starts = phases(prompt + output["token_ids"], markers)[len(prompt) - 1 + emitted.cumsum() - emitted]
        for phase, count in zip(starts.tolist(), emitted.tolist(), strict=True):
            lengths.setdefault(phase, []).append(count)
    return {
        phase: {"tokens": sum(own), "rounds": len(own), "accept_length": sum(own) / len(own)}
        for phase, own in lengths.items()
    }
