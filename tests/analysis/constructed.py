"""Traces of drafters whose accuracy is known."""

import numpy as np
import torch

from ddtree import Lattice, Trace

THINK, END_THINK = 900, 901
PROMPT = 8


def constructed(right, stated, seed, length=200, thinking=0):
    """A drafter whose first choice is right with chance right(position, depth), and which states `stated`.

    When it is wrong, the true token ranks second, third or fourth, or is missing.
    """
    rng = np.random.default_rng(seed)
    tokens = torch.tensor(rng.integers(0, 100, PROMPT + length))
    if thinking:
        tokens[PROMPT - 1], tokens[PROMPT + thinking] = THINK, END_THINK
    position, depth = np.arange(length)[:, None] + PROMPT - 1, np.arange(1, 16)
    truth = tokens[np.minimum(position + depth, len(tokens) - 1)]
    wrong = rng.choice([1, 2, 3, 9], truth.shape, p=[0.4, 0.2, 0.1, 0.3])
    rank = torch.tensor(np.where(rng.random(truth.shape) < right(position, depth), 0, wrong))
    candidates = (truth[..., None] + 1000 * (torch.arange(4) - rank[..., None]).remainder(16))[:, :, None]
    logq = torch.tensor([stated, *((1 - stated) * share for share in (0.4, 0.2, 0.1))]).log()
    lattice = Lattice(candidates, logq.expand(candidates.shape), torch.zeros_like(candidates))
    return Trace("ab"[seed % 2], tokens, PROMPT, 0, 0.0, lattice)
