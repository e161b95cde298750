"""What each tree's steps cost on one device, and the speeds that accept lengths have there."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ddtree.costs import StepCosts
from ddtree.recordings.served.format import Server

from .points import Shape
from .statistics import Estimate

Load = tuple[int, int]  # requests at once, and tokens of context
Size = tuple[str, int]  # a tree, and its drafted nodes
Lengths = Mapping[Size, np.ndarray]  # accept lengths
USUAL_BUDGETS = (3, 7, 15, 31, 63)  # those that advice and plans replay
CLEAR_GAIN = 1.02  # A smaller gain in speed is not worth a change.


@dataclass(frozen=True)
class Cost:
    """One timed round, and a row of a sweep's tables/cost.csv."""

    concurrency: int
    context: int
    tree: str
    nodes: int
    block_size: int | None
    ms: Estimate  # of a round: the median, lowest and highest

    @property
    def load(self) -> Load:
        return self.concurrency, self.context

    @property
    def shape(self) -> Shape:
        return self.tree, self.nodes, self.block_size


def times_by_load(costs: Iterable[Cost]) -> dict[Load, dict[Shape, Estimate]]:
    """The milliseconds of a round."""
    times: dict[Load, dict[Shape, Estimate]] = {}
    for cost in costs:
        times.setdefault(cost.load, {})[cost.shape] = cost.ms
    return times


@dataclass(frozen=True)
class Prices:
    source: str  # where the times come from, for the reader
    chains: StepCosts
    trees: StepCosts

    @classmethod
    def of(cls, costs: Sequence[Cost], source: str) -> "Prices | None":
        """From timed rounds, if at their shortest context they have plain steps, chains and `ddtree`."""
        context = min((cost.context for cost in costs), default=0)
        tables: dict[str, dict[int, dict[int, float]]] = defaultdict(lambda: defaultdict(dict))
        per_token: dict[str, dict[int, float]] = defaultdict(dict)
        # Of several contexts, loads and block sizes, the largest comes last and stays.
        for cost in sorted(costs, key=lambda cost: (cost.context, cost.concurrency, cost.block_size or 0)):
            seconds = cost.ms.value / 1000
            if cost.context == context:
                tables[cost.tree][cost.nodes][cost.concurrency] = seconds
            elif short := tables[cost.tree].get(cost.nodes, {}).get(cost.concurrency):
                added_tokens = cost.concurrency * (cost.context - context)
                per_token[cost.tree][cost.nodes] = max(seconds - short, 0) / added_tokens
        if not (0 in tables["plain"] and tables["chain"] and tables["ddtree"]):
            return None
        chains, trees = (
            StepCosts({**tables["plain"], **tables[tree]}, context, per_token["plain"] | per_token[tree])
            for tree in ("chain", "ddtree")
        )
        return cls(source, chains, trees)

    @classmethod
    def of_server(cls, server: Server) -> "Prices":
        """Its own steps, if it timed them. vLLM's chains are taken to be as much cheaper as on the H200."""
        if len(server.step_seconds) < 2 or 0 not in server.step_seconds:
            return H200

        def as_chain(size: int, requests: int) -> float:
            discount = min(H200.chains.at(15, requests) / H200.trees.at(15, requests), 1) if size else 1
            return discount * server.step_seconds[size][requests]

        trees = StepCosts(server.step_seconds, server.step_context, server.token_seconds)
        chains = {size: {load: as_chain(size, load) for load in row} for size, row in trees.seconds.items()}
        source = f"the steps that the server timed at its start ({server.device})"
        return cls(source, replace(trees, seconds=chains), trees)

    @property
    def loads(self) -> list[int]:
        """The counts of requests that were timed."""
        return list(self.trees.seconds[0])

    def steps(self, tree: str) -> StepCosts:
        return self.chains if tree == "chain" else self.trees

    def speeds(self, lengths: Lengths, requests: int, context: int = 0) -> dict[Size, np.ndarray]:
        """A request's tokens a second, for each size whose steps are known at this load."""
        return {
            (tree, nodes): length / self.steps(tree).at(nodes, requests, context)
            for (tree, nodes), length in lengths.items()
            if self.steps(tree).covers(nodes, requests)
        }

    def fastest(self, lengths: Lengths, tree: str, requests: int, context: int = 0) -> tuple[int, np.ndarray]:
        """One tree's best size, which may be 0, and its speed. Item 0 of an array decides."""
        sizes = {size: length for size, length in lengths.items() if size[0] == tree}
        plain = np.ones_like(next(iter(sizes.values()))) / self.steps(tree).at(0, requests, context)
        speeds = {(tree, 0): plain} | self.speeds(sizes, requests, context)
        best = max(speeds, key=lambda size: speeds[size][0])
        return best[1], speeds[best]


