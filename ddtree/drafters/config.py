"""A block drafter's config.json, in any trainer's layout, as one plain record.

It is parsed as JSON: transformers' config classes reject some layouts and erase `sliding_window` in others.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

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
MARKOV_KINDS = ("vanilla", "gated", "rnn")
Shapes = Mapping[str, Sequence[int]]
T = TypeVar("T")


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
    draft_vocab_size: int = 0  # rows of a head that `d2t` maps to target ids; 0 for the target's own ids
    markov_rank: int = 0  # DSpark
    markov_kind: str = "vanilla"
    confidence_inputs: int = 0  # the hidden size, plus the Markov rank if the head reads the parent
    conv_kernel: int = 0  # DFlash2
    conv_group: int = 0
    selector_rank: int = 0
    selector_top_k: int = 0

    @property
    def head_rows(self) -> int:
        return self.draft_vocab_size or self.vocab_size

    @property
    def family(self) -> str:
        if self.selector_rank:
            return "DFlash2"
        return "DSpark" if self.markov_rank or self.confidence_inputs else "DFlash"


class Keys:
    """Looks a key up in several sections in turn. Null counts as absent."""

    def __init__(self, *sections: Mapping[str, Any] | None) -> None:
        self.sections = [section for section in sections if section]
        for section in self.sections:
            if not isinstance(section, Mapping):
                raise DDTreeError(f"the drafter's config.json has {section!r} where an object belongs")

    def get(self, key: str, default: Any = None) -> Any:
        return next((s[key] for s in self.sections if s.get(key) is not None), default)

    def require(self, key: str) -> Any:
        if (value := self.get(key)) is None:
            raise DDTreeError(f"the drafter's config.json has no `{key}`")
        return value

    def size(self, key: str, default: int | None = None, least: int = 1) -> int:
        value = self.require(key) if default is None else self.get(key, default)
        if type(value) is not int or value < least:
            raise DDTreeError(f"the drafter's `{key}` must be a whole number from {least} up, not {value!r}")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        value = self.require(key) if default is None else self.get(key, default)
        if type(value) not in (int, float) or not (value == default or 0 < value < math.inf):
            raise DDTreeError(f"the drafter's `{key}` must be a number above 0, not {value!r}")
        return float(value)

    def flag(self, *names: str) -> bool | None:
        """The first of these keys that is set. Text such as "false" would count as true."""
        for key in names:
            if (value := self.get(key)) is not None:
                if value not in (True, False):
                    raise DDTreeError(f"the drafter's `{key}` must be true or false, not {value!r}")
                return bool(value)
        return None

    def items(self, key: str, kind: type[T], default: list[T] | None = None) -> tuple[T, ...]:
        value = self.require(key) if default is None else self.get(key, default)
        if not isinstance(value, list) or not all(type(item) is kind for item in value):
            raise DDTreeError(f"the drafter's `{key}` must be a list of {kind.__name__}, not {value!r}")
        return tuple(value)


def is_block_drafter(raw: Mapping[str, Any]) -> bool:
    """As against a language model. Some block drafters give a language model's `model_type`."""
    marks = ("speculators_model_type", "dflash_config", "dspark_config", "target_layer_ids", "markov_rank")
    names = f"{raw.get('architectures')} {raw.get('model_type')}".lower()
    return any(raw.get(key) is not None for key in marks) or "dflash" in names or "dspark" in names


def stated_block_size(raw: Mapping[str, Any]) -> int | None:
    return _drafting_keys(raw).get("block_size")


def _drafting_keys(raw: Mapping[str, Any]) -> Keys:
    return Keys(raw.get("dspark_config"), raw.get("dflash_config"), raw, raw.get("transformer_layer_config"))


