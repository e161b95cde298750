"""One prompt's counts. They are plain lists that add up over prompts, so shards can be merged."""

from typing import Any

import numpy as np
import torch

from ddtree.builders import Builder

from ..recordings import Rounds, Trace, replay
from .thinking import Markers, phases

CAUSES = ("not a candidate", "cut by the budget", "end of block", "end of text")
MISS, BUDGET, BLOCK, TEXT = range(4)
BINS = 10  # of stated probability
NO_RANK = 2**30


def recall_widths(width: int) -> list[int]:
    return [k for k in (1, 2, 4, 8, 16) if k <= width]


def context_edges(window: int) -> list[int]:
    return [window // 2, window, 2 * window] if window else [256, 1024, 4096, 16384]


def context_names(window: int) -> list[str]:
    edges = context_edges(window)
    return [*(f"{a} to {b - 1}" for a, b in zip([0, *edges], edges, strict=False)), f"{edges[-1]} or more"]


def tally(trace: Trace, builder: Builder, window: int = 0, markers: Markers = None) -> dict[str, Any]:
    """Item d - 1 of a list by depth is depth d. `window` is the drafter's, or 0.

    A text's last token is never drafted for: a round emits it whatever the tree holds.
    """
    rank, stated = _truth(trace)
    length, block = rank.shape
    depth, rounds = max(block, builder.max_depth), replay(trace, [builder])[0]
    anchors, emitted = rounds.anchors, rounds.emitted
    levels = np.arange(block)
    inside = np.arange(length)[:, None] + levels < length - 1  # [A, block]
    rank = np.where(inside, rank, NO_RANK)

    # The drafter alone, from every anchor: its first choices in a row, and all its candidates in a row.
    run = _run(rank == 0)
    first_tried, first_right = inside & (levels <= run[:, None]), levels < run[:, None]
    seen = inside & (levels <= _run(rank < NO_RANK)[:, None]) & (stated > 0)  # a leaf offers nothing
    widths = recall_widths(trace.lattice.tokens.shape[-1])
    ceilings = [Rounds.walk(_run(rank < k).tolist().__getitem__, length) for k in (builder.width, *widths)]
    bins = np.minimum(stated[seen] * BINS, BINS - 1).astype(int)

    # The tree's rounds. Each stops at depth `emitted`, the first that it didn't accept.
    ahead = np.pad(rank[anchors], ((0, 0), (0, depth + 1 - block)), constant_values=NO_RANK)  # [R, depth + 1]
    stopped = np.arange(depth + 1) == emitted[:, None] - 1
    conditions = [anchors + emitted == length, emitted > block, ahead[stopped] < builder.width]
    cause = np.select(conditions, [TEXT, BLOCK, BUDGET], MISS)
    accepted = np.arange(depth + 1) < emitted[:, None] - 1
    tried = accepted | stopped & (cause != TEXT)[:, None]
    # What the chain of first choices would have added. Side branches end early in any tree, and don't count.
    lost = (_run(ahead == 0) - (emitted - 1)).clip(0)

    def split(labels: np.ndarray) -> dict[str, Any]:
        """Counts for each label of the anchors [A]."""
        found = {}
        for label in dict.fromkeys(labels.tolist()):
            own = labels == label
            found[label] = {
                "rounds": int(own[anchors].sum()),
                "tokens": int(emitted[own[anchors]].sum()),
                "tried": tried[own[anchors], :depth].sum(0).tolist(),
                "accepted": accepted[own[anchors], :depth].sum(0).tolist(),
                "first_tried": first_tried[own].sum(0).tolist(),
                "first_right": first_right[own].sum(0).tolist(),
            }
        return found

    positions = np.arange(length) + trace.prompt_length - 1
    contexts = np.array(context_names(window))[np.digitize(positions, context_edges(window))]
    counts = {
        "stops": np.array([stopped[cause == c].sum(0) for c in range(len(CAUSES))]),
        "offered": (tried & (ahead == 0)).sum(0)[:block],
        "lost": (stopped * lost[:, None]).sum(0)[:block],
        "seen": seen.sum(0),
        "recalled": np.array([(seen & (rank < k)).sum(0) for k in widths]),
        "stated": (stated * seen).sum(0).round(4),
        "bins": np.array([np.bincount(bins, w, BINS) for w in (None, stated[seen], rank[seen] == 0)]).round(
            4
        ),
        "ceiling_rounds": np.array([len(r.emitted) for r in ceilings]),
        "ceiling_accepted": (ceilings[0].emitted[:, None] > levels + 1).sum(0),
    }
    return {
        **split(np.full(length, "all"))["all"],
        **{name: array.tolist() for name, array in counts.items()},
        "splits": {
            "data set": split(np.full(length, trace.source, object)),
            "context": split(contexts),
            "phase": split(phases(trace.tokens.tolist(), markers)[positions]),
        },
    }


def _run(right: np.ndarray) -> np.ndarray:
    """How many of each row [n, depth] are true before the first that isn't."""
    return right.cumprod(1).sum(1)


def _truth(trace: Trace) -> tuple[np.ndarray, np.ndarray]:
    """Along the true text, each [A, depth]: its rank, and the probability stated for the first choice."""
    lattice = trace.lattice
    anchors = torch.arange(len(lattice.tokens))
    future = trace.future(anchors, lattice.tokens.shape[1])
    ranks, stated, state = [], [], torch.zeros_like(anchors)
    known = torch.ones_like(anchors, dtype=torch.bool)
    for level, token in enumerate(future.unbind(1)):
        logq = lattice.logq[anchors, level, state]
        found, rank = ((lattice.tokens[anchors, level, state] == token[:, None]) & logq.isfinite()).max(1)
        known = known & found
        ranks.append(torch.where(known, rank, NO_RANK))
        stated.append(logq[:, 0].exp())
        state = lattice.next[anchors, level, state, rank]
    return torch.stack(ranks, 1).numpy(), torch.stack(stated, 1).double().numpy()