# Milliseconds on an H200 at Qwen3.6-27B's shapes. First all of the target's matrix products, by their rows.
PRODUCTS = {1: 12.9, 16: 13.4, 32: 13.4, 64: 13.8, 128: 14.6, 256: 21.6}
# Then whole steps of 1, 2, 4, 8 and 16 requests in vLLM 0.35, the builder included. The chains are `dflash`.
PLAIN_STEPS = (14.8, 15.0, 15.4, 15.8, 16.4)
CHAIN_STEPS = {7: (17.8, 18.2, 19.2, 21.3, 26.3), 15: (18.2, 19.2, 21.6, 25.8, 39.6)}
TREE_STEPS = {15: (19.2, 19.9, 21.8, 26.1, 39.0), 63: (20.7, 23.8, 34.2, 60.2, 146.9)}
LOADS = np.array([1, 2, 4, 8, 16, 32, 64])
# An estimate for what a tree's step has gained since: building 63 nodes at any size, and sorting them all.
SHARING = 0.1


def _products(size: int) -> np.ndarray:
    """By load. Past the measured rows they cost in proportion."""
    rows = LOADS * (size + 1)
    return np.interp(rows, list(PRODUCTS), list(PRODUCTS.values())) * np.maximum(1, rows / max(PRODUCTS))


def _rest(size: int, steps: Sequence[float]) -> np.ndarray:
    """By load: a step without its products. Past the measured loads it goes on rising as it did last."""
    rest = steps - _products(size)[: len(steps)]
    slope = (rest[-1] - rest[-2]) / (LOADS[len(steps) - 1] - LOADS[len(steps) - 2])
    return np.append(rest, rest[-1] + slope * (LOADS[len(steps) :] - LOADS[len(steps) - 1]))


def _h200() -> Prices:
    """The measured steps, and estimates for other sizes and loads: their rest is linear in the size."""
    chain_7, chain_15 = (_rest(*measured) for measured in CHAIN_STEPS.items())
    tree_15, tree_63 = (_rest(*measured) for measured in TREE_STEPS.items())
    chains = {size: chain_7 + (chain_15 - chain_7) * (size - 7) / 8 for size in range(1, 16)}
    # A small tree is charged its chain, and all that a tree of 15 cost over a chain of 15.
    trees = {size: chains[size] + np.maximum(tree_15 - chain_15, 0) for size in range(1, 15)}
    trees |= {size: tree_15 + (tree_63 - tree_15) * (size - 15) / 48 for size in (15, 31, 63)}

    def steps(rests: Mapping[int, np.ndarray], extra: float) -> StepCosts:
        ms = {0: _products(0) + _rest(0, PLAIN_STEPS)}
        ms |= {size: _products(size) + rest + extra for size, rest in rests.items()}
        seconds = {
            size: dict(zip(LOADS.tolist(), (row / 1000).tolist(), strict=True)) for size, row in ms.items()
        }
        return StepCosts(seconds, context=1024)

    return Prices("an H200's steps at Qwen3.6-27B's shapes", steps(chains, 0), steps(trees, SHARING))


H200 = _h200()
