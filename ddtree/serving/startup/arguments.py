"""Two things that vLLM would get wrong for trees as it reads its arguments, before any hook of a method runs.

A checkpoint in the speculators layout names its own target, and vLLM fills --speculative-config in from it.
It would refuse a DSpark drafter, since ddtree is based on its `dflash`, and give the length of the
checkpoint's chain as the tree's budget. So for ddtree, vLLM is asked only for the target.

With LoRA, vLLM wants room in a step for every request's whole budget. But LoRA's buffers hold a step's rows,
and the scheduler already keeps the trees within those. So vLLM's check is shown the smallest draft.
"""

import copy
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache
from typing import Any

from vllm.config import SpeculativeConfig, VllmConfig
from vllm.engine import arg_utils

from .. import METHOD, is_release
from ..seam import wrap

Overridden = tuple[str, str | None, dict[str, Any] | None]  # the target, its tokenizer and the flag's keys


@cache
def patch_arguments() -> None:
    """Other methods get what they got before."""
    wrap(arg_utils, "maybe_override_with_speculators", _take_only_the_target)
    if is_release("0.35"):
        wrap(arg_utils.EngineArgs, "create_speculative_config", _hide_drafts_from_lora)


def _take_only_the_target(read: Callable[..., Overridden], *args: object, **kwargs: object) -> Overridden:
    given = kwargs.get("vllm_speculative_config")
    if not isinstance(given, dict) or given.get("method") != METHOD:
        return read(*args, **kwargs)
    target, tokenizer, implied = read(*args, **kwargs | {"vllm_speculative_config": None})
    return target, tokenizer, given if implied is None else given | {"model": implied["model"]}


def _hide_drafts_from_lora(
    create: Callable[..., SpeculativeConfig], arguments: arg_utils.EngineArgs, *args: object, **kwargs: object
) -> SpeculativeConfig | None:
    """vLLM 0.35 checks among its arguments. `judged_by_one_draft` puts the true config back."""
    spec = create(arguments, *args, **kwargs)
    return _with_one_draft(spec) if arguments.enable_lora and spec and spec.custom_method == METHOD else spec


def judged_by_one_draft(config: VllmConfig) -> ExitStack:
    """Keep the result open while vLLM resolves the config, which is when 0.36 checks."""
    config.speculative_config = getattr(config.speculative_config, "whole", config.speculative_config)
    lora, plain = config.lora_config, _with_one_draft(config.speculative_config)
    if not hasattr(lora, "verify_with_speculative_config"):
        return ExitStack()
    return wrap(lora, "verify_with_speculative_config", lambda verify, _, limits: verify(plain, limits))


def _with_one_draft(spec: SpeculativeConfig) -> SpeculativeConfig:
    plain = copy.copy(spec)
    plain.num_speculative_tokens = 1  # the least that vLLM accepts
    plain.whole = spec
    return plain
