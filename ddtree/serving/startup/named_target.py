"""`vllm serve DRAFTER`, where a checkpoint in the speculators layout names its own target.

vLLM fills --speculative-config in from such a checkpoint before any hook of a method runs. It would refuse a
DSpark drafter, since ddtree is based on its `dflash`, and give the length of the checkpoint's chain as the
tree's budget. So for ddtree, vLLM is asked only for the target.
"""

from functools import cache, wraps
from typing import Any

from vllm.engine import arg_utils

from .. import METHOD
from ..seam import patch

SpeculativeKeys = dict[str, Any] | None


@cache
def take_only_the_target() -> None:
    """Patch vLLM's reader of such checkpoints. Other methods get what it gave before."""
    read = arg_utils.maybe_override_with_speculators

    @wraps(read)
    def read_for_trees(
        *args: object, vllm_speculative_config: SpeculativeKeys = None, **kwargs: object
    ) -> tuple[str, str | None, SpeculativeKeys]:
        given = vllm_speculative_config
        if not isinstance(given, dict) or given.get("method") != METHOD:
            target, tokenizer, keys = read(*args, vllm_speculative_config=given, **kwargs)
            return target, tokenizer, keys
        target, tokenizer, implied = read(*args, **kwargs)
        return target, tokenizer, given if implied is None else given | {"model": implied["model"]}

    patch(arg_utils, "maybe_override_with_speculators", read_for_trees)