def parse_config(raw: Mapping[str, Any], shapes: Shapes, target_layers: int) -> DraftConfig:
    """`shapes` are the checkpoint's tensor shapes by standard name, or empty before the download."""
    speculators = "speculators_model_type" in raw
    backbone = Keys(Keys(raw).require("transformer_layer_config") if speculators else raw)
    keys = _drafting_keys(raw)
    _refuse_unsupported(keys)

    hidden_size, heads = backbone.size("hidden_size"), backbone.size("num_attention_heads")
    layers, vocab_size = backbone.size("num_hidden_layers"), backbone.size("vocab_size")
    if heads % backbone.size("num_key_value_heads"):
        raise DDTreeError("the drafter's num_key_value_heads does not divide its num_attention_heads")
    if keys.get("target_hidden_size", hidden_size) != hidden_size:
        raise DDTreeError("a drafter whose hidden_size is not its target_hidden_size is not implemented")
    dspark, dflash2 = _dspark(keys, shapes, hidden_size), _dflash2(keys, shapes, hidden_size)
    draft_vocab_size = keys.size("draft_vocab_size", shapes.get("d2t", [vocab_size])[0])
    mapped = draft_vocab_size != vocab_size or "d2t" in shapes
    if dflash2 and (mapped or dspark["markov_rank"] or dspark["confidence_inputs"]):
        raise DDTreeError("a DFlash2 drafter with DSpark's heads or a reduced vocabulary is not implemented")
    norm_shape = shapes.get("layers.0.self_attn.q_norm.weight", [hidden_size // heads])
    windows, causal = _visibility(keys, layers, speculators)
    rope_theta, yarn = _rope(backbone)
    return DraftConfig(
        hidden_size=hidden_size,
        mlp_size=backbone.size("intermediate_size"),
        heads=heads,
        kv_heads=backbone.size("num_key_value_heads"),
        head_dim=backbone.size("head_dim", norm_shape[0]),
        vocab_size=vocab_size,
        taps=_taps(keys, layers, target_layers, speculators),
        mask_id=keys.size("mask_token_id", least=0),
        block_size=keys.size("block_size", 8 if speculators else 15 if dspark["markov_rank"] else 16),
        windows=windows,
        causal=causal,
        rope_theta=rope_theta,
        yarn=yarn,
        anchor_first=_anchor_first(keys, dspark["markov_rank"] > 0, speculators),
        eps=backbone.number("rms_norm_eps", 1e-6),
        attention_bias=backbone.get("attention_bias", False),
        embedding_scale=keys.number("input_embedding_scale", 1.0),
        output_multiplier=keys.number("output_multiplier", 1.0),
        softcap=keys.number("final_logit_softcapping", 0.0),
        draft_vocab_size=draft_vocab_size if mapped else 0,
        **dspark,
        **dflash2,
    )


def _dspark(keys: Keys, shapes: Shapes, hidden_size: int) -> dict[str, Any]:
    """The tensors fill in what the config leaves out. Where the two disagree, loading fails."""
    rank = keys.size("markov_rank", shapes.get("markov_head.markov_w1.weight", [0])[-1], least=0)
    extra = {"gated": "markov_head.gate_proj.weight", "rnn": "markov_head.joint_proj.weight"}
    kind = keys.get("markov_head_type", next((k for k, name in extra.items() if name in shapes), "vanilla"))
    inputs = 0
    if shapes:  # trainers disagree on the defaults of the two confidence flags
        if (shape := shapes.get("confidence_head.proj.weight")) is not None:
            inputs = hidden_size + rank * (shape[-1] != hidden_size)
    elif keys.get("enable_confidence_head"):
        inputs = hidden_size + rank * bool(keys.get("confidence_head_with_markov", True))
    return {"markov_rank": rank, "markov_kind": kind, "confidence_inputs": inputs}


def _dflash2(keys: Keys, shapes: Shapes, hidden_size: int) -> dict[str, Any]:
    if not keys.get("selector_rank") and not any(name.startswith("candidate_selector.") for name in shapes):
        return {}
    if hidden_size % keys.size("conv_group_size"):
        raise DDTreeError("the drafter's conv_group_size does not divide its hidden_size")
    return {
        "conv_kernel": keys.size("conv_kernel_size"),
        "conv_group": keys.size("conv_group_size"),
        "selector_rank": keys.size("selector_rank"),
        "selector_top_k": keys.size("selector_top_k"),
    }


def _refuse_unsupported(keys: Keys) -> None:
    allowed = {
        "speculators_model_type": ("dflash", "dspark", "dflash2"),
        "markov_head_type": MARKOV_KINDS,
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
        return tuple(i - 1 for i in keys.items("aux_hidden_state_layer_ids", int))
    if keys.get("target_layer_ids") is not None:
        return keys.items("target_layer_ids", int)
    if layers == 1:
        return (target_layers // 2,)
    return tuple(round(1 + i * (target_layers - 4) / (layers - 1)) for i in range(layers))


def _visibility(keys: Keys, layers: int, speculators: bool) -> tuple[tuple[int, ...], tuple[bool, ...]]:
    kinds = keys.items("layer_types", str, ["full_attention"] * layers)
    if len(kinds) != layers or set(kinds) - {"full_attention", "sliding_attention"}:
        raise DDTreeError(
            f"the drafter's `layer_types` must be {layers} of full_ or sliding_attention: {list(kinds)}"
        )
    sliding = [kind == "sliding_attention" for kind in kinds]
    causal = list(sliding)
    if speculators and keys.get("sliding_window_non_causal", keys.get("speculators_model_type") == "dflash2"):
        causal = [False] * layers
    if (forced := keys.flag("is_causal", "causal")) is not None:
        causal = [forced] * layers
    if keys.flag("use_swa") and not any(sliding):
        sliding = [True] * layers
    window_key = "swa_window_size" if keys.get("swa_window_size") else "sliding_window"
    window = keys.size(window_key) if any(sliding) else 0
    return tuple(window if slides else 0 for slides in sliding), tuple(causal)


def _rope(backbone: Keys) -> tuple[float, Yarn | None]:
    """A stray `partial_rotary_factor` is ignored, as it is in training."""
    rope = Keys(backbone.get("rope_scaling"), backbone.get("rope_parameters"))
    theta = (rope if rope.get("rope_theta") else backbone).number("rope_theta")
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind == "default":
        return theta, None
    if kind != "yarn" or rope.get("mscale_all_dim"):
        raise DDTreeError(f"the drafter's RoPE scaling is not implemented: {rope.sections[0]}")
    return theta, Yarn(
        rope.number("factor"),
        rope.get("original_max_position_embeddings") or backbone.require("max_position_embeddings"),
        rope.number("beta_fast", 32.0),
        rope.number("beta_slow", 1.0),
        rope.get("attention_factor"),
        rope.get("truncate", True),
    )


def _anchor_first(keys: Keys, markov: bool, speculators: bool) -> bool:
    if (stated := keys.flag("sample_from_anchor", "shift_label")) is not None:
        return stated
    return not speculators and (
        markov or any("DSpark" in name for name in keys.items("architectures", str, []))
    )


def to_zlab(config: DraftConfig, target_layers: int) -> dict[str, Any]:
    """The config.json of a DFlash or DSpark drafter in z-lab's layout."""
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
    if c.family == "DSpark":  # as SpecForge writes it
        drafting |= {
            "projector_type": "dspark",
            "sample_from_anchor": c.anchor_first,
            "markov_rank": c.markov_rank,
            "markov_head_type": c.markov_kind,
            "enable_confidence_head": c.confidence_inputs > 0,
            "confidence_head_with_markov": c.confidence_inputs > c.hidden_size,
        }
    by_default = c.causal == tuple(window > 0 for window in c.windows)
    return {
        "architectures": [f"{c.family}DraftModel"],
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
