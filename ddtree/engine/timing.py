"""The time of one round on this device, by tree, batch and context."""

import copy
import random
from collections.abc import Callable, Sequence
from dataclasses import replace
from time import perf_counter

import torch
from torch import Tensor

from ..builders import Builder
from ..drafters import Drafter
from ..errors import DDTreeError
from ..graphs import capture
from ..sampling import SamplingParams, Stages
from ..target import Target
from .batch import Batch, Speculation

STRIDE = 3  # tokens between the anchors of successive repeats
PREFILL_CHUNK = 256
GREEDY = SamplingParams(temperature=0)


@torch.inference_mode()
def round_seconds(
    target: Target,
    drafter: Drafter,
    builders: Sequence[Builder | None],
    batch_size: int = 1,
    context: int = 256,
    *,
    block_size: int | None = None,
    texts: Sequence[Sequence[int]] = (),
    params: SamplingParams = GREEDY,
    repeats: int = 5,
    cuda_graphs: bool = True,
) -> list[list[float]]:
    """For each builder, the seconds of `repeats` whole rounds. None is plain decoding. They take turns.

    Each slot is prefilled with `context` tokens that end in one of `texts`. Without texts nothing is
    prefilled, which is much quicker, but next to nothing is accepted: on a CPU, where `lm_head` runs once for
    each accepted token, rounds then look cheaper than they are.
    """
    if not 1 <= context < target.max_length:
        raise DDTreeError(f"context must be from 1 to {target.max_length - 1}, not {context}")
    block_size = block_size or drafter.block_size
    speculations = [Speculation(drafter, builder, block_size) if builder else None for builder in builders]
    largest = max(filter(None, speculations), key=lambda speculation: speculation.scratch, default=None)
    stages = Stages.needed_by([params])
    batch = Batch(target, largest, batch_size, context + 1, stages, cuda_graphs=cuda_graphs)
    params = replace(params, max_tokens=1, min_tokens=0)
    for slot in range(batch_size):
        if any(texts):
            batch.admit(slot, _fill(texts, slot, context), params, slot, PREFILL_CHUNK)
        else:
            batch.seat(slot, random.Random(slot).choices(range(target.vocab_size), k=context), params, slot)

    anchor = torch.full_like(batch.position, context - 1)
    arms = [_arm(batch, speculation, anchor, context) for speculation in speculations]
    seconds: list[list[float]] = [[] for _ in arms]
    for repeat in range(1 + repeats):  # The first warms up.
        # A round overwrites what follows its anchor, so the anchors move backwards through the text.
        anchor.fill_(max(context - 1 - STRIDE * repeat, 0))
        for arm, times in zip(arms, seconds, strict=True):
            start = perf_counter()
            arm()
            times.append(perf_counter() - start)
    return [times[1:] for times in seconds]


def _fill(texts: Sequence[Sequence[int]], slot: int, length: int) -> list[int]:
    """The slot's own text, cut or led in by the others to `length` tokens."""
    tokens: list[int] = []
    while len(tokens) < length:
        tokens[:0] = texts[slot % len(texts)]
        slot += 1
    return tokens[-length:]


def _arm(batch: Batch, speculation: Speculation | None, anchor: Tensor, context: int) -> Callable[[], None]:
    """A round from `anchor` [B], and the wait for it. All arms share the batch's buffers and their memory."""
    view = copy.copy(batch)
    view.speculation = speculation
    if speculation is None:
        view.draft_state = None
        view.taps = ()

    def from_anchor() -> None:
        view.position.copy_(anchor)
        view.round(context)

    launch = capture(from_anchor, batch.target.device) if batch.cuda_graphs else from_anchor

    def launch_and_wait() -> None:
        launch()
        view.read_reports()

    return launch_and_wait
