"""What vLLM needs to know about the drafter's checkpoint before any weights load.

The engine's reader takes config.json in any trainer's layout, and vLLM gets what it read, in z-lab's. So a
checkpoint means the same here as in the standalone engine, and keys that a trainer copied from the target's
config never reach vLLM.
"""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers import CONFIG_MAPPING, AutoConfig, PreTrainedConfig, Qwen3Config
from vllm import ModelRegistry
from vllm.config import SpeculativeConfig
from vllm.logger import init_logger
from vllm.transformers_utils.repo_utils import file_or_path_exists, get_hf_file_to_dict
from vllm.transformers_utils.runai_utils import ObjectStorageModel, is_runai_obj_uri
from vllm.transformers_utils.utils import maybe_model_redirect
from vllm.v1.worker.gpu.spec_decode.dflash.config import DFlashSpeculatorConfig

from ddtree.drafters.config import DraftConfig, guesses, parse_config, to_zlab
from ddtree.drafters.families import is_block_drafter, refuse_other_families
from ddtree.drafters.keys import Keys
from ddtree.drafters.load import check_fit
from ddtree.drafters.rope import read_yarn, rope_keys, rope_kind, rope_parameters
from ddtree.drafters.shortlist import SHORTLIST_FILE, check_takes_shortlist, read_shortlist
from ddtree.errors import DDTreeError, whole_number
from ddtree.hub import locate, pinned

from .draft_tensors import check_tensors, read_headers

logger = init_logger(f"vllm.{__name__}")

# The keys of `speculator_options` that concern the drafter, with their defaults.
DRAFT_OPTIONS: dict[str, Any] = {"block_size": None, "shortlist": None}
NEEDS_DRAFTER = 'ddtree needs a DFlash, DFlash2 or DSpark checkpoint as "model" in --speculative-config'
# vLLM's layers and loaders read these at the top level, and `to_zlab` doesn't write them.
PASSED_ON = ("has_own_lm_head", "is_neox_style", "max_position_embeddings", "quantization_config")
# Trainers leave these in from the target's config, and ignore them. vLLM would act on them.
TARGETS_ROPE_KEYS = ("partial_rotary_factor", "mrope_section", "mrope_interleaved")

ConfigOverride = Callable[[PreTrainedConfig], PreTrainedConfig]

for architecture in ("DFlashForTrees", "DFlash2ForTrees", "DSparkForTrees"):
    ModelRegistry.register_model(architecture, f"ddtree.serving.drafting.draft_models:{architecture}")


class BlockConfig(DFlashSpeculatorConfig):
    """The drafter's half of `TreeConfig`."""

    @classmethod
    def default_model(cls, spec: SpeculativeConfig) -> str:
        raise DDTreeError(NEEDS_DRAFTER)

    @classmethod
    def draft_hf_overrides(cls, spec: SpeculativeConfig) -> ConfigOverride:
        stored = _stored_config(spec)
        # vLLM has transformers parse config.json first, which fails on a type such as TorchSpec's.
        if (kind := stored.get("model_type")) and kind not in CONFIG_MAPPING:
            AutoConfig.register(kind, type("UnreadConfig", (PreTrainedConfig,), {"model_type": kind}))
        return partial(_replace_config, _vllm_keys(spec, stored), super().draft_hf_overrides(spec))

    @classmethod
    def adapt_draft_model_config(cls, spec: SpeculativeConfig) -> None:
        """Keep a bfloat16 drafter so beside a float16 target. The base class would also rename it."""
        if hasattr(cls, "resolve_draft_dtype"):  # since vLLM 0.36
            cls.resolve_draft_dtype(spec)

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


def read_checkpoint(spec: SpeculativeConfig) -> None:
    """Check the drafter's tensors and `speculator_options`, and fill those in from its checkpoint."""
    options = spec.speculator_options
    config = draft_config(spec)
    if headers := read_headers(_source(spec), spec.revision):  # Else they are checked as they load.
        check_tensors(headers, config, spec.draft_model_config)
    for warning in guesses(_stored_config(spec), config, options["block_size"] is not None):
        logger.warning("%s: %s", spec.model, warning)
    block_size = config.block_size if options["block_size"] is None else options["block_size"]
    options["block_size"] = whole_number("block_size", block_size, 1 if config.anchor_first else 2)
    shortlist_ids(spec)


def draft_config(spec: SpeculativeConfig) -> DraftConfig:
    """The checkpoint as the standalone engine reads it."""
    return DraftConfig(**spec.draft_model_config.hf_config.ddtree_reading)


def shortlist_ids(spec: SpeculativeConfig) -> Tensor | None:
    """The sorted ids [V'] of the tokens that the drafter may offer, or None for all."""
    choice = spec.speculator_options["shortlist"]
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
    config = draft_config(spec)
    check_takes_shortlist(file, config, spec.draft_model_config.hf_config.stores_lm_head)
    return read_shortlist(file, config.vocab_size)


