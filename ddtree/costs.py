"""The one model of what a step costs, shared by a server's scheduler and by every predicted speed.

A size counts drafted nodes: a request of size n takes n + 1 rows, and size 0 is plain decoding.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

# What one token of a request's context adds to a step, as a share of a lone plain step. These are estimates
# from FlashAttention 3 on an H200 at Qwen3.6-27B's shapes: it reads the cache once, or is bound by its rows.
READING_SHARE = 1.05e-6
ROW_SHARE = 3.9e-8


@dataclass(frozen=True)
class StepCosts:
    """Measured seconds of a whole step: verifying, sampling, committing and drafting."""

    seconds: Mapping[int, Mapping[int, float]]  # by size, then by a rising count of requests
    context: int = 0  # the tokens that each timed request had

    def at(self, size: int, requests: int, context: int = 0) -> float:
        """The seconds of a step. What wasn't timed is estimated from what was."""
        seconds = self._timed(size, requests) if size in self.seconds else self._between(size, requests)
        if context > self.context:
            share = max(READING_SHARE, ROW_SHARE * (size + 1))
            seconds += requests * (context - self.context) * share * self._timed(0, 1)
        return seconds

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
        above = min(max(np.searchsorted(timed, size), 1), len(timed) - 1)
        small, large = timed[above - 1], timed[above]
        slope = (self._timed(large, requests) - self._timed(small, requests)) / max(large - small, 1)
        return max(self._timed(small, requests) + slope * (size - small), self._timed(0, requests))

    def __str__(self) -> str:
        counts = sorted({count for row in self.seconds.values() for count in row})
        lines = ["requests  " + "".join(f"{count:8}" for count in counts)]
        for size, row in sorted(self.seconds.items()):
            cells = (f"{row[count] * 1000:8.1f}" if count in row else " " * 8 for count in counts)
            lines.append(f"{size:4} nodes" + "".join(cells).rstrip())
        return "\n".join(lines)
