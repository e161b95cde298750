"""What vLLM needs to know about the drafter's checkpoint before any weights load."""

from typing import Any

from vllm.logger import init_logger
from vllm.transformers_utils.repo_utils import get_hf_file_to_dict
from vllm.utils.import_utils import resolve_obj_by_qualname
from vllm.v1.worker.gpu.spec_decode.dflash.config import DFlashSpeculatorConfig
from vllm.v1.worker.gpu.spec_decode.dspark.config import DSparkSpeculatorConfig

from ..drafters.config import Keys
from ..errors import DDTreeError

logger = init_logger(f"vllm.{__name__}")

# The keys of `speculator_options` that concern the drafter, with their defaults.
DRAFT_OPTIONS: dict[str, Any] = {"block_size": None}


class BlockConfig(DFlashSpeculatorConfig):
    """The drafter's half of `TreeConfig`."""

    base_method = None  # "dflash" or "dspark", once the checkpoint has been read

    @classmethod
    def default_model(cls, spec: Any) -> str:
        raise DDTreeError('ddtree needs a DFlash or DSpark checkpoint as "model" in --speculative-config')

    @classmethod
    def adapt_draft_model_config(cls, spec: Any) -> None:
        draft = spec.draft_model_config
        family = draft.speculator_config_class and resolve_obj_by_qualname(draft.speculator_config_class)
        if family not in (DFlashSpeculatorConfig, DSparkSpeculatorConfig):
            raise DDTreeError(
                f'ddtree needs a DFlash or DSpark checkpoint as "model" in --speculative-config, '
                f"and {draft.model} is a {draft.architectures[0]}"
            )
        spec.method = family.base_method
        family.adapt_draft_model_config(spec)

    @property
    def uses_separate_workspace_lane(self) -> bool:
        return bool(self.spec_config.use_dspark())

    @property
    def sample_from_anchor(self) -> bool:
        return bool(self.spec_config.draft_model_config.hf_config.sample_from_anchor)

    @property
    def num_query_tokens(self) -> int:
        return int(self.spec_config.speculator_options["block_size"])

    @property
    def depth(self) -> int:
        """How many positions the drafter predicts."""
        return self.num_query_tokens - (not self.sample_from_anchor)


def checkpoint_config(draft: Any) -> dict[str, Any]:
    """The drafter's config.json as it is stored. vLLM's parsed config drops some keys."""
    return dict(get_hf_file_to_dict("config.json", draft.model, draft.revision))


def read_checkpoint(spec: Any) -> None:
    """Settle the block's size and alignment, and DSpark's head."""
    draft, options = spec.draft_model_config, spec.speculator_options
    raw = checkpoint_config(draft)
    keys = Keys(raw.get("dspark_config"), raw.get("dflash_config"), raw)
    speculators = "speculators_model_type" in raw
    anchor_first = bool(
        keys.get("sample_from_anchor", keys.get("shift_label", spec.use_dspark() and not speculators))
    )
    draft.hf_config.sample_from_anchor = anchor_first
    if spec.use_dspark():
        draft.hf_config.markov_rank = keys.size("markov_rank")  # vLLM looks only at the top level
        # Trees don't use this head, and vLLM fails on those whose shape it guesses wrongly.
        draft.hf_config.enable_confidence_head = False
        if (kind := keys.get("markov_head_type", "vanilla")) != "vanilla":
            raise DDTreeError(f"vLLM loads only vanilla Markov heads, and that of {draft.model} is {kind}")

    block = Keys(options, *keys.sections).get("block_size")
    if block is None:
        block = 8 if speculators else 15 if spec.use_dspark() else 16
        logger.warning(
            "%s states no block_size: using %d. speculator_options can set it.", draft.model, block
        )
    least = 1 if anchor_first else 2
    if type(block) is not int or block < least:
        raise DDTreeError(f"block_size must be a whole number of at least {least}, not {block!r}")
    options["block_size"] = block
