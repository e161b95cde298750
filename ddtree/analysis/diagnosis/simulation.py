"""How often the verdict is right on simulated drafters: `python -m ddtree.analysis.diagnosis.simulation`."""

import argparse
from collections import Counter
from dataclasses import dataclass
from itertools import product

import numpy as np

from ..report.tables import Table
from ..stand_in import draw_luck
from ..statistics import Bootstrap, Estimate
from .tally import first_choices
from .trend import FirstChoices
from .verdict import DECLINE, DRAFTER_CLIFF, NO_CLIFF, costly_fall, poor_start

PROMPTS, TOKENS, BLOCK = 40, 512, 15
STEP_DEPTHS = range(3, 10)
RATES = (0.5, 0.6, 0.7, 0.85, 0.95)
SPREADS = (0.0, 0.1)

Outcome = tuple[str, int | None]  # a verdict's name and depth


@dataclass(frozen=True)
class SimulatedDrafter:
    rate: float  # how often its first choice is right at depth 1, over all prompts
    spread: float = 0.0  # the standard deviation of that rate among prompts
    step: float = 0.0
    step_depth: int = BLOCK + 1
    decline: float = 0.0  # per depth

    def guesses(self, rng: np.random.Generator) -> np.ndarray:
        """[TOKENS, BLOCK]: whether the first choice is right at each anchor and depth of a new prompt."""
        rate = self.rate
        if self.spread:
            weight = rate * (1 - rate) / self.spread**2 - 1
            rate = rng.beta(rate * weight, (1 - rate) * weight)
        depths = np.arange(1, BLOCK + 1)
        chance = rate - self.decline * (depths - 1) - self.step * (depths >= self.step_depth)
        return draw_luck(TOKENS, BLOCK, rng) < chance


def outcomes(drafter: SimulatedDrafter, trials: int, rng: np.random.Generator) -> Counter[Outcome]:
    """The rules on first choices, which are all that decide a verdict on a chain through the whole block."""
    bootstrap = Bootstrap(PROMPTS)
    verdicts: Counter[Outcome] = Counter()
    for _ in range(trials):
        counts = np.array([np.sum(first_choices(drafter.guesses(rng)), 1) for _ in range(PROMPTS)])
        tried, right = bootstrap.totals(counts).transpose(1, 0, 2)
        trend = FirstChoices(right, tried, PROMPTS).trend()
        verdict = poor_start(Estimate.share(right[:, 0], tried[:, 0])) or costly_fall(trend.fall)
        verdicts[(verdict.name, verdict.depth) if verdict else (NO_CLIFF, None)] += 1
    return verdicts


def false_alarms(rate: float, spread: float, trials: int, rng: np.random.Generator) -> float:
    return 1 - outcomes(SimulatedDrafter(rate, spread), trials, rng)[NO_CLIFF, None] / trials


def steps_found(
    rate: float, spread: float, step: float, trials: int, rng: np.random.Generator
) -> list[float]:
    """For each of STEP_DEPTHS, the share of trials in which a step there is found there."""
    return [
        outcomes(SimulatedDrafter(rate, spread, step, depth), trials, rng)[DRAFTER_CLIFF, depth] / trials
        for depth in STEP_DEPTHS
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=100, help="for each drafter")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    trials = arguments.trials
    if trials < 1 or arguments.seed < 0:
        parser.error("--trials must be at least 1, and --seed at least 0")
    rng = np.random.default_rng(arguments.seed)
    rows = []
    for rate, spread in product(RATES, SPREADS):
        shares = steps_found(rate, spread, 0.15, trials, rng)
        declines = outcomes(SimulatedDrafter(rate, spread, decline=0.03), trials, rng)[DECLINE, None]
        rows.append(
            {
                "first choice right": f"{rate:.0%}",
                "spread": f"{100 * spread:.0f} points",
                "false alarms": f"{false_alarms(rate, spread, 4 * trials, rng):.1%}",
                "15-point step found": f"{np.mean(shares):.1%}",
                "at the worst depth": f"{min(shares):.0%} (depth {STEP_DEPTHS[np.argmin(shares)]})",
                "3-point decline found": f"{declines / trials:.0%}",
            }
        )
    print(Table(rows).markdown())


if __name__ == "__main__":
    main()
