"""A block drafter's config.json, in any trainer's layout, as one plain record.

It is parsed as JSON: transformers' config classes reject some layouts and erase `sliding_window` in others.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ..errors import DDTreeError

# Each would change the forward pass, and ignoring it would only show as low acceptance.
UNSUPPORTED_KEYS = (
    "kv_lora_rank",
    "q_lora_rank",
    "attention_sink_bias",
    "add_swa_attention_sink_bias",
    "attention_value_scale",
    "fc_norm",
)


@dataclass(frozen=True)
class Yarn:
    factor: float
    original_length: int
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    attention_factor: float | None = None
    truncate: bool = True


@dataclass(frozen=True)
class DraftConfig:
    hidden_size: int
    mlp_size: int
    heads: int
    kv_heads: int
    head_dim: int
    vocab_size: int
    taps: tuple[int, ...]
    mask_id: int
    block_size: int  # rows in training, the anchor included
    windows: tuple[int, ...]  # per layer; 0 is full attention
    causal: tuple[bool, ...]  # per layer
    rope_theta: float
    yarn: Yarn | None = None
    anchor_first: bool = False  # row j predicts position p + j + 1; else p + j, and row 0 is unused
    eps: float = 1e-6
    attention_bias: bool = False
    embedding_scale: float = 1.0
    output_multiplier: float = 1.0
    softcap: float = 0.0


class Keys:
    """Looks a key up in several sections in turn. Null counts as absent."""

    def __init__(self, *sections: Mapping[str, Any] | None) -> None:
        self.sections = [section for section in sections if section]

    def get(self, key: str, default: Any = None) -> Any:
        return next((s[key] for s in self.sections if s.get(key) is not None), default)

    def require(self, key: str) -> Any:
        if (value := self.get(key)) is None:
            raise DDTreeError(f"the drafter's config.json has no `{key}`")
        return value


def parse_config(
    raw: Mapping[str, Any], shapes: Mapping[str, Sequence[int]], target_layers: int
) -> DraftConfig:
    """`shapes` are the checkpoint's tensor shapes by name, or empty before the download."""
    speculators = "speculators_model_type" in raw
    backbone = Keys(Keys(raw).require("transformer_layer_config") if speculators else raw)
    keys = Keys(raw.get("dspark_config"), raw.get("dflash_config"), raw, *backbone.sections)
    _refuse_unsupported(keys)

    hidden_size, heads = backbone.require("hidden_size"), backbone.require("num_attention_heads")
    layers = backbone.require("num_hidden_layers")
    norm_shape = shapes.get("layers.0.self_attn.q_norm.weight", [hidden_size // heads])
    windows, causal = _visibility(keys, layers, speculators)
    rope_theta, yarn = _rope(backbone)
    return DraftConfig(
        hidden_size=hidden_size,
        mlp_size=backbone.require("intermediate_size"),
        heads=heads,
        kv_heads=backbone.require("num_key_value_heads"),
        head_dim=backbone.get("head_dim", norm_shape[0]),
        vocab_size=backbone.require("vocab_size"),
        taps=_taps(keys, layers, target_layers, speculators),
        mask_id=keys.require("mask_token_id"),
        block_size=keys.get("block_size", 8 if speculators else 16),
        windows=windows,
        causal=causal,
        rope_theta=rope_theta,
        yarn=yarn,
        anchor_first=_anchor_first(keys, shapes, speculators),
        eps=backbone.get("rms_norm_eps", 1e-6),
        attention_bias=backbone.get("attention_bias", False),
        embedding_scale=keys.get("input_embedding_scale", 1.0),
        output_multiplier=keys.get("output_multiplier", 1.0),
        softcap=keys.get("final_logit_softcapping", 0.0),
    )


def _refuse_unsupported(keys: Keys) -> None:
    allowed = {
        "projector_type": ("dflash", "dspark"),
        "attention_mode": ("gqa", "mha"),
        "hidden_act": ("silu", "swish"),
        "is_neox_style": (True,),
        **dict.fromkeys(UNSUPPORTED_KEYS, (False,)),
    }
    for key, values in allowed.items():
        if keys.get(key, values[0]) not in values:
            raise DDTreeError(f"the drafter sets `{key}: {keys.get(key)}`, which ddtree does not implement")


def _taps(keys: Keys, layers: int, target_layers: int, speculators: bool) -> tuple[int, ...]:
    if speculators:  # it counts the embedding as hidden state 0
        return tuple(i - 1 for i in keys.require("aux_hidden_state_layer_ids"))
    if (ids := keys.get("target_layer_ids")) is not None:
        return tuple(ids)
    if layers == 1:
        return (target_layers // 2,)
    return tuple(round(1 + i * (target_layers - 4) / (layers - 1)) for i in range(layers))


def _visibility(keys: Keys, layers: int, speculators: bool) -> tuple[tuple[int, ...], tuple[bool, ...]]:
    kinds = keys.get("layer_types", ["full_attention"] * layers)
    if len(kinds) != layers or set(kinds) - {"full_attention", "sliding_attention"}:
        raise DDTreeError(
            f"the drafter's `layer_types` must be {layers} of full_ or sliding_attention: {kinds}"
        )
    sliding = [kind == "sliding_attention" for kind in kinds]
    causal = list(sliding)
    if speculators and keys.get("sliding_window_non_causal", keys.get("speculators_model_type") == "dflash2"):
        causal = [False] * layers
    if (forced := keys.get("is_causal", keys.get("causal"))) is not None:
        causal = [bool(forced)] * layers
    if keys.get("use_swa") and not any(sliding):
        sliding = [True] * layers
    window = (keys.get("swa_window_size") or keys.require("sliding_window")) if any(sliding) else 0
    return tuple(window if slides else 0 for slides in sliding), tuple(causal)


def _rope(backbone: Keys) -> tuple[float, Yarn | None]:
    """A stray `partial_rotary_factor` is ignored, as it is in training."""
    rope = Keys(backbone.get("rope_scaling"), backbone.get("rope_parameters"))
    theta = float(rope.get("rope_theta") or backbone.require("rope_theta"))
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind == "default":
        return theta, None
    if kind != "yarn" or rope.get("mscale_all_dim"):
        raise DDTreeError(f"the drafter's RoPE scaling is not implemented: {rope.sections[0]}")
    return theta, Yarn(
        rope.require("factor"),
        rope.get("original_max_position_embeddings") or backbone.require("max_position_embeddings"),
        rope.get("beta_fast", 32.0),
        rope.get("beta_slow", 1.0),
        rope.get("attention_factor"),
        rope.get("truncate", True),
    )


def _anchor_first(keys: Keys, shapes: Mapping[str, Sequence[int]], speculators: bool) -> bool:
    if (stated := keys.get("sample_from_anchor", keys.get("shift_label"))) is not None:
        return bool(stated)
    markov = any(name.startswith("markov_head.") for name in shapes) or keys.get("markov_rank", 0) > 0
    return not speculators and (markov or any("DSpark" in name for name in keys.get("architectures", [])))


def to_zlab(config: DraftConfig, target_layers: int) -> dict[str, Any]:
    """config.json in z-lab's layout, which vLLM and SGLang read too."""
    c = config
    rope: dict[str, Any] = {"rope_type": "default", "rope_theta": c.rope_theta}
    if c.yarn:
        rope |= vars(c.yarn) | {"rope_type": "yarn"}
        rope["original_max_position_embeddings"] = rope.pop("original_length")
    drafting = {"block_size": c.block_size, "mask_token_id": c.mask_id, "target_layer_ids": list(c.taps)}
    optional = {
        "sample_from_anchor": (c.anchor_first, False),
        "input_embedding_scale": (c.embedding_scale, 1.0),
        "output_multiplier": (c.output_multiplier, 1.0),
        "final_logit_softcapping": (c.softcap, 0.0),
    }
    drafting |= {key: value for key, (value, default) in optional.items() if value != default}
    by_default = c.causal == tuple(window > 0 for window in c.windows)
    return {
        "architectures": ["DFlashDraftModel"],
        "model_type": "qwen3",
        "dtype": "bfloat16",
        "hidden_size": c.hidden_size,
        "intermediate_size": c.mlp_size,
        "num_hidden_layers": len(c.windows),
        "num_attention_heads": c.heads,
        "num_key_value_heads": c.kv_heads,
        "head_dim": c.head_dim,
        "vocab_size": c.vocab_size,
        "hidden_act": "silu",
        "rms_norm_eps": c.eps,
        "attention_bias": c.attention_bias,
        "rope_parameters": rope,
        "layer_types": ["sliding_attention" if window else "full_attention" for window in c.windows],
        "use_sliding_window": any(c.windows),
        "sliding_window": max(c.windows) or None,
        **({} if by_default else {"is_causal": c.causal[0]}),
        "block_size": c.block_size,
        "num_target_layers": target_layers,
        "dflash_config": drafting,
    }
