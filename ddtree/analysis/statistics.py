"""Acceptance statistics, from the number of tokens that each round emitted."""

from collections.abc import Sequence

import numpy as np

DRAWS = 1000


def survival(accept_lengths: Sequence[int], depth: int) -> list[float]:
    """Item d - 1 is the share of rounds that accepted at least d drafted tokens.

    A round's last token is the target's own, so a round that emitted n accepted n - 1.
    """
    lengths = np.asarray(accept_lengths)
    return [float((lengths > d).mean()) for d in range(1, depth + 1)]


def conditional(shares: Sequence[float]) -> list[float]:
    """Acceptance at each depth given the depth before; NaN where no round got that far."""
    return [
        now / before if before else float("nan") for before, now in zip([1.0, *shares], shares, strict=False)
    ]


class Bootstrap:
    """Resamples whole prompts, because the rounds of one prompt aren't independent."""

    def __init__(self, prompts: int, seed: int = 0) -> None:
        drawn = np.random.default_rng(seed).multinomial(prompts, np.full(prompts, 1 / prompts), DRAWS)
        self.weights = np.vstack([np.ones(prompts), drawn])

    def totals(self, counts: np.ndarray) -> np.ndarray:
        """From [prompts, ...] to [1 + DRAWS, ...]: the true sum, then that of each resample."""
        return np.tensordot(self.weights, counts, 1)


def ratio(above: np.ndarray, below: np.ndarray) -> np.ndarray:
    """NaN where `below` is 0."""
    return above / np.where(below > 0, below, np.nan)


def estimate(values: np.ndarray) -> dict[str, float | None]:
    """A statistic of `Bootstrap.totals` [1 + DRAWS], with its 95% interval. None stands for no data."""
    drawn = values[1:][np.isfinite(values[1:])]
    if not (np.isfinite(values[0]) and len(drawn)):
        return {"value": None, "low": None, "high": None}
    low, high = np.percentile(drawn, [2.5, 97.5])
    return {"value": round(float(values[0]), 4), "low": round(float(low), 4), "high": round(float(high), 4)}


def spread(runs: Sequence[float]) -> dict[str, float]:
    """Repeated timings as their median, lowest and highest."""
    found = {"value": np.median(runs), "low": min(runs), "high": max(runs)}
    return {name: float(f"{value:.5g}") for name, value in found.items()}
