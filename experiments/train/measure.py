"""The rounds that a drafter's chain runs on answers that it never learnt from."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from ddtree.analysis.acceptance import Histogram, histogram
from ddtree.drafters.block import BlockDrafter
from ddtree.drafters.recording import candidates_along, joined_on_cpu
from ddtree.experiments.data import Request
from ddtree.experiments.record.mix import conversations
from ddtree.recordings import Rounds, Trace
from ddtree.target import Target
from ddtree.training.answers import Answer

TAP_ROWS = 1024  # The drafter reads a long prompt in pieces of this many tokens.


@torch.inference_mode()
def chain_histograms(
    target: Target, drafters: Sequence[BlockDrafter], requests: Sequence[Request], answers: Sequence[Answer]
) -> list[list[Histogram]]:
    """For each drafter, the rounds of each conversation. The drafters have the same taps."""
    histograms: list[list[Histogram]] = [[] for _ in drafters]
    for group in tqdm(conversations(requests), desc="measuring", unit="prompt"):
        emitted: list[list[np.ndarray]] = [[] for _ in drafters]
        for index in group:
            prompt = requests[index].ids
            tokens, taps = _whole_text(target, prompt, answers[index], drafters[0].taps)
            for rounds, drafter in zip(emitted, drafters, strict=True):
                rounds.append(chain_rounds(drafter, tokens, taps, len(prompt)).emitted)
        for by_conversation, rounds in zip(histograms, emitted, strict=True):
            by_conversation.append(histogram(np.concatenate(rounds)))
    return histograms


def _whole_text(
    target: Target, prompt: list[int], answer: Answer, taps: tuple[int, ...]
) -> tuple[Tensor, Tensor]:
    """Tokens [S] and taps [S - 1, taps x hidden]. A served drafter sees all of a prompt that training cut."""
    written = answer.tokens[answer.first_anchor + 1 :].tolist()
    tokens = torch.tensor(prompt + written, device=target.device)
    if len(tokens) == len(answer.tokens):
        return tokens, answer.taps.to(target.device, target.dtype)
    return tokens, target.read(tokens[:-1], taps)[1]


def chain_rounds(drafter: BlockDrafter, tokens: Tensor, taps: Tensor, prompt_length: int) -> Rounds:
    """Through the answer in tokens [S]. They are those of live decoding, given the same text."""
    parts = candidates_along(
        drafter, tokens[:-1], taps.split(TAP_ROWS), prompt_length - 1, drafter.block_size, width=1
    )
    lattice = joined_on_cpu(parts)
    trace = Trace("", tokens.cpu(), prompt_length, seed=0, temperature=0.0, lattice=lattice)
    drafted = lattice.tokens[:, :, 0, 0]  # [anchors, depth]: each depth's first state is on the chain
    is_right = drafted == trace.future(trace.anchors, drafted.shape[1])
    matched = is_right.cumprod(1).sum(1).tolist()
    return Rounds.walk(matched.__getitem__, len(matched))
