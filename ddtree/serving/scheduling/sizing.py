"""How many nodes a step verifies. This module imports neither vLLM nor torch.

A step's rows are nearly free up to some count and cost in proportion beyond it, so the best size falls as
requests are added. Every prefix of a tree is a tree, so the size can be chosen after drafting.
A size is a step's mean drafted nodes a request: B requests take B (size + 1) rows. Size 0 is plain decoding.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ...costs import SIZES, SMALL_REACH, StepCosts, reach_of

# Passes larger than these are bound by arithmetic on any GPU, so `auto` spends no memory on them.
MAX_TARGET_ROWS = 1024
MAX_DRAFTER_ROWS = 2048
LARGE_TREE_ROWS = 256  # Nodes past the first 15 pay only while rows are nearly free. Beyond, none are built.
FREE_ROWS = 128  # what a step's trees may take while its costs are not known

HALF_LIFE_STEPS = 512  # of what has been seen of the traffic
PRIOR_ROUNDS = 8  # the weight of the assumption that a node is as good as the one before it
SPREAD = 0.5  # a round's standard deviation in tokens, roughly, as a share of the accept length


@dataclass(frozen=True)
class Ladder:
    """The sizes that a server's steps may take. Each gets buffers and graphs."""

    most_requests: Mapping[int, int]  # by size: the largest batch that may take it
    chain_size: int  # nodes in a whole chain
    max_tokens: int  # the scheduler's bound on a step's rows
    prescribed: Sequence[int] | None = None  # the size for each count of requests, if the user has set it
    shared_up_to: int = 0  # the nodes of a whole tree if requests share a step's rows, else 0

    @classmethod
    def automatic(
        cls, budget: int, depth: int, block_size: int, max_requests: int, max_tokens: int
    ) -> "Ladder":
        """For trees of up to `budget` nodes, from blocks of `block_size` rows that predict `depth` tokens."""
        chain_size = min(depth, budget)
        sizes = {budget, chain_size, *(size for size in SIZES if size < budget)}
        most_drafted = min(max_requests, MAX_DRAFTER_ROWS // block_size)
        most_requests = {}
        for size in sorted(sizes):
            rows = MAX_TARGET_ROWS if size <= max(SMALL_REACH, chain_size) else LARGE_TREE_ROWS
            most_requests[size] = max(1, min(most_drafted, min(rows, max_tokens) // (size + 1)))
        return cls(most_requests | {0: max_requests}, chain_size, max_tokens)

    @classmethod
    def from_table(cls, sizes: Sequence[int], depth: int, max_tokens: int) -> "Ladder":
        """A batch of n requests takes sizes[n]. sizes[0] is not used."""
        most_requests = {}
        for requests, size in enumerate(sizes[1:], start=1):
            most_requests[size] = most_requests[min(size, depth)] = requests
        return cls(most_requests, min(depth, max(most_requests)), max_tokens, sizes)

    def with_room_for(self, other: "Ladder") -> "Ladder":
        """It chooses as before, and has the buffers and graphs to time the other's steps too."""
        sizes = sorted(self.most_requests.keys() | other.most_requests.keys())
        most = {
            size: max(self.most_requests.get(size, 0), other.most_requests.get(size, 0)) for size in sizes
        }
        return replace(self, most_requests=most)

    def sizes_for(self, requests: int) -> list[int]:
        return sorted(size for size, most in self.most_requests.items() if requests <= most)

    def reach(self, size: int, requests: int) -> int:
        """The most nodes that one request can get in a step of this size."""
        return max(size, min(reach_of(size, requests), self.shared_up_to))

    def room(self, size: int, requests: int, tokens: int, block_size: int) -> int:
        """The nodes to schedule for each request, in a step of up to `tokens`.

        vLLM counts them all against the step, used or not. So prompts keep half of it if the trees' true rows
        leave that much, in whole cache blocks, since a hybrid takes no other chunks.
        """
        blocks_left = (tokens - requests * (size + 1)) // block_size
        for_prompts = block_size * min(blocks_left, math.ceil(tokens / 2 / block_size))
        spare = (tokens - max(for_prompts, 0)) // requests - 1
        return max(size, min(self.reach(size, requests), spare))

    def graph_size(self, requests: int, nodes: int, most_nodes: int) -> int | None:
        """The smallest size whose graph holds these trees: `nodes` in all, and up to `most_nodes` in one."""
        for size in self.sizes_for(requests):
            has_rows = nodes <= requests * size and requests * (size + 1) <= self.max_rows
            if has_rows and most_nodes <= self.reach(size, requests):
                return size
        return None

    @property
    def most_drafted(self) -> int:
        """The largest batch that has trees."""
        return max((most for size, most in self.most_requests.items() if size), default=1)

    @property
    def max_rows(self) -> int:
        """The most rows that a step's trees take together."""
        rows = (most * (size + 1) for size, most in self.most_requests.items() if size)
        return min(max(rows, default=1), self.max_tokens)


class Tiers:
    """How often the walk has lately accepted a node of each tier: the smallest size that verifies the node.

    A tier that is seldom verified is taken to be as good as the one before it, which is the most that it can
    be in best-first trees. Old rounds fade, so a size that might pay is tried again now and then.
    """

    def __init__(self, budget: int) -> None:
        self.verified = np.zeros(budget + 1)  # rounds, by tier
        self.accepted = np.zeros(budget + 1)

    def observe(self, size: int, tiers: Sequence[int] | np.ndarray) -> None:
        """One request's round in a step of `size`, with the tier of each node that it accepted."""
        self.verified[: size + 1] += 1
        np.add.at(self.accepted, np.minimum(tiers, size), 1)

    def fade(self) -> None:
        """Call once a step."""
        self.verified *= 0.5 ** (1 / HALF_LIFE_STEPS)
        self.accepted *= 0.5 ** (1 / HALF_LIFE_STEPS)

    def accept_lengths(self) -> list[float]:
        """The tokens of a round at each size from 0, one standard error above what is expected.

        Without that margin, a few unlucky rounds would shut a good size out, and nothing would correct them.
        """
        chance = expected = 1.0
        lengths = [1.0]
        for accepted, verified in zip(self.accepted[1:].tolist(), self.verified[1:].tolist(), strict=True):
            chance = (accepted + PRIOR_ROUNDS * chance) / (verified + PRIOR_ROUNDS)
            expected += chance
            lengths.append(expected * (1 + SPREAD / math.sqrt(verified + 1)))
        return lengths


class Sizer:
    """Chooses the size with the most expected tokens per second."""

    def __init__(self, ladder: Ladder, costs: StepCosts | None = None) -> None:
        self.ladder = ladder
        self.costs = costs
        self.tiers = Tiers(max(ladder.most_requests))

    def choose(self, requests: int, context: int = 0, only_chains: bool = False) -> int:
        """The size for a step of `requests`, whose contexts have a mean of `context` tokens."""
        ladder, costs = self.ladder, self.costs
        largest = ladder.chain_size if only_chains else max(ladder.most_requests)
        if ladder.prescribed is not None:
            return min(ladder.prescribed[requests], largest)

        sizes = [size for size in ladder.sizes_for(requests) if size <= largest]
        timed = [size for size in sizes if costs and size in costs.seconds]
        if not costs or not timed:
            return max(size for size in sizes if size == 0 or requests * (size + 1) <= FREE_ROWS)
        lengths = self.tiers.accept_lengths()
        return max(timed, key=lambda size: lengths[size] / costs.at(size, requests, context))
