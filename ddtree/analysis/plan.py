"""One flag for a server whose load varies, priced on its own recorded traffic."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from ddtree.costs import StepCosts
from ddtree.errors import DDTreeError
from ddtree.recordings.served import ServedRecording
from ddtree.recordings.served.format import Server
from ddtree.serving.flags import speculative_config
from ddtree.tree import DEFAULT_BUDGET

from .acceptance import accept_length_draws
from .diagnosis.judge import MIN_PROMPTS
from .diagnosis.verdict import MIN_ROUNDS
from .points import Histograms
from .prices import CLEAR_GAIN, H200, Prices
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


def server_prices(server: Server) -> Prices:
    """Its own steps, if it timed them. vLLM's chains are taken to be as much cheaper as on the H200."""
    if len(server.step_seconds) < 2 or 0 not in server.step_seconds:
        return H200

    def discount(requests: int) -> float:
        return min(H200.chains.at(15, requests) / H200.trees.at(15, requests), 1)

    chains = {
        size: {requests: seconds * (discount(requests) if size else 1) for requests, seconds in row.items()}
        for size, row in server.step_seconds.items()
    }
    return Prices(
        f"the steps that the server timed at its start ({server.device})",
        chains=StepCosts(chains, server.step_context),
        trees=StepCosts(server.step_seconds, server.step_context),
    )


def own_chain(server: Server, tokens: int | None) -> int:
    """The length of the chain that the operator would serve otherwise."""
    depth = server.drafter.depth
    if tokens and tokens > depth:
        raise DDTreeError(f"sweep.served_chain is {tokens}, and the recorded drafter drafts {depth} tokens")
    return tokens or depth


def plan(
    traffic: ServedRecording,
    points: Histograms,
    head: str | Path | None,
    served_chain: int,
    shown_loads: Sequence[int] | None = None,
) -> Plan:
    """`points` are estimates on some of the traffic, the chain's among them, and `head` is adaptive's."""
    server = traffic.server
    prices = server_prices(server)
    lengths = {(setting.tree, setting.nodes): accept_length_draws(each) for setting, each in points.items()}
    trees = [tree for tree in dict.fromkeys(tree for tree, _ in lengths) if tree != "chain"] or ["chain"]
    outputs = np.array([request.output_length for request in traffic.requests])
    context = round(
        np.average([request.length for request in traffic.requests] - outputs / 2, weights=outputs)
    )
    chain_histograms = next(each for setting, each in points.items() if setting.tree == "chain")
    rounds = traffic.rounds()
    missing = (
        max(MIN_ROUNDS - sum(map(sum, chain_histograms)), 0),
        max(MIN_PROMPTS - len(chain_histograms), 0),
    )

    def unpriced(tree: str) -> Plan:
        return Plan(tree, _config(server, tree, head), served_chain, context, prices.source, *missing)

    if any(missing):
        return unpriced(
            "adaptive" if (head or server.tree == "adaptive") and "adaptive" in trees else trees[0]
        )

    def best_speed(tree: str, requests: int) -> np.ndarray:
        return prices.fastest(lengths, tree, requests, context)[1]

    def served_speed(requests: int) -> np.ndarray:
        return lengths["chain", served_chain] / prices.chains.at(served_chain, requests, context)

    tokens = {
        load: count for load, count in enumerate(np.bincount(rounds["load"], rounds["emitted"])) if count
    }
    # [1 + DRAWS] each: the seconds that requests would wait for all these tokens
    waits = {
        tree: sum(n / best_speed(tree, load) for load, n in tokens.items()) for tree in ("chain", *trees)
    }
    served_wait = sum(n / served_speed(load) for load, n in tokens.items())
    tree = _simplest_of_the_fastest({tree: waits[tree] for tree in trees})
    shown_loads = shown_loads or [1, int(np.median(rounds["load"])), max(tokens)]
    return replace(
        unpriced(tree),
        over_best_chain=Estimate.of(waits["chain"] / waits[tree]),
        over_served_chain=Estimate.of(served_wait / waits[tree]),
        loads=[
            PricedLoad(
                requests,
                nodes=prices.fastest(lengths, tree, requests, context)[0],
                over_best_chain=Estimate.of(best_speed(tree, requests) / best_speed("chain", requests)),
                over_served_chain=Estimate.of(best_speed(tree, requests) / served_speed(requests)),
            )
            for requests in sorted(set(shown_loads))
        ],
    )


def _simplest_of_the_fastest(waits: Mapping[str, Any]) -> str:
    """`ddtree` has the cheapest builder, so another tree must clearly beat it."""
    fastest = min(waits, key=lambda tree: waits[tree][0])
    gain = Estimate.of(waits.get("ddtree", waits[fastest]) / waits[fastest])
    is_clear = gain.value >= CLEAR_GAIN and not gain.low <= 1
    return fastest if is_clear or "ddtree" not in waits else "ddtree"


def _config(server: Server, tree: str, head: str | Path | None) -> dict[str, Any]:
    """The server's drafter with this tree, whose size follows the load."""
    drafter = server.drafter
    is_resized = server.tree != "chain" and server.budget != DEFAULT_BUDGET  # perhaps lowered to save memory
    return speculative_config(
        drafter.path,
        drafter.revision,
        server.budget if is_resized else None,
        tree=tree,
        head=head,
        block_size=drafter.block_size if drafter.block_size != drafter.trained_block_size else None,
        shortlist=drafter.shortlist,
    )
