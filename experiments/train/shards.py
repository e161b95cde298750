"""Answers to long prompts, in memory that doesn't grow with their number.

The target reads each whole prompt, so its taps and predictions are exact. Only the prompt's end is kept.
"""

import shutil
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import torch

from ddtree.errors import DDTreeError
from ddtree.experiments.data import Request
from ddtree.target import Target
from ddtree.training.answers import SHARD_PROMPTS, Answer, answer_shard, collect_answers, in_shards

from .settings import TrainSection

HELD_TOKENS = 65536  # in a shard, and in a batch that the target answers, unless one text has more


def collect(
    target: Target, requests: Sequence[Request], train: TrainSection, taps: tuple[int, ...], folder: Path
) -> list[Answer]:
    """Each request's answer, after the last `train.context_tokens` of its prompt."""
    context = train.context_tokens
    if context is None:
        return collect_answers(target, requests, train.max_tokens, taps, train.generation_batch, folder)
    if cut := sum(len(request.ids) > context for request in requests):
        print(
            f"context: {cut:,} prompts are trained on by their last {context:,} tokens (train.context_tokens)"
        )
    prompt_lengths = [min(len(request.ids), context) for request in requests]
    given_lengths = [min(len(request.answer or ()), train.max_tokens) for request in requests]
    token_bytes = len(taps) * target.hidden_size * torch.bfloat16.itemsize
    _check_disk(folder, (sum(prompt_lengths) + sum(given_lengths)) * token_bytes)

    def answer(shard: Sequence[Request]) -> list[Answer]:
        answers: dict[int, Answer] = {}
        for places in _batches(shard, train):
            batch = [shard[place] for place in places]
            whole = answer_shard(target, batch, train.max_tokens, taps, len(batch), temperature=0.0)
            answers |= {place: _end_of(text, context) for place, text in zip(places, whole, strict=True)}
        return [answers[place] for place in range(len(shard))]

    longest = max(prompt_lengths) + (max(given_lengths) or train.max_tokens)
    return in_shards(answer, requests, folder, size=min(max(HELD_TOKENS // longest, 1), SHARD_PROMPTS))


def _batches(requests: Sequence[Request], train: TrainSection) -> Iterator[list[int]]:
    """Places in `requests`. A batch pays for its longest text, so prompts of like length go together."""
    batch: list[int] = []
    for place in sorted(range(len(requests)), key=lambda place: len(requests[place].ids)):
        tokens = (len(batch) + 1) * (len(requests[place].ids) + train.max_tokens)
        if batch and (len(batch) == train.generation_batch or tokens > HELD_TOKENS):
            yield batch
            batch = []
        batch.append(place)
    yield batch


def _end_of(answer: Answer, context: int) -> Answer:
    """The drafter's rotary positions are relative, so the text may start anywhere."""
    start = max(answer.first_anchor + 1 - context, 0)
    # A view would keep the whole prompt's taps in memory.
    return replace(answer, tokens=answer.tokens[start:], taps=answer.taps[start:].clone())


def _check_disk(folder: Path, needed: int) -> None:
    written = sum(file.stat().st_size for file in folder.glob("*.safetensors"))
    room = shutil.disk_usage(folder.parent).free + written
    if needed > room:
        raise DDTreeError(
            f"the target's taps need at least {needed / 1e9:.1f} GB, and {folder.parent} has room for "
            f"{room / 1e9:.1f}; lower train.prompts or train.context_tokens"
        )
