"""What each tree's steps cost on one device, and the speeds that accept lengths have there."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ddtree.costs import StepCosts

from .speeds import Cost

Size = tuple[str, int]  # a tree, and its drafted nodes
USUAL_BUDGETS = (3, 7, 15, 31, 63)  # the sizes among which a server chooses by default
CLEAR_GAIN = 1.02  # A smaller gain in speed is not worth a change.


@dataclass(frozen=True)
class Prices:
    source: str  # where the times come from, for the reader
    chains: StepCosts
    trees: StepCosts

    @classmethod
    def of(cls, costs: Sequence[Cost], source: str) -> "Prices | None":
        """From timed rounds at their shortest context, if they have plain steps, chains and `ddtree`."""
        context = min((cost.context for cost in costs), default=0)
        tables: dict[str, dict[int, dict[int, float]]] = {}
        # Of several block sizes, the largest comes last and stays.
        for cost in sorted(costs, key=lambda cost: (cost.concurrency, cost.block_size or 0)):
            if cost.context == context:
                row = tables.setdefault(cost.tree, {}).setdefault(cost.nodes, {})
                row[cost.concurrency] = cost.ms.value / 1000
        if not tables.keys() >= {"plain", "chain", "ddtree"} or 0 not in tables["plain"]:
            return None
        return cls(
            source, *(StepCosts(tables["plain"] | tables[tree], context) for tree in ("chain", "ddtree"))
        )

    @property
    def loads(self) -> list[int]:
        """The counts of requests that were timed."""
        return list(self.trees.seconds[0])

    def steps(self, tree: str) -> StepCosts:
        return self.chains if tree == "chain" else self.trees

    def speeds(
        self, lengths: Mapping[Size, np.ndarray], requests: int, context: int = 0
    ) -> dict[Size, np.ndarray]:
        """A request's tokens a second, for each size whose steps are known at this load."""
        return {
            (tree, nodes): length / self.steps(tree).at(nodes, requests, context)
            for (tree, nodes), length in lengths.items()
            if self.steps(tree).covers(nodes, requests)
        }

    def fastest(
        self, lengths: Mapping[Size, np.ndarray], tree: str, requests: int, context: int = 0
    ) -> tuple[int, np.ndarray]:
        """One tree's best size, which may be 0, and its speed. Item 0 of an array decides."""
        sizes = {size: length for size, length in lengths.items() if size[0] == tree}
        plain = np.ones_like(next(iter(sizes.values()))) / self.steps(tree).at(0, requests, context)
        speeds = {(tree, 0): plain} | self.speeds(sizes, requests, context)
        best = max(speeds, key=lambda size: speeds[size][0])
        return best[1], speeds[best]


def _h200(milliseconds: Mapping[int, Sequence[float]]) -> StepCosts:
    rows = {0: (14.8, 15.0, 15.4, 15.8, 16.4), **milliseconds}
    return StepCosts(
        {size: {2**i: ms / 1000 for i, ms in enumerate(row)} for size, row in rows.items()}, 1024
    )


# Steps of 1, 2, 4, 8 and 16 requests in vLLM 0.35; the chains are its own `dflash`. A tree of 7 was not
# timed, and is charged the chain of 7 plus all that a tree of 15 cost over its chain.
H200 = Prices(
    "an H200's steps at Qwen3.6-27B's shapes",
    chains=_h200({7: (17.8, 18.2, 19.2, 21.3, 26.3), 15: (18.2, 19.2, 21.6, 25.8, 39.6)}),
    trees=_h200(
        {
            7: (18.8, 18.9, 19.4, 21.6, 26.3),
            15: (19.2, 19.9, 21.8, 26.1, 39.0),
            63: (20.7, 23.8, 34.2, 60.2, 146.9),
        }
    ),
)
