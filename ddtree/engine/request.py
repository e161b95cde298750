"""One continuation on the host: what it has emitted, and where it ends."""

import math
import secrets
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from ..errors import DDTreeError
from ..sampling import ALL_LOGPROBS, SEED_LIMIT, SamplingParams
from ..target import Target
from .batch import RoundReport, extent_of
from .text import TextStream


@dataclass
class Output:
    prompt_token_ids: list[int]
    token_ids: list[int] = field(default_factory=list)  # with the token that stopped it, if one did
    text: str = ""
    logprobs: list[float] = field(default_factory=list)  # the target's, before any sampling setting
    accept_lengths: list[int] = field(default_factory=list)  # tokens emitted by each round
    finish_reason: str = "length"  # or "stop"
    stop_reason: str | int | None = None  # which of `stop` or `stop_token_ids` ended it
    top_logprobs: list[dict[int, float]] | None = None  # per token, if `logprobs` was set
    others: list["Output"] = field(default_factory=list)  # the rest of a prompt's `n` continuations

    @property
    def rounds(self) -> int:
        return len(self.accept_lengths)

    @property
    def outputs(self) -> list["Output"]:
        """All of the prompt's `n` continuations, this one first."""
        return [self, *self.others]


@dataclass(frozen=True)
class Delta:
    """What one round added to one continuation."""

    index: int  # of the prompt
    sample: int  # which of its `n` continuations
    token_ids: list[int]
    text: str
    finished: bool
    output: Output  # the continuation so far, which later rounds go on filling


class EngineRequest:
    def __init__(
        self,
        index: int,
        sample: int,
        prompt: list[int],
        params: SamplingParams,
        target: Target,
        tokenizer: Any,
    ) -> None:
        """Continuation `sample` of prompt `index`."""
        self.index = index
        self.sample = sample
        self.prompt = prompt
        self.params = params
        self.seed = _seed(params, sample)
        self.extent = extent_of(prompt, params, target)
        self.output = Output(prompt, top_logprobs=None if params.logprobs is None else [])
        self.finished = False
        self._ending_ids = params.ending_ids(target.stop_ids)
        self._text = None if tokenizer is None else TextStream(tokenizer, params.stop or (), prompt)

    def take(self, report: RoundReport) -> Delta:
        """Emit a round's tokens, up to the one that ends the request."""
        output = self.output
        tokens_before = len(output.token_ids)
        text_before = len(output.text)
        for step in range(len(report.token_ids)):
            self._emit(report, step)
            if self.finished:
                break
        emitted = output.token_ids[tokens_before:]
        output.accept_lengths.append(len(emitted))
        if self._text:
            output.text = self._text.text if self.finished else self._text.settled
        return Delta(self.index, self.sample, emitted, output.text[text_before:], self.finished, output)

    def _emit(self, report: RoundReport, step: int) -> None:
        output, params = self.output, self.params
        token = report.token_ids[step]
        logprob = report.logprobs[step]
        if not math.isfinite(logprob):
            raise DDTreeError(
                f"prompt {self.index}: the target's logits are non-finite ({logprob}) at output token "
                f"{len(output.token_ids)}; check its weights for NaN, or use a wider dtype"
            )
        output.token_ids.append(token)
        output.logprobs.append(logprob)
        if output.top_logprobs is not None:
            likeliest = report.top_logprobs[step].items() if params.logprobs else ()
            wanted = None if params.logprobs == ALL_LOGPROBS else params.logprobs
            output.top_logprobs.append(dict(islice(likeliest, wanted)) | {token: logprob})

        # As in vLLM, a token that stops the request is no part of its text.
        is_stop_token = token in self._ending_ids
        if token in (params.stop_token_ids or ()):
            output.stop_reason = token
        if self._text and not is_stop_token:
            output.stop_reason = self._text.append(token, may_stop=len(output.token_ids) > params.min_tokens)
        stopped = is_stop_token or output.stop_reason is not None
        if stopped:
            output.finish_reason = "stop"
        self.finished = stopped or len(self.prompt) + len(output.token_ids) == self.extent.limit


def _seed(params: SamplingParams, sample: int) -> int:
    """As in vLLM, continuation i of a seeded request has the seed plus i, which wraps at 64 bits."""
    if params.seed is None:
        return secrets.randbits(63)
    return (params.seed + sample + SEED_LIMIT) % (2 * SEED_LIMIT) - SEED_LIMIT
