"""What a server counts of its own rounds: the `ddtree:*` series, and a log line with the trees' gain.

It runs in the scheduler, on what arrives with each step's tokens. This module imports neither vLLM nor torch.
"""

import time
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from ..series import ACCEPTED, CHAIN_ACCEPTED, FALLBACKS, INFO, ROUNDS, Series

REPORT_SECONDS = 60.0
LEAST_ROUNDS = 100  # of a logged gain


@dataclass(frozen=True)
class Serving:
    """What the workers serve."""

    tree: str
    budget: int
    head: str
    kernels: str
    max_depth: int  # of a tree
    block_depth: int  # the positions that the drafter predicts


class RoundTally:
    def __init__(self, log: Callable[[str], None]) -> None:
        self.log = log
        self.unsent: Counter[tuple[str, ...]] = Counter()  # by a series' name and its labels
        self.fallbacks: Mapping[str, int] = {}  # since the start, by cause
        # By request, the chains that its text has followed so far, as the matched depth and the other tokens.
        # A chain may be right past the end of a round's tokens, so later rounds decide it.
        self.open_chains: dict[str, list[tuple[int, list[int]]]] = {}
        self.unlogged: Counter[Series] = Counter()
        self.logged_at = time.monotonic()

    def begin(self, serving: Serving) -> None:
        """Put what is served on the page, and every depth at 0."""
        self.unsent[INFO.name, serving.tree, str(serving.budget), serving.head, serving.kernels] = 1
        self.add(ROUNDS, count=0)
        for series, deepest in ((ACCEPTED, serving.max_depth), (CHAIN_ACCEPTED, serving.block_depth)):
            for depth in range(1, deepest + 1):
                self.add(series, depth, count=0)

    def add(self, series: Series, *labels: object, count: int = 1) -> None:
        self.unsent[(series.name, *map(str, labels))] += count
        self.unlogged[series] += count

    def count_fallbacks(self, totals: Mapping[str, int]) -> None:
        for cause, total in totals.items():
            if total != self.fallbacks.get(cause):
                self.add(FALLBACKS, cause, count=total - self.fallbacks.get(cause, 0))
        self.fallbacks = totals

    def count_tokens(self, request_id: str, tokens: list[int], chain: list[int] | None) -> None:
        """A request's tokens of one step. `chain` has the drafter's first choices, if it had a draft."""
        chains = self.open_chains.pop(request_id, [])
        if chain is not None:
            chains.append((0, chain))
            self.add(ROUNDS)
            for depth in range(1, len(tokens)):  # The last token is the target's own.
                self.add(ACCEPTED, depth)
        for token in tokens:
            chains = [(depth + 1, rest[1:]) for depth, rest in chains if rest[:1] == [token]]
            for depth, _ in chains:
                self.add(CHAIN_ACCEPTED, depth)
        if chains:
            self.open_chains[request_id] = chains

    def take_unsent(self) -> Counter[tuple[str, ...]]:
        unsent, self.unsent = self.unsent, Counter()
        return unsent

    def log_when_due(self) -> None:
        rounds = self.unlogged[ROUNDS]
        if rounds < LEAST_ROUNDS or time.monotonic() - self.logged_at < REPORT_SECONDS:
            return
        tree = 1 + self.unlogged[ACCEPTED] / rounds
        chain = 1 + self.unlogged[CHAIN_ACCEPTED] / rounds
        line = (
            f"ddtree gave {tree:.2f} tokens a round over the last {rounds} rounds, {tree / chain:.2f} times "
            f"the {chain:.2f} of the drafter's whole chain."
        )
        if causes := [f"{cause} {total}" for cause, total in self.fallbacks.items() if total]:
            line += f" Fall-backs since the start: {', '.join(causes)}."
        self.log(line)
        self.unlogged.clear()
        self.logged_at = time.monotonic()
