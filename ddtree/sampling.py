"""A request's sampling settings."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral

from .errors import DDTreeError

GREEDY_BELOW = 1e-5  # as in vLLM


@dataclass(frozen=True)
class SamplingParams:
    """vLLM's names, meanings and defaults."""

    max_tokens: int = 16
    temperature: float = 1.0  # 0 is greedy
    top_p: float = 1.0
    top_k: int = 0  # 0 or -1 keeps every token
    min_p: float = 0.0
    presence_penalty: float = 0.0  # these two count the output alone
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0  # this one counts the prompt too
    seed: int | None = None  # None draws a new one for each request
    stop_token_ids: Sequence[int] | None = None  # beside the model's own
    ignore_eos: bool = False

    def __post_init__(self) -> None:
        for name, kind, low, high in (
            ("max_tokens", int, 1, math.inf),
            ("temperature", float, 0, math.inf),
            ("top_p", float, 0, 1),
            ("top_k", int, -1, math.inf),
            ("min_p", float, 0, 1),
            ("presence_penalty", float, -2, 2),
            ("frequency_penalty", float, -2, 2),
            ("repetition_penalty", float, 0, math.inf),
        ):
            value = getattr(self, name)
            if not (isinstance(value, (int, kind)) and math.isfinite(value) and low <= value <= high):
                span = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
                raise DDTreeError(f"{name} must be a {'whole ' * (kind is int)}number {span}, not {value!r}")
        for name in ("top_p", "repetition_penalty"):
            if getattr(self, name) == 0:
                raise DDTreeError(f"{name} must be above 0")
        if self.seed is not None and not (isinstance(self.seed, int) and -(2**63) <= self.seed < 2**63):
            raise DDTreeError(f"seed must be a 64-bit whole number, not {self.seed!r}")
        stops = () if self.stop_token_ids is None else self.stop_token_ids
        if not (isinstance(stops, Sequence) and all(isinstance(i, Integral) and int(i) >= 0 for i in stops)):
            raise DDTreeError(f"stop_token_ids must be a list of token ids, not {stops!r}")


@dataclass(frozen=True)
class Stages:
    """The parts of the sampler that some request of a batch needs. The others are never run."""

    random: bool
    filters: bool
    penalties: bool

    @classmethod
    def needed_by(cls, params: Sequence[SamplingParams]) -> "Stages":
        random = [p for p in params if p.temperature >= GREEDY_BELOW]
        return cls(
            bool(random),
            any(p.top_k > 0 or p.top_p < 1 or p.min_p > 0 for p in random),
            any(p.presence_penalty or p.frequency_penalty or p.repetition_penalty != 1 for p in params),
        )
