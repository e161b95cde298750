"""One round of a run, chosen to be drawn."""

import math
from dataclasses import dataclass
from typing import Any

from ddtree.builders import Builder
from ddtree.recordings import Rounds, Trace

from ..decoded import decode
from ..replay import tree_at

DRAWN_NODES = 32
CONTEXT = 12  # tokens shown before a round
QUOTE = 6  # tokens in a row that count as quoting the prompt
CANDIDATES = 4  # of a prompt's longest rounds, whose trees are built to see whether they branch


@dataclass(frozen=True)
class ExampleNode:
    node: int
    parent: int
    text: str
    chance: float


@dataclass(frozen=True)
class ExampleRound:
    branches: bool  # whether the accepted path leaves the first choices
    quotes: bool  # whether what is shown quotes the prompt
    context: str
    size: int  # drafted nodes, of which only the first are in `nodes`
    nodes: list[ExampleNode]
    path: list[int]
    next: str  # the target's token after `path`

    @property
    def interest(self) -> tuple[bool, bool, int]:
        return not self.quotes, self.branches, len(self.path)


def example_round(trace: Trace, builder: Builder, rounds: Rounds, tokenizer: Any) -> ExampleRound:
    """One of the prompt's longest rounds, by preference one that the first choices alone would have lost.

    Reports get shared, and copying is no typical round, so one that quotes the prompt is the last resort.
    """
    output = trace.output.tolist()
    in_prompt = _runs(trace.tokens[: trace.prompt_length].tolist())

    def quotes(anchor: int, emitted: int) -> bool:
        start = max(anchor - CONTEXT - (QUOTE - 1), 0)
        return not in_prompt.isdisjoint(_runs(output[start : anchor + emitted + QUOTE - 1]))

    def describe(anchor: int, emitted: int) -> ExampleRound:
        tree, followed = tree_at(trace, builder, anchor)
        path = followed[:emitted]
        graph = tree.to_networkx()
        parents = tree.parent[0].tolist()
        nodes = [
            ExampleNode(node, parents[node], decode(tokenizer, [about["token"]]), _chance(about["score"]))
            for node, about in graph.nodes(data=True)
            if node <= DRAWN_NODES or node in path
        ]
        return ExampleRound(
            branches=any(parents.index(parents[node]) != node for node in path),
            quotes=quotes(anchor, emitted),
            context=decode(tokenizer, output[max(anchor - CONTEXT, 0) : anchor]),
            size=len(graph) - 1,
            nodes=nodes,
            path=path,
            next=decode(tokenizer, [output[anchor + emitted - 1]]),
        )

    spans = zip(rounds.anchors.tolist(), rounds.emitted.tolist(), strict=True)
    longest = sorted(spans, key=lambda span: (quotes(*span), -span[1]))[:CANDIDATES]
    return max((describe(*span) for span in longest), key=lambda example: example.interest)


def _chance(score: float) -> float:
    """A user's builder may score its nodes on another scale than log-probability."""
    return round(math.exp(min(0.0, score)), 3)


def _runs(tokens: list[int]) -> set[tuple[int, ...]]:
    return {tuple(tokens[start : start + QUOTE]) for start in range(len(tokens) - QUOTE + 1)}
