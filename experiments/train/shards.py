"""The answers that a drafter learns from, in memory that doesn't grow with their number or length.

The target reads each whole prompt, so its taps and predictions are exact. Only the prompt's end is kept.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import torch

from ddtree.errors import DDTreeError
from ddtree.experiments.data import Request
from ddtree.experiments.record.answers import SHARD_PROMPTS, answer_requests, collect_answers
from ddtree.experiments.record.backend import EngineBackend
from ddtree.space import disk_shortage, file_bytes
from ddtree.training.answers import Answer

from .settings import TrainSection

HELD_TOKENS = 65536  # in a shard, and in a batch that the target answers, unless one text has more


def collect(
    backend: EngineBackend, requests: Sequence[Request], train: TrainSection, folder: Path
) -> list[Answer]:
    """Each request's answer, after the last `train.context_tokens` of its prompt."""
    context = train.context_tokens
    prompt_lengths = [len(request.ids[-(context or 0) :]) for request in requests]
    if context and (cut := sum(len(request.ids) > context for request in requests)):
        print(
            f"context: {cut:,} prompts are trained on by their last {context:,} tokens (train.context_tokens)"
        )
    given_lengths = [min(len(request.answer or ()), train.max_tokens) for request in requests]
    token_bytes = len(backend.scored_taps) * backend.target.hidden_size * torch.bfloat16.itemsize
    needed = (sum(prompt_lengths) + sum(given_lengths)) * token_bytes - file_bytes(folder, "*.safetensors")
    if shortage := disk_shortage(folder.parent, needed):
        raise DDTreeError(f"the target's taps need {shortage}; lower train.prompts or train.context_tokens")

    def answer(shard: Sequence[Request]) -> Iterator[Answer]:
        longest = max(len(request.ids) for request in shard) + train.max_tokens
        batched = replace(backend, batch_size=_held(longest, train.generation_batch))
        return (whole.ending(context) for whole in answer_requests(batched, shard, train.max_tokens))

    longest_kept = max(prompt_lengths) + (max(given_lengths) or train.max_tokens)
    shard_size = _held(longest_kept, SHARD_PROMPTS) if context else SHARD_PROMPTS
    return collect_answers(answer, requests, folder, shard_size)


def _held(length: int, most: int) -> int:
    """How many texts of this length to hold at once."""
    return min(max(HELD_TOKENS // length, 1), most)
