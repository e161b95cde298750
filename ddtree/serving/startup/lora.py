"""Starting with LoRA, for which vLLM wants room in a step for every request's whole budget.

LoRA's buffers hold a step's rows, and the scheduler already keeps the trees within those. So vLLM's check is
shown a config with the smallest draft.
"""

import copy
from contextlib import ExitStack
from functools import cache, partial, wraps

from vllm.config import SpeculativeConfig, VllmConfig
from vllm.engine.arg_utils import EngineArgs

from .. import METHOD
from ..seam import patch


def judged_by_one_draft(config: VllmConfig) -> ExitStack:
    """Keep the result open while vLLM resolves the config, which is when 0.36 checks."""
    config.speculative_config = getattr(config.speculative_config, "whole", config.speculative_config)
    verify = getattr(config.lora_config, "verify_with_speculative_config", None)
    if verify is None:
        return ExitStack()
    verify_plain = partial(verify, _with_one_draft(config.speculative_config))
    return patch(config.lora_config, "verify_with_speculative_config", lambda _, limits: verify_plain(limits))


@cache
def hide_drafts_from_the_arguments() -> None:
    """vLLM 0.35 checks earlier, among its arguments. `judged_by_one_draft` puts the true config back."""
    create = EngineArgs.create_speculative_config

    @wraps(create)
    def create_for_lora(arguments: EngineArgs, *args: object, **kwargs: object) -> SpeculativeConfig | None:
        spec = create(arguments, *args, **kwargs)
        return (
            _with_one_draft(spec) if arguments.enable_lora and spec and spec.custom_method == METHOD else spec
        )

    patch(EngineArgs, "create_speculative_config", create_for_lora)


def _with_one_draft(spec: SpeculativeConfig) -> SpeculativeConfig:
    plain = copy.copy(spec)
    plain.num_speculative_tokens = 1  # the least that vLLM accepts
    plain.whole = spec
    return plain
