"""A request's sampling settings."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from numbers import Integral, Real
from typing import Any

from .errors import DDTreeError, true_or_false, whole_number

GREEDY_BELOW = 1e-5  # as in vLLM
ALL_LOGPROBS = -1  # as `logprobs`, asks for the whole vocabulary
SEED_LIMIT = 2**63
MOST_CONTINUATIONS = 16384  # as in vLLM

# Stored results are named by a digest of their settings. Format 1 always writes this many fields, those up to
# `ignore_eos`, so a later one is written only where it differs from its default.
FORMAT_1_FIELDS = 11


@dataclass(frozen=True)
class SamplingParams:
    """vLLM's names, meanings and defaults."""

    max_tokens: int = 16
    temperature: float = 1.0  # 0 is greedy
    top_p: float = 1.0
    top_k: int = 0  # 0 or -1 keeps every token
    min_p: float = 0.0
    presence_penalty: float = 0.0  # counts the output alone
    frequency_penalty: float = 0.0  # counts the output alone
    repetition_penalty: float = 1.0  # counts the prompt too
    seed: int | None = None  # None draws a new one for each request
    stop_token_ids: Sequence[int] | None = None  # beside the model's own
    ignore_eos: bool = False
    stop: str | Sequence[str] | None = None  # the text ends before the first of these strings
    n: int = 1  # continuations of each prompt
    logprobs: int | None = None  # how many of the likeliest tokens to report at each position
    logit_bias: Mapping[int, float] | None = None  # added to these tokens' logits, before the penalties
    min_tokens: int = 0  # nothing but `max_tokens` ends the output before this many tokens

    def __new__(cls, *_: Any, **settings: Any) -> "SamplingParams":
        known = [field.name for field in fields(cls)]
        for name in settings:
            if name not in known:
                raise DDTreeError(f"ddtree has no sampling setting {name!r}; it has {', '.join(known)}")
        return super().__new__(cls)

    def __post_init__(self) -> None:
        max_tokens = whole_number("max_tokens", self.max_tokens)
        checked: dict[str, object] = {
            "max_tokens": max_tokens,
            "temperature": _number("temperature", self.temperature, 0),
            "top_p": _number("top_p", self.top_p, 0, 1),
            "top_k": whole_number("top_k", self.top_k, -1),
            "min_p": _number("min_p", self.min_p, 0, 1),
            "presence_penalty": _number("presence_penalty", self.presence_penalty, -2, 2),
            "frequency_penalty": _number("frequency_penalty", self.frequency_penalty, -2, 2),
            "repetition_penalty": _number("repetition_penalty", self.repetition_penalty, 0),
            "stop_token_ids": _stop_token_ids(self.stop_token_ids),
            "stop": _stop_strings(self.stop),
            "n": whole_number("n", self.n, 1, MOST_CONTINUATIONS),
            "logit_bias": _logit_bias(self.logit_bias),
            "min_tokens": whole_number("min_tokens", self.min_tokens, 0, max_tokens),
        }
        true_or_false("ignore_eos", self.ignore_eos)
        if self.seed is not None:
            checked["seed"] = whole_number("seed", self.seed, -SEED_LIMIT, SEED_LIMIT - 1)
        if self.logprobs is not None:
            checked["logprobs"] = whole_number("logprobs", self.logprobs, ALL_LOGPROBS)
        for name, value in checked.items():
            object.__setattr__(self, name, value)  # The class is frozen.

        for name in ("top_p", "repetition_penalty"):
            if getattr(self, name) == 0:
                raise DDTreeError(f"{name} must be above 0")
        if self.n > 1 and self.greedy:
            raise DDTreeError(f"n must be 1 at temperature 0, where all {self.n} outputs would be the same")

    def ending_ids(self, model_stop_ids: Sequence[int]) -> tuple[int, ...]:
        """The tokens that end such a request."""
        return (*(self.stop_token_ids or ()), *(() if self.ignore_eos else model_stop_ids))

    @property
    def greedy(self) -> bool:
        return self.temperature < GREEDY_BELOW


def continuation_settings(params: SamplingParams) -> dict[str, Any]:
    """The settings that decide which tokens follow a prompt, as JSON can hold them."""
    settings = {}
    for index, field in enumerate(fields(params)):
        value = getattr(params, field.name)
        if index < FORMAT_1_FIELDS or value != field.default:
            settings[field.name] = value
    settings.pop("logprobs", None)  # It changes only what is reported.
    if params.stop:
        settings["stop"] = list(params.stop)
    if params.logit_bias:
        settings["logit_bias"] = {str(token): bias for token, bias in params.logit_bias.items()}
    return settings


def _number(name: str, value: object, least: float, most: float = math.inf) -> float:
    if isinstance(value, Real) and math.isfinite(value) and least <= float(value) <= most:
        # An int stays an int, because 0 and 0.0 have different digests.
        return int(value) if isinstance(value, Integral) else float(value)
    span = f"of at least {least}" if most == math.inf else f"from {least} to {most}"
    raise DDTreeError(f"{name} must be a number {span}, not {value!r}")


def _stop_token_ids(given: object) -> Sequence[int] | None:
    if given is None:
        return None
    if not isinstance(given, Sequence) or not all(isinstance(i, Integral) and int(i) >= 0 for i in given):
        raise DDTreeError(f"stop_token_ids must be a list of token ids, not {given!r}")
    token_ids = [int(i) for i in given]
    return tuple(token_ids) if isinstance(given, tuple) else token_ids


def _stop_strings(given: object) -> list[str] | None:
    if given is None:
        return None
    strings = [given] if isinstance(given, str) else given
    if not isinstance(strings, Sequence) or not all(isinstance(text, str) and text for text in strings):
        raise DDTreeError(f"stop must be a string or a list of strings, none of them empty, not {given!r}")
    return list(strings) or None


def _logit_bias(given: object) -> dict[int, float] | None:
    """Token ids may be strings of digits, as the keys of a JSON object must be."""
    if given is None:
        return None
    if not isinstance(given, Mapping):
        raise DDTreeError(f"logit_bias must map token ids to numbers, not {given!r}")
    biases = {}
    for token, bias in given.items():
        if not (str(token).isdecimal() and isinstance(bias, Real) and float(bias) < math.inf):
            raise DDTreeError(f"logit_bias must map token ids to numbers, not {token!r} to {bias!r}")
        biases[int(token)] = float(bias)
    return biases or None


@dataclass(frozen=True)
class Stages:
    """The parts of the sampler that some request of a batch needs. The others are never run."""

    random: bool
    filters: bool
    penalties: bool
    logit_bias: bool = False
    min_tokens: bool = False
    top_logprobs: int = 0  # the most that any request asks for, or ALL_LOGPROBS

    @classmethod
    def needed_by(cls, params: Sequence[SamplingParams]) -> "Stages":
        random = [p for p in params if not p.greedy]
        logprobs = [p.logprobs or 0 for p in params]
        return cls(
            random=bool(random),
            filters=any(p.top_k > 0 or p.top_p < 1 or p.min_p > 0 for p in random),
            penalties=any(
                p.presence_penalty or p.frequency_penalty or p.repetition_penalty != 1 for p in params
            ),
            logit_bias=any(p.logit_bias for p in params),
            min_tokens=any(p.min_tokens for p in params),
            top_logprobs=ALL_LOGPROBS if ALL_LOGPROBS in logprobs else max(logprobs, default=0),
        )
