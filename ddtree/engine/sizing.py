"""Choosing the adaptive tree's budget: expected tokens per round over the measured time of a round."""

import statistics
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ..builders.adaptive import Adaptive
from ..sampling import SamplingParams, Stages
from ..target import Target
from .batch import Batch, Speculation
from .cost import round_seconds

# With the root, these fill the tiles of a matrix product.
CPU_BUDGETS, GPU_BUDGETS = (1, 3, 7, 11, 15, 23, 31), (1, 3, 7, 15, 31, 63, 127)
MAX_ROWS = 2048  # a pass this large is bound by arithmetic on any device, and its logits take gigabytes
PROBE_PROMPTS, PROBE_ROUNDS = 2, 10


@torch.inference_mode()
def fastest(
    target: Target,
    speculation: Speculation,
    prompts: Sequence[list[int]],
    params: SamplingParams,
    batch_size: int,
    cuda_graphs: bool,
) -> Speculation | None:
    """The fastest size of an adaptive tree for requests like these; None if plain decoding beats them all."""
    template, depth = speculation.builder, speculation.drafter.depth(speculation.block_size)
    assert isinstance(template, Adaptive)
    sizes = CPU_BUDGETS if target.device.type == "cpu" else GPU_BUDGETS
    budgets = [n for n in sizes if n == 1 or (n + 1) * batch_size <= MAX_ROWS]
    builders = [Adaptive.make(depth, budget, template.width, template.head) for budget in budgets]
    tokens, texts = _probe(
        target, replace(speculation, builder=builders[-1]), prompts[:PROBE_PROMPTS], params
    )
    seconds = round_seconds(
        target,
        speculation.drafter,
        [None, *builders],
        batch_size,
        min(max(map(len, texts)), target.max_length - 1),
        block_size=speculation.block_size,
        texts=texts,
        params=params,
        repeats=3,
        cuda_graphs=cuda_graphs,
    )
    speeds = [
        float(tokens[n]) / statistics.median(times) for n, times in zip((0, *budgets), seconds, strict=True)
    ]
    best = speeds.index(max(speeds))
    return replace(speculation, builder=builders[best - 1]) if best else None


def _probe(
    target: Target, speculation: Speculation, prompts: Sequence[list[int]], params: SamplingParams
) -> tuple[Tensor, list[list[int]]]:
    """Decode a little. Returns the expected tokens per round at each budget, and the texts.

    A node's score is its chance of acceptance, and the start of a tree is the best smaller tree.
    """
    params = replace(params, max_tokens=PROBE_ROUNDS * (speculation.builder.max_depth + 1), ignore_eos=True)
    batch = Batch(
        target, speculation, 1, max(map(len, prompts)) + params.max_tokens, Stages.needed_by([params])
    )
    chances, texts = [], []
    for prompt in prompts:
        batch.admit(0, prompt, params, params.seed or 0, 256)
        chances += [batch.round(int(batch.position)).score[0].exp() for _ in range(PROBE_ROUNDS)]
        texts.append(batch.tokens[0, : int(batch.position) + 1].tolist())
    return torch.stack(chances).mean(0).cumsum(0), texts
