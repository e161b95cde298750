"""The time of one round on this device, by tree, batch and context."""

import copy
import random
from collections.abc import Callable, Sequence
from functools import partial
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
    prefilled, which is much quicker, but next to nothing is accepted: on a CPU, where the head runs once for
    each accepted token, rounds then look cheaper than they are.
    """
    if not 1 <= context < target.max_length:
        raise DDTreeError(f"context must be from 1 to {target.max_length - 1}, not {context}")
    size = block_size or drafter.block_size
    speculations = [Speculation(drafter, builder, size) if builder else None for builder in builders]
    largest = max(filter(None, speculations), key=lambda s: s.builder.budget, default=None)
    batch = Batch(target, largest, batch_size, context + 1, Stages.needed_by([params]))
    for slot in range(batch_size):
        text = _fill(texts, slot, context) or random.Random(slot).choices(range(target.vocab_size), k=context)
        batch.admit(slot, text if texts else text[:1], params, slot, 256)
        batch.tokens[slot, :context] = torch.tensor(text)

    anchor = torch.full_like(batch.position, context - 1)
    steps = [_step(batch, speculation, anchor, cuda_graphs) for speculation in speculations]
    seconds: list[list[float]] = [[] for _ in steps]
    for repeat in range(1 + repeats):  # the first warms up
        # A round overwrites what follows its anchor, so the anchors move backwards through the text.
        anchor.fill_(max(context - 1 - STRIDE * repeat, 0))
        for step, times in zip(steps, seconds, strict=True):
            start = perf_counter()
            step()
            batch.report.tolist()  # waits for the device, as the engine does
            times.append(perf_counter() - start)
    return [times[1:] for times in seconds]


def _fill(texts: Sequence[Sequence[int]], slot: int, length: int) -> list[int]:
    """The slot's own text, cut or led in by the others to `length` tokens."""
    tokens: list[int] = []
    while any(texts) and len(tokens) < length:
        tokens[:0] = texts[slot % len(texts)]
        slot += 1
    return tokens[-length:]


def _step(batch: Batch, speculation: Speculation | None, anchor: Tensor, graph: bool) -> Callable[[], object]:
    """A round from `anchor` [B]. All steps share the batch's buffers, so memory is that of one."""
    view = copy.copy(batch)
    view.speculation = speculation
    if speculation is None:
        view.draft_state, view.taps = None, ()
    step = partial(_round, view, anchor)
    return capture(step, batch.target.device) if graph and batch.target.device.type == "cuda" else step


def _round(batch: Batch, anchor: Tensor) -> None:
    batch.position.copy_(anchor)
    batch.remaining.fill_(batch.length)
    batch.round(batch.length - 1)
