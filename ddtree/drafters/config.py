"""A block drafter's config.json, in any trainer's layout, as one record for the engine and the plugin.

It is parsed as JSON: transformers' config classes reject some layouts and erase `sliding_window` in others.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ..errors import DDTreeError
from ..files import check_format
from .families import check_family
from .keys import BACKBONE_VALUES, FAMILY_VALUES, VLLM_LAYER_KEYS, Keys, unknown_keys
from .rope import Yarn, read_theta, read_yarn, rope_parameters

Shapes = Mapping[str, Sequence[int]]

DRAFTER_FORMAT = 1  # of the drafters that ddtree trains
BLOCK_SIZE_KEYS = ("block_size", "dspark_block_size")
ALIGNMENT_KEYS = ("sample_from_anchor", "shift_label", "dspark_bonus_anchor")
CAUSAL_KEYS = ("is_causal", "causal", "causal_head", "dflash_query_causal")
# The keys that list taps, and how much larger their ids are. Some count the embedding as hidden state 0.
TAP_KEYS = {
    "target_layer_ids": 0,
    "dspark_target_layer_ids": 0,
    "aux_hidden_state_layer_ids": 1,
    "eagle_aux_hidden_state_layer_ids": 1,
    "layer_ids": 1,
}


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
    embedding_scale: float = 1.0  # on the rows of the embedding as they are stored
    output_multiplier: float = 1.0
    softcap: float = 0.0
    draft_vocab_size: int = 0  # rows of an lm_head that `d2t` maps to target ids; 0 for the target's own ids
    vocab_padding: int = 0  # the last ids of the vocabulary, which it reads but never drafts
    markov_rank: int = 0  # DSpark
    markov_kind: str = "vanilla"
    markov_top_k: int = 0  # if set, the Markov head chooses among this many of the backbone's best tokens
    confidence_inputs: int = 0  # the hidden size, plus the Markov rank if the confidence reads the parent
    conv_kernel: int = 0  # DFlash2
    conv_group: int = 0
    selector_rank: int = 0
    selector_top_k: int = 0

    @property
    def lm_head_rows(self) -> int:
        return self.draft_vocab_size or self.vocab_size - self.vocab_padding

    @property
    def family(self) -> str:
        if self.selector_rank:
            return "DFlash2"
        return "DSpark" if self.markov_rank or self.confidence_inputs else "DFlash"


def parse_config(
    raw: Mapping[str, Any],
    shapes: Shapes,
    target_layers: int,
    target_embedding_scale: float = 1.0,
    own_backbone: bool = True,
) -> DraftConfig:
    """`shapes` are the checkpoint's tensor shapes by standard name, or empty before the download.

    A drafter that states no scale for its embeddings takes the target's, as Gemma's were trained to.
    Without `own_backbone`, vLLM runs the layers, so the settings that only it implements are let through.
    """
    check_format(Path("the drafter's config.json"), raw.get("ddtree_format", DRAFTER_FORMAT), DRAFTER_FORMAT)
    keys = Keys.drafting(raw)
    backbone = Keys.backbone(raw)
    speculators = "speculators_model_type" in raw
    check_family(raw, shapes)
    keys.refuse_all_but(FAMILY_VALUES)
    let_through = () if own_backbone else VLLM_LAYER_KEYS
    keys.refuse_all_but({key: values for key, values in BACKBONE_VALUES.items() if key not in let_through})
    if speculators:
        Keys(raw).require("transformer_layer_config")
        keys.require("aux_hidden_state_layer_ids")
    hidden_size = backbone.size("hidden_size")
    if keys.get("target_hidden_size", hidden_size) != hidden_size:
        raise DDTreeError("a drafter whose hidden_size is not its target_hidden_size is not implemented")

    layers = backbone.size("num_hidden_layers")
    heads = backbone.size("num_attention_heads")
    kv_heads = backbone.size("num_key_value_heads")
    if heads % kv_heads:
        raise DDTreeError("the drafter's num_key_value_heads does not divide its num_attention_heads")
    q_norm_shape = shapes.get("layers.0.self_attn.q_norm.weight", [hidden_size // heads])
    vocab_size = backbone.size("vocab_size")
    draft_vocab_size = keys.size("draft_vocab_size", shapes.get("d2t", [vocab_size])[0])
    markov_rank = keys.size("markov_rank", shapes.get("markov_head.markov_w1.weight", [0])[-1], least=0)
    windows, causal = _visibility(keys, layers, speculators)
    usual_block_size = 8 if speculators else 15 if markov_rank else 16
    config = DraftConfig(
        hidden_size=hidden_size,
        mlp_size=backbone.size("intermediate_size"),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=backbone.size("head_dim", q_norm_shape[0]),
        vocab_size=vocab_size,
        taps=_taps(keys, layers, target_layers),
        mask_id=keys.size("mask_token_id", least=0),
        block_size=keys.size(keys.first_set(*BLOCK_SIZE_KEYS) or "block_size", usual_block_size),
        windows=windows,
        causal=causal,
        rope_theta=read_theta(backbone),
        yarn=read_yarn(backbone) if own_backbone else None,
        anchor_first=_anchor_first(keys, markov_rank > 0, speculators),
        eps=backbone.number("rms_norm_eps", 1e-6),
        attention_bias=bool(backbone.flag("attention_bias")),
        embedding_scale=keys.number("input_embedding_scale", target_embedding_scale),
        output_multiplier=keys.number("output_multiplier", 1.0) * keys.number("logit_scale", 1.0),
        softcap=keys.number("final_logit_softcapping", 0.0),
        draft_vocab_size=draft_vocab_size if draft_vocab_size != vocab_size or "d2t" in shapes else 0,
        markov_rank=markov_rank,
    )
    return _with_dflash2(_with_dspark(config, keys, shapes), keys, shapes)


def guesses(raw: Mapping[str, Any], config: DraftConfig, is_block_size_given: bool) -> list[str]:
    """A warning for each thing that `parse_config` had to guess. A wrong guess only lowers acceptance."""
    keys = Keys.drafting(raw)
    warnings = []
    if unknown := unknown_keys(raw):
        warnings.append(
            "ddtree doesn't know these keys of the drafter's config.json, and ignores them: "
            f"{', '.join(unknown)}. If they change the draft, acceptance will be low"
        )
    if not is_block_size_given and not keys.first_set(*BLOCK_SIZE_KEYS):
        warnings.append(
            f"the drafter's config.json has no block_size, so {config.block_size} is assumed; "
            "set the block size if it was trained at another"
        )
    if not keys.first_set(*TAP_KEYS):
        warnings.append(
            f"the drafter's config.json has no target_layer_ids, so {list(config.taps)} is assumed; "
            "add that key if it was trained on other layers"
        )
    # Plain DFlash and DFlash2 fill in unless they say otherwise. DSpark is trained both ways.
    if not keys.first_set(*ALIGNMENT_KEYS) and (config.markov_rank or _is_named_dspark(keys)):
        assumed = "true (anchor-first)" if config.anchor_first else "false (fill-in)"
        warnings.append(
            f"the drafter's config.json has no sample_from_anchor, so {assumed} is assumed; "
            "add that key, as true if the anchor's row was trained to predict the next token"
        )
    return warnings


def _with_dspark(config: DraftConfig, keys: Keys, shapes: Shapes) -> DraftConfig:
    """The tensors fill in what the config leaves out. Where the two disagree, loading fails."""
    if config.markov_rank and keys.number("logit_scale", 1.0) != 1:
        raise DDTreeError("a drafter with both a Markov head and a `logit_scale` is not implemented")
    kind_by_tensor = {"markov_head.gate_proj.weight": "gated", "markov_head.joint_proj.weight": "rnn"}
    stored_kind = next((kind for name, kind in kind_by_tensor.items() if name in shapes), "vanilla")
    if shapes:  # Trainers disagree on the defaults of the two confidence flags.
        shape = shapes.get("confidence_head.proj.weight")
        has_confidence = shape is not None
        reads_parent = shape is not None and shape[-1] != config.hidden_size
    else:
        has_confidence = bool(keys.flag("enable_confidence_head"))
        reads_parent = keys.flag("confidence_head_with_markov") is not False
    return replace(
        config,
        markov_kind=keys.get("markov_head_type", stored_kind),
        markov_top_k=keys.size("dspark_draft_topk", 0, least=0),
        confidence_inputs=config.hidden_size + config.markov_rank * reads_parent if has_confidence else 0,
    )


def _with_dflash2(config: DraftConfig, keys: Keys, shapes: Shapes) -> DraftConfig:
    has_tensors = any(name.startswith("candidate_selector.") for name in shapes)
    if not (has_tensors or keys.get("selector_rank") or keys.get("conv_kernel_size")):
        return config
    if config.draft_vocab_size or config.family == "DSpark":
        raise DDTreeError("a DFlash2 drafter with DSpark's heads or a reduced vocabulary is not implemented")
    if config.hidden_size % keys.size("conv_group_size"):
        raise DDTreeError("the drafter's conv_group_size does not divide its hidden_size")
    return replace(
        config,
        conv_kernel=keys.size("conv_kernel_size"),
        conv_group=keys.size("conv_group_size"),
        selector_rank=keys.size("selector_rank"),
        selector_top_k=keys.size("selector_top_k"),
    )


def _taps(keys: Keys, layers: int, target_layers: int) -> tuple[int, ...]:
    stated = {
        key: tuple(layer - shift for layer in keys.items(key, int))
        for key, shift in TAP_KEYS.items()
        if keys.get(key) is not None
    }
    if len(set(stated.values())) > 1:
        raise DDTreeError(f"the drafter's {' and '.join(stated)} name different layers of the target")
    if stated:
        return next(iter(stated.values()))
    if layers == 1:
        return (target_layers // 2,)
    return tuple(round(1 + i * (target_layers - 4) / (layers - 1)) for i in range(layers))


def _visibility(keys: Keys, layers: int, speculators: bool) -> tuple[tuple[int, ...], tuple[bool, ...]]:
    """Each layer's window, and whether it is causal."""
    # Without `layer_types`, transformers lets the layers from `max_window_layers` on slide.
    full_layers = layers
    if keys.flag("use_sliding_window") and keys.get("sliding_window"):
        full_layers = keys.size("max_window_layers", 28, least=0)
    by_default = ["full_attention" if i < full_layers else "sliding_attention" for i in range(layers)]
    kinds = keys.items("layer_types", str, by_default)
    if len(kinds) != layers or set(kinds) - {"full_attention", "sliding_attention"}:
        raise DDTreeError(
            f"the drafter's `layer_types` must be {layers} of full_ or sliding_attention: {list(kinds)}"
        )
    sliding = [kind == "sliding_attention" for kind in kinds]

    causal = list(sliding)
    two_way = keys.flag("sliding_window_non_causal")
    if two_way is None:
        two_way = keys.get("speculators_model_type") == "dflash2"
    if speculators and two_way:
        causal = [False] * layers
    if (forced := keys.flag(*CAUSAL_KEYS)) is not None:
        causal = [forced] * layers

    if keys.flag("use_swa") and not any(sliding):
        sliding = [True] * layers
    window_key = "swa_window_size" if keys.get("swa_window_size") else "sliding_window"
    window = keys.size(window_key) if any(sliding) else 0
    return tuple(window if slides else 0 for slides in sliding), tuple(causal)


