"""One prompt's counts. They add up over prompts, so shards can be merged.

A counts the anchors that have candidates and R the rounds. `block` is the depth of the drafter's lattice.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace

import numpy as np
import torch

from ddtree.builders import Builder
from ddtree.recordings import Rounds, Trace
from ddtree.recordings.served.trace import ServedRounds, ServedTrace
from ddtree.recordings.splits import Markers, split_name

from ..forecast import usual_rounds
from ..prices import Size

CAUSES = ("not a candidate", "cut by the budget", "end of block", "end of text")
MISS, BUDGET, BLOCK, TEXT = range(4)
BINS = 10  # of stated probability
NO_RANK = 2**30


@dataclass(frozen=True)
class Counts:
    """Of a prompt or a part of one. Item d - 1 of a list is depth d."""

    rounds: int
    tokens: int
    accepted: list[int]  # rounds that accepted a depth
    first_tried: list[int]  # drafts, from all A anchors, whose first choices were right until a depth
    first_right: list[int]


@dataclass(frozen=True)
class Tally(Counts):
    stops: list[list[int]]  # [cause, depth]: the rounds that stopped there
    offered: list[int]  # rounds that got to a depth whose top candidate was right
    lost: list[int]  # tokens that the chain of first choices would add to the rounds that stop here
    seen: list[int]  # drafts whose earlier true tokens were all candidates
    recalled: list[list[int]]  # [recall width, depth]: of those, how many hold the true token
    stated: list[float]  # and the sum of their top candidates' probabilities
    bins: list[list[float]]  # [3, BINS]: drafts, their stated probability, and how many were right
    ceiling_rounds: list[int]  # of a perfect selector, at the tree's width and at each recall width
    ceiling_accepted: list[int]  # at the tree's width
    splits: dict[str, dict[str, Counts]]  # by kind and label
    priced_as: Size | None = None
    # The rounds that the usual sizes would take. A server's trace can't be replayed exactly, and has none.
    other_rounds: list[tuple[Size, int]] = field(default_factory=list)

    @property
    def histogram(self) -> list[int]:
        return (-np.diff([self.rounds, *self.accepted], append=0)).tolist()

    def labelled(self, labels: Mapping[str, str]) -> "Tally":
        """With further splits, in each of which the whole prompt has one label."""
        whole = Counts(**{each.name: getattr(self, each.name) for each in fields(Counts)})
        further = {split_name(name): {label: whole} for name, label in labels.items()}
        return replace(self, splits=self.splits | further)


def recall_widths(width: int) -> list[int]:
    return [k for k in (1, 2, 4, 8, 16) if k <= width]


def context_edges(window: int) -> list[int]:
    return [window // 2, window, 2 * window] if window else [256, 1024, 4096, 16384]


def context_names(window: int) -> list[str]:
    edges = context_edges(window)
    return [*(f"{a} to {b - 1}" for a, b in zip([0, *edges], edges, strict=False)), f"{edges[-1]} or more"]


def tally(trace: Trace, builder: Builder, rounds: Rounds, window: int, markers: Markers) -> Tally:
    """`rounds` are the builder's on this trace. `window` is the drafter's attention window, or 0."""
    rank, stated = true_ranks(trace)
    length = len(trace.output)
    block = rank.shape[1]
    anchors = trace.anchors.numpy()
    levels = np.arange(block)

    # This part is the drafter alone, from every anchor.
    inside = drafted_positions(length, block)[anchors]
    rank = np.where(inside, rank, NO_RANK)
    first_tried, first_right = first_choices(rank == 0, inside)
    seen = inside & (levels <= _run(rank < NO_RANK)[:, None]) & (stated > 0)  # A leaf offers nothing.
    bins = np.minimum(stated[seen] * BINS, BINS - 1).astype(int)
    widths = recall_widths(trace.lattice.tokens.shape[-1])
    ceilings = [_walk(trace, _run(rank < k)) for k in (builder.width, *widths)]

    # This part is the tree's rounds. Each stops at depth `emitted`, the first that it didn't accept.
    rows = rounds.rows if isinstance(rounds, ServedRounds) else rounds.anchors
    emitted = rounds.emitted
    depth = max(block, emitted.max() - 1)
    ahead = np.pad(rank[rows], ((0, 0), (0, depth + 1 - block)), constant_values=NO_RANK)  # [R, depth + 1]
    stopped = np.arange(depth + 1) == emitted[:, None] - 1
    is_last = np.arange(len(emitted)) == len(emitted) - 1
    conditions = [is_last, emitted > block, ahead[stopped] < builder.width]
    cause = np.select(conditions, [TEXT, BLOCK, BUDGET], MISS)
    accepted = np.arange(depth + 1) < emitted[:, None] - 1
    # Side branches end early in any tree, so only what the first choices would have added counts as lost.
    lost = (_run(ahead == 0) - (emitted - 1)).clip(0)

    def count(chosen: np.ndarray) -> Counts:
        """Of the anchors that are chosen [A], and the rounds that start at them."""
        started = chosen[rows]
        return Counts(
            rounds=int(started.sum()),
            tokens=int(emitted[started].sum()),
            accepted=accepted[started, :depth].sum(0).tolist(),
            first_tried=first_tried[chosen].sum(0).tolist(),
            first_right=first_right[chosen].sum(0).tolist(),
        )

    positions = anchors + trace.prompt_length - 1
    marked = markers.label(trace.tokens.tolist(), trace.prompt_length)
    labels = {
        "data set": np.full(len(anchors), trace.source, object),
        "context": np.array(context_names(window))[np.digitize(positions, context_edges(window))],
        **{kind: of_token[anchors] for kind, of_token in marked.items()},
    }
    binned = [np.bincount(bins, weights, BINS) for weights in (None, stated[seen], rank[seen] == 0)]
    return Tally(
        **vars(count(np.ones(len(anchors), bool))),
        stops=[stopped[cause == each].sum(0).tolist() for each in range(len(CAUSES))],
        offered=((accepted | stopped) & (ahead == 0)).sum(0)[:block].tolist(),
        lost=(stopped * lost[:, None]).sum(0)[:block].tolist(),
        seen=seen.sum(0).tolist(),
        recalled=[(seen & (rank < k)).sum(0).tolist() for k in widths],
        stated=(stated * seen).sum(0).round(4).tolist(),
        bins=np.round(binned, 4).tolist(),
        ceiling_rounds=[len(ceiling.emitted) for ceiling in ceilings],
        ceiling_accepted=(ceilings[0].emitted[:, None] > levels + 1).sum(0).tolist(),
        splits={
            kind: {label: count(of_anchor == label) for label in dict.fromkeys(of_anchor.tolist())}
            for kind, of_anchor in labels.items()
        },
        priced_as=("chain" if builder.width == 1 else "ddtree", builder.budget),
        other_rounds=[] if isinstance(trace, ServedTrace) else list(usual_rounds(trace).items()),
    )


def _walk(trace: Trace, matched: np.ndarray) -> Rounds:
    """The rounds of a tree that accepts matched [A] drafted tokens at the anchors."""
    if isinstance(trace, ServedTrace):
        return trace.walk(matched)
    return Rounds.walk(matched.tolist().__getitem__, len(matched))


def drafted_positions(length: int, block: int) -> np.ndarray:
    """[A, block]: what lies before the text's last token, which a round emits whatever the tree holds."""
    return np.arange(length)[:, None] + np.arange(block) < length - 1


