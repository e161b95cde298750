"""A made-up block drafter with a real one's statistics, fitted to a curve of acceptance by depth.

Its texts have easy and hard stretches, and its doubt about one position carries to the later ones. It gives
ordinary traces, so every builder can be replayed on it. Its tokens are random, so nothing can be copied.
A is a text's length, D the block's depth and K the candidates of a position.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from ddtree.recordings import Rounds, Trace
from ddtree.tree import Lattice

WIDTH = 32
PROMPT_LENGTH = 8
VOCAB_SIZE = 2**15
FITTED_TOKENS = 12_000

# These give the statistics of z-lab's drafter for Qwen3-4B on GSM8K. No tree's gain was used to choose them.
SPREAD = 1.9  # the standard deviation of a token's ease, in logits
LASTING_SHARE = 0.3  # of its variance, that belongs to the stretch and not to the token
STRETCH = 70  # tokens
CARRY = 1.4  # logits that a position loses for each nat of doubt about those before it
SETBACK = 0.65  # logits that it loses, unknown to the drafter, once an earlier first choice is wrong
TAIL = (
    3.1  # the other ranks follow a power law, whose exponent is 1 plus this times the first choice's chance
)
SHARED_LUCK = 0.5  # the share of guesses that are decided by their token, the same from any anchor


def _sigmoid(logits: np.ndarray) -> np.ndarray:
    return 0.5 + 0.5 * np.tanh(logits / 2)


def rank_chances(first: np.ndarray) -> np.ndarray:
    """[..., K] from the first choice's chance [...]. The less sure it is, the flatter the rest."""
    exponents = 1 + TAIL * np.linspace(0, 1, 101)[:, None]
    others = np.arange(2.0, 257) ** -exponents
    others = others[:, : WIDTH - 1] / others.sum(1, keepdims=True)
    first = first[..., None]
    return np.concatenate(
        [first, np.minimum((1 - first) * others[(100 * first[..., 0]).astype(int)], first)], -1
    )


def _ahead(of_token: np.ndarray, depth: int) -> np.ndarray:
    """From [A + D - 1] to [A, D]: for each anchor, those of the tokens that follow it."""
    return np.lib.stride_tricks.sliding_window_view(of_token, depth)


def draw_luck(length: int, depth: int, rng: np.random.Generator) -> np.ndarray:
    """[A, D], uniform. A first choice is right where this is below its chance."""
    of_token = _ahead(rng.random(length + depth - 1), depth)
    return np.where(rng.random(of_token.shape) < SHARED_LUCK, of_token, rng.random(of_token.shape))


def trace_of(rank: np.ndarray, stated: np.ndarray, rng: np.random.Generator) -> Trace:
    """A random text, whose true tokens have rank [A, D] among candidates that state chances [A, D, K]."""
    length, depth, width = stated.shape
    text = rng.integers(VOCAB_SIZE, size=PROMPT_LENGTH + length + depth - 1)
    truth = _ahead(text[PROMPT_LENGTH:], depth)
    tokens = torch.tensor((truth[..., None] + np.arange(width) - rank[..., None]) % VOCAB_SIZE)[:, :, None]
    lattice = Lattice(tokens, torch.tensor(stated).float().log()[:, :, None], torch.zeros_like(tokens))
    return Trace("stand-in", torch.tensor(text[: PROMPT_LENGTH + length]), PROMPT_LENGTH, 0, 0.0, lattice)


@dataclass(frozen=True)
class StandIn:
    levels: np.ndarray  # [D]: the logit of the first choice's chance, on a token of middling ease
    setback: float = SETBACK  # 0 makes its stated chances true; with infinity nothing is right after a miss

    @classmethod
    def fitted(cls, survival: Sequence[float]) -> "StandIn":
        """One whose chain accepts at least d drafted tokens in survival[d - 1] of its rounds."""
        reached = np.array([1, *survival])
        rates = (reached[1:] / reached[:-1].clip(1e-9)).clip(1e-3, 1 - 1e-3)
        rng = np.random.default_rng(0)
        ease = _draw_ease(FITTED_TOKENS, len(rates), rng)
        luck = draw_luck(FITTED_TOKENS, len(rates), rng)
        # Rounds start after a miss, so more often in hard stretches. Where they start depends on the levels.
        stand_in = cls(_levels(ease, rates))
        for _ in range(2):
            matched = (luck < _sigmoid(stand_in.levels + ease)).cumprod(1).sum(1)
            starts = Rounds.walk(matched.tolist().__getitem__, len(matched)).anchors
            stand_in = replace(stand_in, levels=_levels(ease[starts], rates))
        return stand_in

    def trace(self, length: int, rng: np.random.Generator) -> Trace:
        logits = self.levels + _draw_ease(length, len(self.levels), rng)
        luck = draw_luck(length, len(self.levels), rng)
        missed = luck >= _sigmoid(logits)
        after_a_miss = missed.cumsum(1) > missed
        true_chances = rank_chances(_sigmoid(np.where(after_a_miss, logits - self.setback, logits)))
        rank = (true_chances.cumsum(-1) <= luck[..., None]).sum(-1)
        return trace_of(rank, rank_chances(_sigmoid(logits)), rng)


def _draw_ease(length: int, depth: int, rng: np.random.Generator) -> np.ndarray:
    """[A, D]: what each position adds to its depth's level."""
    tokens = length + depth - 1
    lasting = np.convolve(rng.standard_normal(tokens + STRETCH - 1), np.full(STRETCH, STRETCH**-0.5), "valid")
    lasting -= lasting.mean()  # A text has few stretches, so it would otherwise stray from the fitted curve.
    ease = SPREAD * (LASTING_SHARE**0.5 * lasting + (1 - LASTING_SHARE) ** 0.5 * rng.standard_normal(tokens))
    doubt = _ahead(np.logaddexp(0, -ease - SPREAD), depth)
    return _ahead(ease, depth) - CARRY * np.log1p(doubt.cumsum(1) - doubt)


def _levels(ease: np.ndarray, rates: np.ndarray) -> np.ndarray:
    """[D]: those at which rounds with ease [R, D] accept each depth at rates [D], given the one before."""
    grid = np.linspace(-15, 15, 61)
    reach = np.ones(len(ease))  # each round's chance of getting to this depth, up to a factor
    levels = []
    for column, rate in zip(ease.T, rates, strict=True):
        levels.append(np.interp(rate, _sigmoid(grid[:, None] + column) @ reach / reach.sum(), grid))
        reach *= _sigmoid(levels[-1] + column) / rate
    return np.array(levels)
