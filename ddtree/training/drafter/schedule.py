"""How long training runs, on which blocks, and at what rate."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from ddtree.drafters.config import DraftConfig
from ddtree.experiments.train.settings import TrainSection

from ..answers import Answer

WARM_UP_STEPS = 20
DECAY_SHARE = 0.6  # of the steps
SHORT_BLOCKS = (4, 6, 4, 8, 4, 6, 3)  # rows
PASSES = 12  # With `steps: auto`, training has this many rows for each token of the answers.
FEWEST_STEPS = 50
MOST_STEPS = 4000


@dataclass(frozen=True)
class Schedule:
    steps: int
    shapes: list[tuple[int, int]]  # the blocks and their rows for each answer, in turn
    peak_rate: float

    @classmethod
    def of(cls, train: TrainSection, config: DraftConfig, answers: Sequence[Answer]) -> "Schedule":
        mix = _usual_mix(config) if train.block_mix == "auto" else train.block_mix
        all_rows = [min(rows, config.block_size) for rows in mix]
        shapes = [(max(train.rows_per_answer // rows, 1), rows) for rows in all_rows]
        if train.steps != "auto":
            return cls(train.steps, shapes, train.learning_rate)
        tokens = sum(len(answer.top_tokens) for answer in answers)
        steps = math.ceil(PASSES * tokens / (train.answers_per_step * train.rows_per_answer))
        return cls(min(max(steps, FEWEST_STEPS), MOST_STEPS), shapes, train.learning_rate)

    def learning_rate(self, step: int) -> float:
        """A short warm-up, a plateau, and a linear decay."""
        warm_up = (step + 1) / WARM_UP_STEPS
        decay = (self.steps - step) / (DECAY_SHARE * self.steps)
        return self.peak_rate * min(warm_up, 1, decay)


def _usual_mix(config: DraftConfig) -> list[int]:
    """A short block is the start of a whole one only if no layer looks ahead."""
    return [*SHORT_BLOCKS, config.block_size] if all(config.causal) else [config.block_size]
