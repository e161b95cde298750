"""From a call's arguments to requests. All of the input is checked before any of it is decoded."""

from collections import deque
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

from ..errors import DDTreeError
from ..prompts import Prompt, check_ids, encode
from ..sampling import SamplingParams
from ..target import Target
from .request import EngineRequest

Prompts = Prompt | Sequence[Prompt]
Params = SamplingParams | Sequence[SamplingParams] | None
Tools = Sequence[Mapping[str, Any]] | None


def make_requests(
    target: Target,
    tokenizer: Any,
    prompts: Prompts,
    params: Params,
    template_kwargs: Mapping[str, Any] | None = None,
    tools: Tools = None,
) -> deque[EngineRequest]:
    """A request for each of the `n` continuations of each prompt."""
    if not isinstance(template_kwargs, Mapping | None):
        raise DDTreeError(f"chat_template_kwargs must be a dict, not {template_kwargs!r}")
    template_kwargs = dict(template_kwargs or {})
    if tools is not None:
        if "tools" in template_kwargs:
            raise DDTreeError("tools are given twice: as `tools` and in chat_template_kwargs")
        template_kwargs["tools"] = tools
    listed = _as_list(prompts)
    requests: deque[EngineRequest] = deque()
    for index, (prompt, settings) in enumerate(zip(listed, _one_each(params, len(listed)), strict=True)):
        try:
            ids = encode(prompt, tokenizer, target.max_length, **template_kwargs)
            check_ids(ids, target.vocab_size, target.max_length)
            _check_params(settings, target.vocab_size, has_tokenizer=tokenizer is not None)
            if tools and not isinstance(prompt[0], Mapping):
                raise DDTreeError("tools go into the chat template, so the prompt must be messages")
        except DDTreeError as error:
            raise DDTreeError(f"prompt {index}: {error}") from None
        for sample in range(settings.n):
            requests.append(EngineRequest(index, sample, ids, settings, target, tokenizer))
    return requests


def _as_list(prompts: Any) -> Sequence[Prompt]:
    """A string, a list of token ids and a list of messages are each one prompt."""
    if not isinstance(prompts, Sequence):
        raise DDTreeError(f"expected a prompt or a list of prompts, not {type(prompts).__name__}")
    is_one = isinstance(prompts, str) or (len(prompts) > 0 and isinstance(prompts[0], (Integral, Mapping)))
    return [prompts] if is_one else prompts


def _one_each(params: Params, prompts: int) -> list[SamplingParams]:
    params = SamplingParams() if params is None else params
    each = list(params) if isinstance(params, Sequence) else [params] * prompts
    if not all(isinstance(settings, SamplingParams) for settings in each):
        raise DDTreeError("params must be SamplingParams, or a list with one for each prompt")
    if len(each) != prompts:
        raise DDTreeError(f"got {prompts} prompts but {len(each)} SamplingParams")
    return each


def _check_params(params: SamplingParams, vocab_size: int, has_tokenizer: bool) -> None:
    """What a request's settings ask of the target."""
    if params.stop and not has_tokenizer:
        raise DDTreeError("stop strings need a tokenizer, and this engine has none; use stop_token_ids")
    if (largest := max(params.logit_bias or [0])) >= vocab_size:
        raise DDTreeError(f"logit_bias names token {largest}, and token ids end at {vocab_size - 1}")
    if (params.logprobs or 0) > vocab_size:
        raise DDTreeError(f"logprobs is {params.logprobs}, more than the vocabulary of {vocab_size}")
