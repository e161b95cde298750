"""Estimates with 95% intervals. NaN stands for a number that the data can't give, and is stored as null."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import cache, lru_cache
from typing import Annotated, Any

import numpy as np
from pydantic import BeforeValidator, PlainSerializer

DRAWS = 1000
Z_95 = 1.96
Conversations = Sequence[int] | np.ndarray  # a number for each prompt; empty if each stands alone

Number = Annotated[
    float,
    BeforeValidator(lambda stored: math.nan if stored is None else stored),
    PlainSerializer(lambda number: None if math.isnan(number) else float(number)),
]


@dataclass(frozen=True)
class Estimate:
    value: Number = math.nan
    low: Number = math.nan
    high: Number = math.nan

    @classmethod
    def of(cls, draws: np.ndarray) -> "Estimate":
        """From a statistic of `Bootstrap.totals`, [1 + DRAWS].

        Resamples that all agree, as those of one prompt do, say nothing of the error and give no interval.
        """
        if not np.isfinite(draws[0]):
            return Estimate()
        value = round(float(draws[0]), 4)
        resampled = draws[1:][np.isfinite(draws[1:])]
        if not len(resampled):
            return Estimate(value)
        low, high = np.percentile(resampled, [2.5, 97.5]).round(4).tolist()
        return Estimate(value, low, high) if low < high else Estimate(value)

    @classmethod
    def binomial(cls, hits: float, tries: float) -> "Estimate":
        """A share of independent tries, with Wilson's interval."""
        if not tries:
            return Estimate()
        centre = (hits + Z_95**2 / 2) / (tries + Z_95**2)
        half = Z_95 * math.sqrt(hits * (tries - hits) / tries + Z_95**2 / 4) / (tries + Z_95**2)
        return Estimate(*(round(float(x), 4) for x in (hits / tries, max(centre - half, 0), centre + half)))

    @classmethod
    def share(cls, hits: np.ndarray, tries: np.ndarray) -> "Estimate":
        """From `Bootstrap.totals`, each [1 + DRAWS]. It is never surer than independent tries would be."""
        resampled = cls.of(ratio(hits, tries))
        independent = cls.binomial(hits[0], tries[0])
        low = float(np.fmin(resampled.low, independent.low))
        high = float(np.fmax(resampled.high, independent.high))
        return Estimate(resampled.value, low, high)

    @classmethod
    def spread(cls, runs: Sequence[float]) -> "Estimate":
        """Repeated timings as their median, lowest and highest."""
        return Estimate(*(float(f"{x:.5g}") for x in (np.median(runs), min(runs), max(runs))))

    def over(self, other: "Estimate") -> "Estimate":
        """The ratio to an independent estimate. It has an interval only if both have."""
        value = self.value / other.value
        down = math.hypot(math.log(self.value / self.low), math.log(other.high / other.value))
        up = math.hypot(math.log(self.high / self.value), math.log(other.value / other.low))
        return Estimate(1, math.exp(-down), math.exp(up)).times(value)

    def times(self, factor: float) -> "Estimate":
        return Estimate(*(round(x * factor, 4) for x in (self.value, self.low, self.high)))

    def __format__(self, spec: str) -> str:
        """`f"{share:.0%}"` gives "45% (40% to 50%)"."""
        spec = spec or ".2f"
        if math.isnan(self.value):
            return ""
        if not self.low < self.high:
            return format(self.value, spec)
        return f"{self.value:{spec}} ({self.low:{spec}} to {self.high:{spec}})"

    def __str__(self) -> str:
        return format(self)


@dataclass(frozen=True)
class CountedShare(Estimate):
    """A share, with the number of tries that it rests on."""

    tried: int = 0

    @classmethod
    def from_share(cls, share: Estimate, tried: Any) -> "CountedShare":
        return cls(share.value, share.low, share.high, int(tried))


class Bootstrap:
    """Resamples whole prompts, because the rounds of one prompt aren't independent.

    Two of the same size draw the same prompts, so statistics of the same prompts are paired.
    """

    def __init__(self, prompts: int, conversations: Conversations = ()) -> None:
        """`conversations` numbers each prompt's. The turns of one are drawn together."""
        numbers, unit = np.unique(
            conversations if len(conversations) else range(prompts), return_inverse=True
        )
        self.units = len(numbers)
        self.weights = _resampling_weights(self.units)[:, unit]

    def totals(self, counts: np.ndarray) -> np.ndarray:
        """From [prompts, ...] to [1 + DRAWS, ...]: the true sum, then that of each resample."""
        return np.tensordot(self.weights, counts, 1)


@lru_cache(maxsize=4)
def _resampling_weights(units: int) -> np.ndarray:
    """[1 + DRAWS, units]: how often each counts."""
    drawn = np.random.default_rng(0).multinomial(units, np.full(units, 1 / units), DRAWS)
    return np.vstack([np.ones(units), drawn])


def ratio(above: np.ndarray, below: np.ndarray) -> np.ndarray:
    """NaN where `below` is 0."""
    return above / np.where(below > 0, below, np.nan)


def spread(runs: Sequence[float]) -> dict[str, float]:
    """`Estimate.spread`, as it is stored."""
    return asdict(Estimate.spread(runs))


@cache
def t_quantile(level: float, freedom: int) -> float:
    """The quantile of Student's t distribution with `freedom` degrees, to about five digits."""
    # With t = sqrt(freedom) tan(angle), the density is cos(angle) ** (freedom - 1), on a finite range.
    reach = min(math.pi / 2, 10 / math.sqrt(freedom))  # Beyond this it is below exp(-48).
    edges = np.linspace(-reach, reach, 20_001)
    mass = np.cumsum(np.cos((edges[:-1] + edges[1:]) / 2) ** (freedom - 1))
    angle = np.interp(level, np.append(0, mass / mass[-1]), edges)
    return math.sqrt(freedom) * math.tan(angle)
