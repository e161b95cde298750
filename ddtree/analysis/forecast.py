"""What a tree would gain over a chain, from nothing but the chain's acceptance by depth.

The curve doesn't say what a drafter's other choices are worth, so two stand-ins are fitted to it: a block
drafter, and one that is never right again after a miss, as when it continues only its first choice.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product

import numpy as np

from ddtree.builders import TreeSpec
from ddtree.costs import SIZES, SMALL_REACH
from ddtree.recordings import Rounds, Trace

from .prices import CLEAR_GAIN, USUAL_BUDGETS, Lengths, Prices, Size
from .replay import build_everywhere, follow, replay
from .stand_in import StandIn
from .statistics import Estimate

BUDGETS = tuple(size for size in SIZES if size <= 127)
CHAIN_SIZES = range(1, 16)  # vLLM's chains may have any length
CONTEXTS = (1024, 32768, 131072)
TEXTS, TEXT_TOKENS = 8, 2000
WIDEST = 1.115  # A range reaches this factor either way from the middle of the two stand-ins.


@dataclass(frozen=True, kw_only=True)
class Speed(Estimate):
    """The speed of `ddtree` over that of the best chain, each at its best size and sharing a step's rows."""

    requests: int
    context: int
    nodes: int
    chain_nodes: int


@dataclass(frozen=True)
class Forecast:
    accept_length: float  # the chain's
    depth: int  # of the chain, and so of the trees
    accept_gain: dict[str, Estimate]  # by budget
    speed: list[Speed]
    costs: str  # where they come from

    @property
    def paying(self) -> list[Speed]:
        """The loads at which a tree is clearly faster, at the shortest context."""
        short = [row for row in self.speed if row.context == CONTEXTS[0]]
        return [row for row in short if row.nodes and row.value >= CLEAR_GAIN]


def usual_rounds(
    trace: Trace, budgets: Sequence[int] = USUAL_BUDGETS, chains: Sequence[int] = USUAL_BUDGETS
) -> dict[Size, int]:
    """The rounds that the chain and `ddtree` take through a trace, at each of their sizes."""
    _, depth, _, width = trace.lattice.tokens.shape
    sizes = [("chain", nodes) for nodes in sorted({depth, *(min(nodes, depth) for nodes in chains)})]
    sizes += [("ddtree", budget) for budget in budgets]
    builders = [
        TreeSpec(tree, nodes, width if tree == "ddtree" else None).builder(depth) for tree, nodes in sizes
    ]
    return {size: len(rounds.emitted) for size, rounds in zip(sizes, replay(trace, builders), strict=True)}


def accept_gains(survival: Sequence[float]) -> dict[Size, np.ndarray]:
    """Each size's accept length over that of the chain with this curve, as value, low and high."""
    block_drafter = StandIn.fitted(survival)
    likely = _replayed_gains(block_drafter)
    poor = _replayed_gains(replace(block_drafter, setback=np.inf))
    gains = {}
    for (tree, nodes), gain in likely.items():
        middle = np.sqrt(gain * poor[tree, nodes])
        # Only what the branches add is in doubt, so a tree that is nearly a chain gets a narrow range.
        over_its_chain = middle / likely["chain", min(nodes, len(survival))]
        reach = np.clip(over_its_chain**2, 1, WIDEST)
        gains[tree, nodes] = np.clip([gain, 0, np.inf], middle / reach, middle * reach)
    return gains


def _replayed_gains(stand_in: StandIn) -> dict[Size, float]:
    rng = np.random.default_rng(1)
    rounds: Counter[Size] = Counter()
    for _ in range(TEXTS):
        rounds.update(usual_rounds(stand_in.trace(TEXT_TOKENS, rng), BUDGETS, (*CHAIN_SIZES, *BUDGETS)))
    return {size: rounds["chain", len(stand_in.levels)] / count for size, count in rounds.items()}


