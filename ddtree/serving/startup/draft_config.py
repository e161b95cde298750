"""What vLLM needs to know about the drafter's checkpoint before any weights load.

The loader's reader takes config.json in any trainer's layout, and vLLM gets it back in z-lab's. So a
checkpoint means the same here as in the standalone engine. Settings of the layers alone are left to vLLM.
"""

from collections.abc import Callable
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers import CONFIG_MAPPING, AutoConfig, PreTrainedConfig, Qwen3Config
from vllm import ModelRegistry
from vllm.logger import init_logger
from vllm.transformers_utils.config import get_safetensors_params_metadata
from vllm.transformers_utils.repo_utils import get_hf_file_to_dict
from vllm.transformers_utils.runai_utils import ObjectStorageModel, is_runai_obj_uri
from vllm.transformers_utils.utils import maybe_model_redirect
from vllm.v1.worker.gpu.spec_decode.dflash.config import DFlashSpeculatorConfig

from ddtree.drafters.config import DraftConfig, is_block_drafter, parse_config, stated_block_size, to_zlab
from ddtree.drafters.keys import unknown_keys
from ddtree.drafters.load import check_fit
from ddtree.drafters.shortlist import SHORTLIST_FILE, read_shortlist
from ddtree.drafters.weights import standard_names
from ddtree.errors import DDTreeError, whole_number
from ddtree.hub import locate, pinned

logger = init_logger(f"vllm.{__name__}")

# The keys of `speculator_options` that concern the drafter, with their defaults.
DRAFT_OPTIONS: dict[str, Any] = {"block_size": None, "shortlist": None}
NEEDS_DRAFTER = 'ddtree needs a DFlash, DFlash2 or DSpark checkpoint as "model" in --speculative-config'
# `to_zlab` writes these for our own backbone, and vLLM's knows more kinds.
LEFT_TO_VLLM = ("rope_parameters", "hidden_act")

for architecture in ("DFlashForTrees", "DFlash2ForTrees", "DSparkForTrees"):
    ModelRegistry.register_model(architecture, f"ddtree.serving.drafting.draft_models:{architecture}")


class BlockConfig(DFlashSpeculatorConfig):
    """The drafter's half of `TreeConfig`."""

    @classmethod
    def default_model(cls, spec: Any) -> str:
        raise DDTreeError(NEEDS_DRAFTER)

    @classmethod
    def draft_hf_overrides(cls, spec: Any) -> Callable[[Any], Any]:
        stored = _stored_config(spec)
        _let_transformers_open(stored.get("model_type"))
        return partial(_replace_config, _vllm_keys(spec, stored), super().draft_hf_overrides(spec))

    @classmethod
    def adapt_draft_model_config(cls, spec: Any) -> None:
        """The base class would rename the architecture."""

    @property
    def drafter(self) -> str:
        """The drafter's checkpoint, as `hub.locate` takes it."""
        source = _source(self.spec_config)
        return pinned(source, None if Path(source).exists() else self.spec_config.revision)

    @property
    def num_query_tokens(self) -> int:
        return int(self.spec_config.speculator_options["block_size"])

    @property
    def depth(self) -> int:
        """How many positions the drafter predicts."""
        return self.num_query_tokens - (not self.sample_from_anchor)


def read_checkpoint(spec: Any) -> None:
    """Fill in the drafter's `speculator_options` from its checkpoint, and check them."""
    options, config = spec.speculator_options, spec.draft_model_config.hf_config
    stored = _stored_config(spec)
    if unknown := unknown_keys(stored):
        logger.warning("ddtree doesn't know these keys of the drafter's config.json: %s", ", ".join(unknown))
    if options["block_size"] is None:
        options["block_size"] = config.block_size
        if stated_block_size(stored) is None:
            message = "%s states no block_size: using %d. speculator_options can set it."
            logger.warning(message, spec.model, config.block_size)
    least = 1 if config.sample_from_anchor else 2
    options["block_size"] = whole_number("block_size", options["block_size"], least)
    shortlist_ids(spec)


def shortlist_ids(spec: Any) -> Tensor | None:
    """The sorted ids [V'] of the tokens that the drafter may offer, or None for all."""
    choice, config = spec.speculator_options["shortlist"], spec.draft_model_config.hf_config
    if choice is False:
        return None
    if choice is None:
        try:
            file = locate(BlockConfig(spec).drafter, ("config.json", SHORTLIST_FILE)) / SHORTLIST_FILE
        except DDTreeError as error:  # vLLM also reads from places that we can't, such as ModelScope.
            logger.warning_once("ddtree could not look for a shortlist beside the drafter: %s", str(error))
            return None
        if not file.exists():
            return None
    elif isinstance(choice, str):
        file = Path(choice).expanduser()
    else:
        raise DDTreeError(f"shortlist must be a file's path or false, not {choice!r}")
    if config.markov_rank or config.dflash_config["selector_rank"] or config.maps_tokens:
        raise DDTreeError(f"{file} is for a plain DFlash drafter with the target's whole vocabulary")
    return read_shortlist(file, config.vocab_size)


