"""Does the drafter's first choice get worse with depth? Tests for a step and for a steady decline.

The rates are pooled over prompts. Easy text gets deeper than hard text, so a drafter that is constant on each
text has a pooled rate that is level or rises. Any fall in it is therefore the drafter's.

Working drafters step down a little after depth 1, the one position whose parent they know. So that step is
judged by itself, and the other tests start at depth 2.
"""

from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from ..statistics import Estimate, ratio, t_quantile

FALSE_ALARMS = 0.02  # All the tests of one curve share this.
MIN_TRIED = 30  # A depth with fewer drafts is left out.
BEFORE, AFTER = 2, 3  # the depths that are pooled on each side of a step
VISIBLE_STEP = 0.15  # A depth is judged if the data show a fall there, or rule out one this large.
MISSES = 0.05  # the level at which it is ruled out
FIRST_STEP = 0.12  # Working drafters lose up to 9 points after depth 1, so only more than this is a fall.
LEAST_STEP = 0.09  # Deeper, they step down by up to 7.5 points,
LEAST_SLOPE = 0.008  # and slide by about half a point a depth.
CLEAR_STEP = 0.10  # A step this large is called one even if a decline beside it is larger.
USUAL_SLOPE = 0.02  # per depth; this prior tells a step from a slope where depths are few


@dataclass(frozen=True)
class Fall:
    depth: int | None  # of a step; None for a steady decline
    before: Estimate
    after: Estimate
    tokens_lost: Estimate  # by each round of a chain, against one whose rate never falls below `before`
    share_lost: float  # of the tokens per round of that better chain


@dataclass(frozen=True)
class Trend:
    judged_depth: int
    fall: Fall | None  # None unless it is significant


@dataclass(frozen=True)
class _Test:
    """A difference of rates, and the margin that chance alone rarely gives it."""

    size: float
    margin: float
    upper_bound: float

    @property
    def is_significant(self) -> bool:
        return self.size > self.margin

    @property
    def is_conclusive(self) -> bool:
        return self.is_significant or self.upper_bound < VISIBLE_STEP