def _parse(spec: SpeculativeConfig, stored: dict[str, Any], headers: dict[str, Tensor]) -> DraftConfig:
    """The engine's reading of the checkpoint, if it fits the target and vLLM can run it."""
    target = spec.target_model_config
    layers = target.get_total_num_hidden_layers()
    hidden_size = target.get_hidden_size()
    embedding_scale = hidden_size**0.5 if target.hf_text_config.model_type.startswith("gemma") else 1.0
    shapes = {name: header.shape for name, header in headers.items()}
    config = parse_config(stored, shapes, layers, embedding_scale, own_backbone=False)
    check_fit(config, hidden_size, target.get_vocab_size(), layers)
    if config.markov_rank and config.markov_kind == "rnn" and not config.anchor_first:
        raise DDTreeError(f"the plugin can't serve {spec.model}: an rnn Markov head with fill-in alignment")
    if config.markov_rank and file_or_path_exists(_source(spec), "mask_embedding.pt", spec.revision):
        raise DDTreeError(f"the plugin can't serve {spec.model}: vLLM's DSpark ignores a mask_embedding.pt")
    return config


def _source(spec: SpeculativeConfig) -> str:
    """The folder or hub id that vLLM reads the drafter's config from. Object storage gets a local mirror."""
    model: str = maybe_model_redirect(spec.model)
    if not is_runai_obj_uri(model):
        return model
    mirror = ObjectStorageModel(model)
    # Before vLLM has filled it, it may be left from an earlier start. Another machine's is empty.
    if spec.draft_model_config is None or not Path(mirror.dir, "config.json").exists():
        mirror.pull_files(model, allow_pattern=["*.json"])
    return str(mirror.dir)


def _stored_config(spec: SpeculativeConfig) -> dict[str, Any]:
    stored = get_hf_file_to_dict("config.json", _source(spec), spec.revision)
    if stored is None:
        raise DDTreeError(f"{NEEDS_DRAFTER}, and {spec.model} has no config.json that can be read")
    refuse_other_families(stored)
    if not is_block_drafter(stored):
        raise DDTreeError(f"{NEEDS_DRAFTER}, and {spec.model} is a {stored.get('architectures', ['?'])[0]}")
    return dict(stored)


def _vllm_keys(spec: SpeculativeConfig, stored: dict[str, Any]) -> dict[str, Any]:
    """The config.json that vLLM's models need for this drafter."""
    headers = read_headers(_source(spec), spec.revision)
    config = _parse(spec, stored, headers)
    stated = Keys.drafting(stored)
    keys = to_zlab(config, spec.target_model_config.get_total_num_hidden_layers())
    keys |= {key: stated.get(key) for key in PASSED_ON if stated.get(key) is not None}
    keys["dflash_config"] |= {
        "sample_from_anchor": config.anchor_first,
        "attention_sink_bias": bool(stated.flag("attention_sink_bias", "add_swa_attention_sink_bias")),
        "attention_value_scale": stated.get("attention_value_scale") or None,
        "conv_kernel_size": config.conv_kernel,
        "conv_group_size": config.conv_group,
        "selector_rank": config.selector_rank,
        "selector_top_k": config.selector_top_k,
    }
    family = "DSpark" if config.markov_rank else "DFlash2" if config.selector_rank else "DFlash"
    return keys | {
        "architectures": [f"{family}ForTrees"],
        "dtype": stated.get("dtype", stated.get("torch_dtype")),  # Without one, vLLM takes the tensors'.
        "rope_parameters": _vllm_rope(Keys.backbone(stored), config.rope_theta),
        "eagle_aux_hidden_state_layer_ids": [tap + 1 for tap in config.taps],
        "sample_from_anchor": config.anchor_first,
        "draft_vocab_size": config.draft_vocab_size or None,
        "markov_rank": config.markov_rank,
        "enable_confidence_head": False,
        # These two are for the plugin itself, in the workers.
        "ddtree_reading": asdict(config),
        "stores_lm_head": config.draft_vocab_size > 0 or any(name.startswith("lm_head.") for name in headers),
    }


def _vllm_rope(backbone: Keys, theta: float) -> dict[str, Any]:
    """The `rope_parameters`. vLLM knows more kinds of scaling than the engine, and gets those as stated."""
    rope = rope_keys(backbone)
    kind = rope_kind(rope)
    if kind in ("default", "yarn"):
        return rope_parameters(theta, read_yarn(backbone))
    stated = {key: rope.get(key) for section in rope.sections for key in section}
    scaling = {key: value for key, value in stated.items() if key not in TARGETS_ROPE_KEYS}
    return scaling | {"rope_type": kind, "rope_theta": theta}


def _replace_config(
    keys: dict[str, Any], usual_overrides: ConfigOverride, parsed: PreTrainedConfig
) -> PreTrainedConfig:
    """vLLM calls this with the config that transformers parsed, and before that with a dummy."""
    if parsed.architectures == [""]:
        return parsed
    config = Qwen3Config.from_dict(deepcopy(keys))
    if quantisation := getattr(parsed, "quantization_config", None):  # It may be in a file of its own.
        config.quantization_config = quantisation
    return usual_overrides(config)
