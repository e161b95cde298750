"""The one model of what a step costs, shared by a server's scheduler and by every predicted speed.

A size is a step's mean drafted nodes a request: B requests take B (size + 1) rows. Size 0 is plain decoding.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

# What one token of a request's context adds to a step, as a share of a lone plain step. These are estimates
# from FlashAttention 3 on an H200 at Qwen3.6-27B's shapes: it reads the cache once, or is bound by its rows.
READING_SHARE = 1.05e-6
ROW_SHARE = 3.9e-8

# The sizes that a server chooses among. Under load a node more or less changes the speed by about 2%, so the
# small ones lie close. With the root, the others fill the tiles of a matrix product.
SIZES = (3, 4, 5, 6, 7, 9, 11, 15, 31, 63, 127, 255, 511)
SMALL_REACH, LARGE_REACH = 15, 63  # With the root, they fill the DeltaNet kernel's smallest and largest tile.


def reach_of(size: int, requests: int) -> int:
    """The most nodes that one request gets when a step's rows are shared.

    Sharing pays below 15 nodes. Above that it only hands on the rows that a chain can't use.
    """
    if requests == 1 or size == 0:
        return size
    return max(size, SMALL_REACH if size <= SMALL_REACH else LARGE_REACH)


@dataclass(frozen=True)
class StepCosts:
    """Measured seconds of a whole step: verifying, sampling, committing and drafting."""

    seconds: Mapping[int, Mapping[int, float]]  # by size, then by a rising count of requests
    context: int = 0  # the tokens that each timed request had
    # By size, where a long context was timed too: the seconds that each token of a request's context adds.
    per_token: Mapping[int, float] = field(default_factory=dict)

    def at(self, size: int, requests: int, context: int = 0) -> float:
        """The seconds of a step. What wasn't timed is estimated from what was."""
        seconds = self._timed(size, requests) if size in self.seconds else self._between(size, requests)
        estimate = max(READING_SHARE, ROW_SHARE * (size + 1)) * self._timed(0, 1)
        return seconds + requests * max(context - self.context, 0) * self.per_token.get(size, estimate)

    def covers(self, size: int, requests: int) -> bool:
        """Whether a step at least this large was timed."""
        return any(timed >= size and max(row) >= requests for timed, row in self.seconds.items())

    def _timed(self, size: int, requests: int) -> float:
        """Linear between the measured counts, and in proportion past the last."""
        counts = list(self.seconds[size])
        within = np.interp(requests, counts, list(self.seconds[size].values()))
        return float(within) * max(1, requests / counts[-1])

    def _between(self, size: int, requests: int) -> float:
        """On the line through the nearest timed sizes. A plain step has no drafter, and is only a floor."""
        timed = sorted(self.seconds.keys() - {0})
        above = min(max(int(np.searchsorted(timed, size)), 1), len(timed) - 1)
        small, large = timed[above - 1], timed[above]
        slope = (self._timed(large, requests) - self._timed(small, requests)) / max(large - small, 1)
        return max(self._timed(small, requests) + slope * (size - small), self._timed(0, requests))

    def __str__(self) -> str:
        counts = sorted({count for row in self.seconds.values() for count in row})
        lines = ["requests  " + "".join(f"{count:8}" for count in counts)]
        lines[0] += "  for 100k of context" if self.per_token else ""
        for size, row in sorted(self.seconds.items()):
            cells = (f"{row[count] * 1000:8.1f}" if count in row else " " * 8 for count in counts)
            longer = f"{self.per_token[size] * 1e8:+21.1f}" if size in self.per_token else ""
            lines.append(f"{size:4} nodes{''.join(cells)}{longer}".rstrip())
        return "\n".join(lines)