def _anchor_first(keys: Keys, markov: bool, speculators: bool) -> bool:
    if (stated := keys.flag("sample_from_anchor", "shift_label")) is not None:
        return stated
    if (fill_in := keys.flag("dspark_bonus_anchor")) is not None:
        return not fill_in
    return not speculators and (markov or _is_named_dspark(keys))


def _is_named_dspark(keys: Keys) -> bool:
    return any("DSpark" in name for name in keys.items("architectures", str, []))


def to_zlab(config: DraftConfig, target_layers: int) -> dict[str, Any]:
    """The config.json of a DFlash or DSpark drafter in z-lab's layout."""
    drafting: dict[str, Any] = {
        "block_size": config.block_size,
        "mask_token_id": config.mask_id,
        "target_layer_ids": list(config.taps),
        "input_embedding_scale": config.embedding_scale,  # If it were absent, the target's would apply.
    }
    if config.anchor_first:
        drafting["sample_from_anchor"] = True
    if config.output_multiplier != 1:
        drafting["output_multiplier"] = config.output_multiplier
    if config.softcap:
        drafting["final_logit_softcapping"] = config.softcap
    if config.family == "DSpark":  # as SpecForge writes it
        drafting |= {
            "projector_type": "dspark",
            "sample_from_anchor": config.anchor_first,
            "markov_rank": config.markov_rank,
            "markov_head_type": config.markov_kind,
            "enable_confidence_head": config.confidence_inputs > 0,
            "confidence_head_with_markov": config.confidence_inputs > config.hidden_size,
        }
    causal_by_default = config.causal == tuple(window > 0 for window in config.windows)
    return {
        "architectures": [f"{config.family}DraftModel"],
        "model_type": "qwen3",
        "dtype": "bfloat16",
        "hidden_size": config.hidden_size,
        "intermediate_size": config.mlp_size,
        "num_hidden_layers": len(config.windows),
        "num_attention_heads": config.heads,
        "num_key_value_heads": config.kv_heads,
        "head_dim": config.head_dim,
        "vocab_size": config.vocab_size,
        "hidden_act": "silu",
        "rms_norm_eps": config.eps,
        "attention_bias": config.attention_bias,
        "rope_parameters": rope_parameters(config.rope_theta, config.yarn),
        "layer_types": ["sliding_attention" if window else "full_attention" for window in config.windows],
        "use_sliding_window": any(config.windows),
        "sliding_window": max(config.windows) or None,
        **({} if causal_by_default else {"is_causal": config.causal[0]}),
        "block_size": config.block_size,
        "num_target_layers": target_layers,
        "dflash_config": drafting,
    }