def draft_config(spec: Any) -> DraftConfig:
    """The checkpoint as the standalone engine reads it. Only the headers of its weights are fetched."""
    headers = standard_names(get_safetensors_params_metadata(_source(spec), revision=spec.revision))
    shapes = {name: header["shape"] for name, header in headers.items() if name != "__metadata__"}
    target = spec.target_model_config
    layers = target.get_total_num_hidden_layers()
    hidden_size = target.get_hidden_size()
    embedding_scale = hidden_size**0.5 if target.hf_text_config.model_type.startswith("gemma") else 1.0
    config = parse_config(_stored_config(spec), shapes, layers, embedding_scale, own_backbone=False)
    check_fit(config, hidden_size, target.get_vocab_size(), layers)
    if config.markov_rank and config.markov_kind == "rnn" and not config.anchor_first:
        raise DDTreeError(f"the plugin can't serve {spec.model}: an rnn Markov head with fill-in alignment")
    return config


def _source(spec: Any) -> str:
    """The folder or hub id that vLLM reads the drafter's config from. Object storage gets a local mirror."""
    model: str = maybe_model_redirect(spec.model)
    if not is_runai_obj_uri(model):
        return model
    mirror = ObjectStorageModel(model)
    # Before vLLM has filled it, it may be left from an earlier start. Another machine's is empty.
    if spec.draft_model_config is None or not Path(mirror.dir, "config.json").exists():
        mirror.pull_files(model, allow_pattern=["*.json"])
    return str(mirror.dir)


def _stored_config(spec: Any) -> dict[str, Any]:
    stored = get_hf_file_to_dict("config.json", _source(spec), spec.revision)
    if stored is None:
        raise DDTreeError(f"{NEEDS_DRAFTER}, and {spec.model} has no config.json that can be read")
    if not is_block_drafter(stored):
        raise DDTreeError(f"{NEEDS_DRAFTER}, and {spec.model} is a {stored.get('architectures', ['?'])[0]}")
    return dict(stored)


def _vllm_keys(spec: Any, stored: dict[str, Any]) -> dict[str, Any]:
    """The config.json that vLLM's models need for this drafter."""
    config = draft_config(spec)
    read = to_zlab(config, spec.target_model_config.get_total_num_hidden_layers())
    keys = stored | (stored.get("transformer_layer_config") or {})
    keys |= {key: value for key, value in read.items() if key not in LEFT_TO_VLLM}
    for section in (keys, keys.get("rope_parameters") or {}):
        section.pop("partial_rotary_factor", None)  # Trainers leave it in, and ignore it.
    keys["dflash_config"] = {
        **(stored.get("dflash_config") or {}),
        **read["dflash_config"],
        "sample_from_anchor": config.anchor_first,
        "causal": None,  # `to_zlab` states this at the top level.
        "conv_kernel_size": config.conv_kernel,
        "conv_group_size": config.conv_group,
        "selector_rank": config.selector_rank,
        "selector_top_k": config.selector_top_k,
    }
    family = "DSpark" if config.markov_rank else "DFlash2" if config.selector_rank else "DFlash"
    return keys | {
        "architectures": [f"{family}ForTrees"],
        "eagle_aux_hidden_state_layer_ids": [tap + 1 for tap in config.taps],
        "sample_from_anchor": config.anchor_first,
        "draft_vocab_size": config.draft_vocab_size or None,
        "maps_tokens": config.draft_vocab_size > 0,
        "markov_rank": config.markov_rank,
        "enable_confidence_head": False,
        "logit_scale": 1.0,  # `DraftHeads` scales the logits.
    }


def _replace_config(keys: dict[str, Any], usual_overrides: Callable[[Any], Any], parsed: Any) -> Any:
    """vLLM calls this with the config that transformers parsed, and before that with a dummy."""
    if parsed.architectures == [""]:
        return parsed
    config = Qwen3Config.from_dict(deepcopy(keys))
    if quantisation := getattr(parsed, "quantization_config", None):  # It may be in a file of its own.
        config.quantization_config = quantisation
    return usual_overrides(config)


def _let_transformers_open(model_type: str | None) -> None:
    """vLLM has transformers parse config.json first, which fails on a type such as TorchSpec's."""
    if model_type and model_type not in CONFIG_MAPPING:
        AutoConfig.register(model_type, type("UnreadConfig", (PreTrainedConfig,), {"model_type": model_type}))
