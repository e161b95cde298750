"""One flag for a server whose load varies, priced on its own recorded traffic."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from ddtree.builders import TreeSpec
from ddtree.errors import DDTreeError
from ddtree.recordings.served import ServedRecording
from ddtree.recordings.served.format import Server
from ddtree.serving.flags import speculative_config
from ddtree.tree import DEFAULT_BUDGET

from .acceptance import accept_length_draws
from .diagnosis.verdict import MIN_PROMPTS, MIN_ROUNDS
from .points import Points
from .prices import CLEAR_GAIN, USUAL_BUDGETS, Prices
from .statistics import Estimate


@dataclass(frozen=True)
class PricedLoad:
    requests: int
    nodes: int  # the size that the server would choose
    over_best_chain: Estimate
    over_served_chain: Estimate


@dataclass(frozen=True)
class Plan:
    tree: str
    speculative_config: dict[str, Any]
    served_chain: int  # the tokens of the operator's own chain
    context: int  # the mean over the traffic's output tokens
    costs: str  # where they come from
    missing_rounds: int  # While either is above 0, no speed is given.
    missing_requests: int
    # Speeds over the whole traffic, each token at the load that it met.
    over_best_chain: Estimate | None = None
    over_served_chain: Estimate | None = None
    loads: list[PricedLoad] = field(default_factory=list)


@dataclass(frozen=True)
class Planner:
    traffic: ServedRecording  # all of it, which gives the loads and the contexts
    trees: Sequence[TreeSpec]  # to choose from
    served_chain: int | None = None  # the tokens of the operator's own chain; None is the whole block

    def __post_init__(self) -> None:
        if (self.served_chain or 0) > (depth := self.traffic.facts.depth):
            raise DDTreeError(
                f"sweep.served_chain is {self.served_chain}, and the drafter drafts {depth} tokens"
            )

    @property
    def chain_tokens(self) -> int:
        return self.served_chain or self.traffic.facts.depth

    def specs(self, budgets: Iterable[int] | None = None) -> list[TreeSpec]:
        """What a plan needs estimates of. Without `budgets`, they have the usual sizes and the timed ones."""
        sizes = set(budgets or {*USUAL_BUDGETS, *self.traffic.server.step_seconds} - {0})
        chains = [TreeSpec("chain", size) for size in sorted({*sizes, self.chain_tokens})]
        return chains + [replace(tree, budget=size) for tree in self.trees for size in sorted(sizes)]

    def plan(
        self,
        judged: ServedRecording,
        points: Points,
        head: str | Path | None,
        shown: Sequence[int] | None = None,
    ) -> Plan:
        """`points` are estimates of `specs` on `judged`, `head` is adaptive's, and `shown` are loads."""
        server = self.traffic.server
        prices = Prices.of_server(server)
        outputs = np.array([request.output_length for request in self.traffic.requests])
        ends = np.array([request.length for request in self.traffic.requests])
        context = round(np.average(ends - outputs / 2, weights=outputs))
        missing = max(MIN_ROUNDS - len(judged.rounds()["emitted"]), 0), max(MIN_PROMPTS - len(judged), 0)
        trees = {tree.name: tree for tree in self.trees if tree.name != "chain"}
        trees = trees or {"chain": TreeSpec("chain")}
        basis = self.chain_tokens, context, prices.source, *missing
        if any(missing):
            has_head = head or server.tree == "adaptive"
            tree = "adaptive" if has_head and "adaptive" in trees else next(iter(trees))
            return Plan(tree, _config(server, trees[tree], head), *basis)

        lengths = {(each.tree, each.nodes): accept_length_draws(counts) for each, counts in points.items()}
        rounds = self.traffic.rounds()
        tokens = np.bincount(rounds["load"], rounds["emitted"])  # by load
        loads = tokens.nonzero()[0].tolist()

        def wait(tree: str | None, requests: int) -> np.ndarray:
            """[1 + DRAWS]: a token's seconds at the tree's best size. None is the operator's own chain."""
            if tree:
                return 1 / prices.fastest(lengths, tree, requests, context)[1]
            size = self.chain_tokens
            return prices.chains.at(size, requests, context) / lengths["chain", size]

        def total_wait(tree: str | None) -> np.ndarray:
            return np.sum([tokens[load] * wait(tree, load) for load in loads], 0)

        waits = {tree: total_wait(tree) for tree in trees}
        tree = _simplest_of_the_fastest(waits)
        best, served = (Estimate.of(total_wait(chain) / waits[tree]) for chain in ("chain", None))
        rows = []
        for load in sorted(set(shown or [1, int(np.median(rounds["load"])), loads[-1]])):
            nodes, speed = prices.fastest(lengths, tree, load, context)
            gains = (Estimate.of(speed * wait(chain, load)) for chain in ("chain", None))
            rows.append(PricedLoad(load, nodes, *gains))
        return Plan(tree, _config(server, trees[tree], head), *basis, best, served, rows)


def _simplest_of_the_fastest(waits: Mapping[str, Any]) -> str:
    """`ddtree` has the cheapest builder, so another tree must clearly beat it."""
    fastest = min(waits, key=lambda tree: waits[tree][0])
    gain = Estimate.of(waits.get("ddtree", waits[fastest]) / waits[fastest])
    is_clear = gain.value >= CLEAR_GAIN and not gain.low <= 1
    return fastest if is_clear or "ddtree" not in waits else "ddtree"


def _config(server: Server, tree: TreeSpec, head: str | Path | None) -> dict[str, Any]:
    """The server's drafter with this tree, whose size follows the load."""
    drafter = server.drafter
    is_resized = server.tree != "chain" and server.budget != DEFAULT_BUDGET  # perhaps lowered to save memory
    return speculative_config(
        drafter.path,
        drafter.revision,
        server.budget if is_resized else None,
        tree=tree.name,
        options=tree.options or None,
        head=head,
        block_size=drafter.block_size if drafter.block_size != drafter.trained_block_size else None,
        shortlist=drafter.shortlist,
    )
