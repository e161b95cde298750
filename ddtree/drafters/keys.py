"""Looking up the keys of a drafter's config.json, and telling which of them ddtree does not follow.

A key that changes the draft and is ignored would only show as low acceptance. So each key that vLLM, SGLang
or a trainer acts on is listed here as read or refused, and a key in no list is named in a warning.
"""

import math
from collections.abc import Mapping
from typing import Any, TypeVar

from ..errors import DDTreeError, true_or_false, whole_number

T = TypeVar("T")

DRAFTING_SECTIONS = ("dspark_config", "dflash_config", "eagle_config")
BACKBONE_SECTIONS = ("transformer_layer_config", "text_config")
ROPE_SECTIONS = ("rope_scaling", "rope_parameters")
MARKOV_KINDS = ("vanilla", "gated", "rnn")

# The values that ddtree implements, the default first.
FAMILY_VALUES: dict[str, tuple[Any, ...]] = {
    "speculators_model_type": ("dflash", "dspark", "dflash2"),
    "markov_head_type": MARKOV_KINDS,
    "projector_type": ("dflash", "dspark", "dflash2"),
    "pure_draft_prefix_len": (0,),
    "dspark_n_routed_experts": (0,),
}
BACKBONE_VALUES: dict[str, tuple[Any, ...]] = {
    "attention_mode": ("gqa", "mha"),
    "hidden_act": ("silu", "swish"),
    "hidden_activation": ("silu", "swish"),
    "is_neox_style": (True,),
    "use_aux_hidden_state": (True,),
    "add_swa_attention_sink_bias": (False,),
    "attention_k_eq_v": (False,),
    "attention_sink_bias": (False,),
    "attention_value_scale": (False, 1),
    "attn_logit_softcapping": (False,),
    "fc_norm": (False,),
    "kv_lora_rank": (False,),
    "mlp_bias": (False,),
    "q_lora_rank": (False,),
    "rope_interleave": (False,),
}
# Those of `BACKBONE_VALUES` that vLLM's layers implement. It ignores the others.
VLLM_LAYER_KEYS = (
    "is_neox_style",
    "add_swa_attention_sink_bias",
    "attention_sink_bias",
    "attention_value_scale",
)
READ = """
    architectures attention_bias attention_factor aux_hidden_state_layer_ids beta_fast beta_slow block_size
    causal causal_head confidence_head_with_markov conv_group_size conv_kernel_size ddtree_format
    dflash_query_causal draft_vocab_size dspark_block_size dspark_bonus_anchor dspark_draft_topk
    dspark_target_layer_ids eagle_aux_hidden_state_layer_ids enable_confidence_head factor
    final_logit_softcapping head_dim hidden_size input_embedding_scale intermediate_size is_causal layer_ids
    layer_types logit_scale markov_rank mask_token_id max_position_embeddings max_window_layers model_type
    mscale mscale_all_dim num_attention_heads num_hidden_layers num_key_value_heads
    original_max_position_embeddings output_multiplier rms_norm_eps rope_theta rope_type sample_from_anchor
    selector_rank selector_top_k shift_label sliding_window sliding_window_non_causal swa_window_size
    target_hidden_size target_layer_ids truncate type use_sliding_window use_swa vocab_size
"""
# These concern training or bookkeeping, or say what the tensors say too. Trainers leave the target's
# `partial_rotary_factor` and M-RoPE keys in the config, and rotate whole heads all the same.
WITHOUT_EFFECT = """
    _name_or_path attention_dropout auto_map bos_token_id confidence_head_alpha dtype eos_token_id
    has_embed_tokens has_lm_head has_no_defaults_at_init has_own_lm_head initializer_range loss_decay_gamma
    mask_token max_anchors mrope_interleaved mrope_section num_anchors num_target_layers pad_token_id
    partial_rotary_factor pretraining_tp quantization_config speculators_config speculators_version
    target_num_hidden_layers tie_word_embeddings torch_dtype transformers_version use_cache
    use_confidence_head
"""
KNOWN = {*READ.split(), *WITHOUT_EFFECT.split(), *FAMILY_VALUES, *BACKBONE_VALUES}


class Keys:
    """Looks a key up in several sections in turn. Null counts as absent."""

    def __init__(self, *sections: Mapping[str, Any] | None) -> None:
        self.sections = [section for section in sections if section]
        for section in self.sections:
            if not isinstance(section, Mapping):
                raise DDTreeError(f"the drafter's config.json has {section!r} where an object belongs")

    @classmethod
    def drafting(cls, raw: Mapping[str, Any]) -> "Keys":
        return cls(*map(raw.get, DRAFTING_SECTIONS), raw, *map(raw.get, BACKBONE_SECTIONS))

    @classmethod
    def backbone(cls, raw: Mapping[str, Any]) -> "Keys":
        return cls(*map(raw.get, BACKBONE_SECTIONS), raw)

    def get(self, key: str, default: Any = None) -> Any:
        return next((section[key] for section in self.sections if section.get(key) is not None), default)

    def first_set(self, *names: str) -> str | None:
        return next((name for name in names if self.get(name) is not None), None)

    def require(self, key: str) -> Any:
        if (value := self.get(key)) is None:
            raise DDTreeError(f"the drafter's config.json has no `{key}`")
        return value

    def size(self, key: str, default: int | None = None, least: int = 1) -> int:
        value = self.require(key) if default is None else self.get(key, default)
        return whole_number(f"the drafter's `{key}`", value, least)

    def number(self, key: str, default: float | None = None) -> float:
        value = self.require(key) if default is None else self.get(key, default)
        if type(value) not in (int, float) or not (value == default or 0 < value < math.inf):
            raise DDTreeError(f"the drafter's `{key}` must be a number above 0, not {value!r}")
        return float(value)

    def flag(self, *names: str) -> bool | None:
        """The first of these keys that is set."""
        key = self.first_set(*names)
        return None if key is None else true_or_false(f"the drafter's `{key}`", self.get(key))

    def items(self, key: str, kind: type[T], default: list[T] | None = None) -> tuple[T, ...]:
        value = self.require(key) if default is None else self.get(key, default)
        if not isinstance(value, list) or not all(type(item) is kind for item in value):
            raise DDTreeError(f"the drafter's `{key}` must be a list of {kind.__name__}, not {value!r}")
        return tuple(value)

    def refuse_all_but(self, allowed: Mapping[str, tuple[Any, ...]]) -> None:
        for key, values in allowed.items():
            if (value := self.get(key, values[0])) not in values:
                raise DDTreeError(f"the drafter sets `{key}: {value}`, which ddtree does not implement")


def unknown_keys(section: Mapping[str, Any], prefix: str = "") -> list[str]:
    """The dotted names of the keys in a config.json that are set, and that no list above has."""
    unknown = []
    for key, value in section.items():
        if key in (*DRAFTING_SECTIONS, *BACKBONE_SECTIONS, *ROPE_SECTIONS):
            unknown += unknown_keys(value or {}, f"{prefix}{key}.")
        elif key not in KNOWN and value is not None:
            unknown.append(prefix + key)
    return unknown