@dataclass(frozen=True)
class FirstChoices:
    """Counts [1 + DRAWS, depth] as `Bootstrap.totals` gives them, from resampling `clusters` things."""

    right: np.ndarray
    tried: np.ndarray
    clusters: int

    @property
    def usable(self) -> int:
        """How many depths have enough drafts."""
        return int((self.tried[0] >= MIN_TRIED).sum())

    def trend(self) -> Trend:
        if self.usable < 2 or self.clusters < 2:
            return Trend(min(self.usable, 1), None)
        drops = {depth: self._drop(depth) for depth in range(2, self.usable + 1)}
        blurred = (depth for depth, drop in drops.items() if not drop.is_conclusive)
        judged = next(blurred, self.usable + 1) - 1

        if drops.pop(2).is_significant:
            return Trend(judged, self._fall(2, *self._sides(2)))
        steps = [depth for depth, drop in drops.items() if drop.is_significant]
        if steps and self._is_step(depth := min(steps, key=self._misfit)):
            if drops[depth].size < LEAST_STEP:
                return Trend(judged, None)
            return Trend(max(judged, depth), self._fall(depth, *self._sides(depth)))
        slope = self._test(-self._fit(None)[1])
        if (steps or slope.is_significant) and slope.size >= LEAST_SLOPE:
            last = slice(max(judged - 2, 1), max(judged, 2))
            return Trend(judged, self._fall(None, slice(0, 1), last))
        return Trend(judged, None)

    def _sides(self, depth: int) -> tuple[slice, slice]:
        """The columns that are pooled before `depth`, and from there on."""
        column = depth - 1
        if depth == 2:
            return slice(0, 1), slice(1, 2)
        return slice(max(column - BEFORE, 1), column), slice(column, min(column + AFTER, self.usable))

    def _drop(self, depth: int) -> _Test:
        """The pooled rate just before `depth`, less that from there on and what is usual there."""
        weights = np.zeros(self.usable)
        for sign, side in zip((1, -1), self._sides(depth), strict=True):
            weights[side] = sign * self.tried[0, side] / self.tried[0, side].sum()
        return self._test(weights, usual=FIRST_STEP if depth == 2 else 0)

    def _rates(self) -> np.ndarray:
        """[1 + DRAWS, usable]. A resample with no draft at some depth gets the true rate there."""
        rates = ratio(self.right, self.tried)[:, : self.usable]
        return np.where(np.isnan(rates), rates[0], rates)

    def _variances(self) -> np.ndarray:
        """[usable]: of each rate, if drafts were independent. The added tries keep it above 0."""
        right = self.right[0, : self.usable]
        tried = self.tried[0, : self.usable]
        rate = (right + 2) / (tried + 4)
        return rate * (1 - rate) / tried

    def _test(self, weights: np.ndarray, usual: float = 0) -> _Test:
        """Tests whether a weighted sum of the rates is above `usual`."""
        draws = self._rates() @ weights
        error_over_prompts = draws[1:].std() * np.sqrt(self.clusters / (self.clusters - 1))
        error_over_drafts = np.sqrt(weights**2 @ self._variances())

        def margin(level: float) -> float:
            over_prompts = -t_quantile(level, self.clusters - 1) * error_over_prompts
            return float(max(over_prompts, -NormalDist().inv_cdf(level) * error_over_drafts))

        size = float(draws[0]) - usual
        return _Test(size, margin(FALSE_ALARMS / self.usable), upper_bound=size + margin(MISSES))

    def _design(self, step: int | None) -> np.ndarray:
        """[usable, 3]: the rate is a level, plus a slope times the depth, less a step from `step` on."""
        depths = np.arange(1, self.usable + 1)
        return np.stack([np.ones(self.usable), depths, -1.0 * (depths >= (step or np.inf))], 1)

    def _weights(self) -> np.ndarray:
        """[usable]: of each rate in a fit. Depth 1 has none."""
        return np.append(0, 1 / self._variances()[1:])

    def _fit(self, step: int | None) -> np.ndarray:
        """[3, usable]: the weights on the rates that give the level, slope and step, by least squares."""
        design = self._design(step)
        weighted = design.T * self._weights()
        return np.linalg.pinv(weighted @ design + np.diag([0, USUAL_SLOPE**-2, 0])) @ weighted

    def _misfit(self, step: int) -> float:
        rates = self._rates()[0]
        fitted = self._fit(step) @ rates
        residuals = rates - self._design(step) @ fitted
        return float((residuals**2 * self._weights()).sum() + (fitted[1] / USUAL_SLOPE) ** 2)

    def _is_step(self, depth: int) -> bool:
        """Whether most of the fall is at `depth`, or a clear part of it."""
        _, slope, step = (self._test(weights) for weights in self._fit(depth))
        along_the_slope = max(-slope.size * (self.usable - 2), 0)
        return step.size > along_the_slope or (step.size >= CLEAR_STEP and step.is_significant)

    def _fall(self, depth: int | None, before: slice, after: slice) -> Fall:
        counts = [(self.right[:, side].sum(1), self.tried[:, side].sum(1)) for side in (before, after)]
        rates = np.nan_to_num(ratio(self.right, self.tried))
        held = rates.copy()
        held[:, before.stop :] = np.maximum(rates[:, before.stop :], ratio(*counts[0])[:, None])
        possible = 1 + held.cumprod(1).sum(1)
        lost = possible - (1 + rates.cumprod(1).sum(1))
        return Fall(
            depth=depth,
            before=Estimate.share(*counts[0]),
            after=Estimate.share(*counts[1]),
            tokens_lost=Estimate.of(lost),
            share_lost=round(float(lost[0] / possible[0]), 4),
        )
