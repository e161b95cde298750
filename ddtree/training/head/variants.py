"""Made-up variants of recorded traces, for what real servers have and small models on short prompts don't.

They are only fitted on. A is a text's length, D the block's depth and K the candidates of a position.
"""

import random
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ddtree.kernels.adaptive.grow_inputs import WINDOW
from ddtree.recordings import Trace
from ddtree.tree import Lattice

# These were chosen on training prompts, with the stand-in and the shipped drafter as the judges.
TEMPERATURES = (0.55, 0.85)  # that make a language model about as sure of itself as real block drafters are
RECOVERY = 0.8  # the share of positions that a miss before them doesn't spoil
SURENESS_AFTER_A_MISS = 0.8
WEAK_NOISE = 1.5  # in logits
MIXED = 16  # positions that a weak drafter can't tell apart
EDIT_RATES = (0, 0.01, 0.04)  # per token


def as_block(trace: Trace, generator: torch.Generator) -> Trace:
    """A language model's chains as independent positions: a competent block drafter that reads the text.

    After a miss, a position has at random the chain's candidates, or those that follow the true text.
    """
    tokens, logq = trace.lattice.tokens[:, :, :1], trace.lattice.logq[:, :, :1]  # [A, D, 1, K]
    length, depth, _, width = tokens.shape
    temperature = float(torch.empty(()).uniform_(*TEMPERATURES, generator=generator))
    # What the candidates leave is taken to be spread over as many tokens again.
    unlisted = ((1 - logq.exp().sum(-1, keepdim=True)).clamp(min=1e-6) / width).log().expand_as(logq)
    logq = (torch.cat([logq, unlisted], -1) / temperature).log_softmax(-1)[..., :width]

    ahead = (torch.arange(length)[:, None] + torch.arange(depth)).clamp(max=length - 1)
    recovers = torch.rand(length, depth, 1, 1, generator=generator) < RECOVERY
    reach = (logq[..., :1].cumsum(1) - logq[..., :1]).exp()  # the stated chance of no miss before
    sureness = reach + (1 - reach) * SURENESS_AFTER_A_MISS
    tokens = torch.where(recovers, tokens[ahead, 0], tokens)
    logq = torch.where(recovers, logq[ahead, 0], logq) + sureness.log()
    return replace(trace, lattice=Lattice(tokens, logq, torch.zeros_like(tokens)))


def as_weak_block(trace: Trace, generator: torch.Generator) -> Trace:
    """A block drafter that mixes up a language model's predictions for nearby positions, more with depth."""
    length, depth, _, width = trace.lattice.tokens.shape
    known, columns = trace.lattice.tokens[:, 0, 0].unique(return_inverse=True)  # [U], and [A, K]
    predicted = torch.zeros(length, len(known)).scatter(1, columns, trace.lattice.logq[:, 0, 0].exp())

    # It sees a noisy hint of the true position, and weighs the positions by Bayes's rule.
    offsets = torch.arange(MIXED) - MIXED // 2
    skill = (1.5 + 2 * torch.rand((), generator=generator)) / torch.arange(1, depth + 1).sqrt()[:, None]
    hints = torch.randn(length, depth, MIXED, generator=generator) + skill * (offsets == 0)
    positions = (torch.arange(length)[:, None, None] + torch.arange(depth)[:, None] + offsets) % length
    weights = torch.zeros(length, depth, length).scatter_add(2, positions, (skill * hints).softmax(-1))
    q, columns = (weights @ predicted).topk(width)  # [A, D, K]

    noisy = q * (WEAK_NOISE * torch.randn(q.shape, generator=generator)).exp()
    logq, order = (noisy * q.sum(-1, keepdim=True) / noisy.sum(-1, keepdim=True)).log().sort(descending=True)
    tokens = known[columns.gather(2, order)][:, :, None]
    return replace(trace, lattice=Lattice(tokens, logq[:, :, None].clamp(max=0), torch.zeros_like(tokens)))


def in_long_contexts(trace: Trace, others: Sequence[Trace], rng: random.Random) -> list[Trace]:
    """A greedy trace after `others`' texts, and after its own answer too, none of which the drafter saw.

    The last has the drafts of other positions, as if nothing but the far answer gave the text away.
    """
    texts = [other.tokens for other in others if other is not trace]
    filler = torch.cat(rng.sample(texts, len(texts)))
    filler = torch.cat([filler, filler[torch.arange(WINDOW) % len(filler)].flip(0)])[:WINDOW]

    def after(*earlier: Tensor) -> Trace:
        added = torch.cat(earlier)
        prompt_length = len(added) + trace.prompt_length
        return replace(trace, tokens=torch.cat([added, trace.tokens]), prompt_length=prompt_length)

    lattice = trace.lattice
    shifted = (column.roll(len(column) // 2, 0) for column in (lattice.tokens, lattice.logq, lattice.next))
    blind = replace(after(_edited(trace.output, rng), filler), lattice=Lattice(*shifted))
    return [after(filler[: WINDOW // 2].flip(0), filler), after(_edited(trace.output, rng), filler), blind]


def _edited(tokens: Tensor, rng: random.Random) -> Tensor:
    """With a few tokens left out or replaced by up to two others."""
    rate = rng.choice(EDIT_RATES)
    text = tokens.tolist()
    pieces = (rng.choices(text, k=rng.randrange(3)) if rng.random() < rate else [token] for token in text)
    return tokens.new_tensor([token for piece in pieces for token in piece])