def sharing_gains(trace: Trace, tree: str, loads: Sequence[int]) -> dict[tuple[Size, int], float]:
    """By size and load: the accept length when requests share a step's rows, over that with equal shares.

    For a chain that is vLLM's adaptive verification. Each size's rounds are dealt into steps at random.
    """
    depth = trace.lattice.tokens.shape[1]
    built = build_everywhere(trace, TreeSpec(tree, SMALL_REACH).builder(depth))
    paths = follow(built, trace.future(trace.anchors, depth)).numpy()  # [A, depth]
    scores = built.score[:, 1:].numpy()  # [A, N]
    gains = {}
    for nodes in range(1, scores.shape[1]):
        equal = (paths <= nodes).sum(1)
        rounds = np.random.default_rng(0).permutation(Rounds.walk(equal.item, len(equal)).anchors)
        for requests in loads:
            steps = np.resize(rounds, (len(rounds) // requests + 1, requests))
            lowest = np.sort(scores[steps].reshape(len(steps), -1))[:, -requests * nodes]
            counts = (scores[steps] >= lowest[:, None, None]).sum(2)  # [steps, requests]
            shared = (paths[steps] <= counts[..., None]).sum(2)
            gains[(tree, nodes), requests] = (1 + shared.mean()) / (1 + equal[steps].mean())
    return gains


def _when_shared(survival: Sequence[float], lengths: Lengths, loads: Sequence[int]) -> dict[int, Lengths]:
    """By load: what these accept lengths become when requests share a step's rows."""
    trace = StandIn.fitted(survival).trace(TEXTS * TEXT_TOKENS, np.random.default_rng(2))
    gains: dict[tuple[Size, int], float] = {}
    for tree in {tree for tree, _ in lengths}:
        gains |= sharing_gains(trace, tree, loads)
    return {load: {size: lengths[size] * gains.get((size, load), 1) for size in lengths} for load in loads}


def best_chain_speeds(survival: Sequence[float], prices: Prices, loads: Sequence[int]) -> dict[int, float]:
    """By load: a request's tokens a second from vLLM's best chain, in rounds with this curve."""
    chains = enumerate(np.cumsum([1, *survival]))  # A chain of no tokens is plain decoding.
    # A load past the timed ones is priced in proportion, as the trees' steps are.
    timed = {("chain", nodes): length for nodes, length in chains if prices.chains.covers(nodes, 1)}
    return {
        load: float(max(length / prices.chains.at(nodes, load) for (_, nodes), length in shared.items()))
        for load, shared in _when_shared(survival, timed, loads).items()
    }


def forecast(survival: Sequence[float], prices: Prices) -> Forecast:
    """survival[d - 1] is the share of a chain's rounds that accept at least d drafted tokens."""
    gains = accept_gains(survival)
    accept_length = 1 + sum(survival)
    lengths = {size: accept_length * gain for size, gain in gains.items() if size[1] != BUDGETS[-1]}
    shared = _when_shared(survival, lengths, prices.loads)
    return Forecast(
        accept_length=accept_length,
        depth=len(survival),
        accept_gain={str(budget): Estimate(*gains["ddtree", budget].round(3).tolist()) for budget in BUDGETS},
        speed=[_speed(shared[load], prices, load, context) for context, load in product(CONTEXTS, shared)],
        costs=prices.source,
    )


def _speed(lengths: Lengths, prices: Prices, requests: int, context: int) -> Speed:
    chain_nodes, chain = prices.fastest(lengths, "chain", requests, context)
    # A server sizes its trees by what they really accept, so each end of the range has its own best size.
    (nodes, value), (_, low), (_, high) = (
        prices.fastest({size: length[end:] for size, length in lengths.items()}, "ddtree", requests, context)
        for end in range(3)
    )
    ends = (round(float(speed[0] / chain[0]), 3) for speed in (value, low, high))
    return Speed(*ends, requests=requests, context=context, nodes=nodes, chain_nodes=chain_nodes)