def first_choices(right: np.ndarray, inside: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
    """From whether each first choice is right [A, block], those that a chain gets to try, and to accept.

    `inside` has the anchors' rows of `drafted_positions`, if they aren't all.
    """
    if inside is None:
        inside = drafted_positions(*right.shape)
    levels = np.arange(right.shape[1])
    run = _run(right & inside)[:, None]
    return inside & (levels <= run), levels < run


def true_ranks(trace: Trace) -> tuple[np.ndarray, np.ndarray]:
    """Along the true text, each [A, block]: its rank, and the probability stated for the top candidate."""
    lattice = trace.lattice
    rows = torch.arange(len(lattice.tokens))
    state = torch.zeros_like(rows)
    known = torch.ones_like(rows, dtype=torch.bool)
    ranks = []
    stated = []
    for level, token in enumerate(trace.future(trace.anchors, lattice.tokens.shape[1]).unbind(1)):
        logq = lattice.logq[rows, level, state]
        is_candidate, rank = ((lattice.tokens[rows, level, state] == token[:, None]) & logq.isfinite()).max(1)
        known = known & is_candidate
        ranks.append(torch.where(known, rank, NO_RANK))
        stated.append(logq[:, 0].exp())
        state = lattice.next[rows, level, state, rank]
    return torch.stack(ranks, 1).numpy(), torch.stack(stated, 1).double().numpy()


def _run(right: np.ndarray) -> np.ndarray:
    """How many of each row [n, depth] are true before the first that isn't."""
    return right.cumprod(1).sum(1)
