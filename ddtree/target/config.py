"""What a target's JSON files say. Whatever vLLM or SGLang would act on is honoured, warned of or refused."""

import json
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ..errors import DDTreeError
from ..hub import read_json
from .families import families
from .quantised import check_quantisation, quantisation

# Keys that a server follows and transformers ignores, with the values that every family assumes.
ASSUMED: dict[str, tuple[Any, ...]] = {
    "is_causal": (True,),
    "logit_scale": (1,),
    "rope_is_neox_style": (True,),
    "dual_chunk_attention_config": (),
    "attention_chunk_size": (),
    "compression_config": (),
}
LENGTH_KEYS = (
    "max_position_embeddings",
    "n_positions",
    "max_seq_len",
    "seq_length",
    "max_sequence_length",
    "max_seq_length",
    "seq_len",
)
QUANTISATION_FILES = ("hf_quant_config.json", "quantize_config.json", "quant_config.json")
NEUTRAL_PENALTIES = {"repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}


def read_config(name: str | Path, folder: Path) -> dict[str, Any]:
    """The config.json of the target `name`, unless a file beside it changes the weights."""
    for file in sorted(folder.glob("adapter_*")):
        if file.stem in ("adapter_config", "adapter_model"):
            raise DDTreeError(
                f"{name} holds a LoRA or other adapter ({file.name}), which would not be applied; "
                "merge it with PEFT's merge_and_unload(), and save the result to a folder of its own"
            )
    raw = read_json(folder / "config.json")
    for file_name in QUANTISATION_FILES:
        if (folder / file_name).exists() and not quantisation(raw):
            raise DDTreeError(f"{name} is quantised as its {file_name} describes, which is unsupported")
    return raw


def check_architecture(name: str, raw: dict[str, Any]) -> None:
    """Refuse a config.json that our forward pass would get wrong."""
    model_type = raw.get("model_type")
    if not isinstance(model_type, str) or model_type not in families():
        raise DDTreeError(
            f"{name} has the unsupported model_type {model_type!r}; supported: {', '.join(families())}"
        )
    architectures = str(raw.get("architectures"))
    if "eagle" in architectures.lower():  # its model_type is its backbone's
        raise DDTreeError(f"{name} is an EAGLE drafter, which is unsupported")
    if "Classification" in architectures or "RewardModel" in architectures:
        raise DDTreeError(
            f"{name} scores text and doesn't generate it: its architectures are {architectures}"
        )

    text = raw.get("text_config") or raw
    for rope in _ropes(text):
        if _rope_type(rope) in ("dynamic", "longrope"):
            raise DDTreeError(
                f"{name} uses {_rope_type(rope)} RoPE, whose angles change with the length; "
                "that is unsupported"
            )
    for key, assumed in (ASSUMED | dict(families()[model_type].assumes)).items():
        for section in (raw, text, *_ropes(text)):
            if section.get(key) is not None and section[key] not in assumed:
                supported = f"; supported: {', '.join(map(json.dumps, assumed))}" if assumed else ""
                raise DDTreeError(
                    f"{name} sets {key} to {json.dumps(section[key])}, which is unsupported{supported}"
                )
    check_quantisation(name, raw)


def warn_of_ignored(name: str | Path, folder: Path, raw: Mapping[str, Any]) -> None:
    """Say where a server would run this checkpoint otherwise than we do."""
    generation = folder / "generation_config.json"
    defaults = read_json(generation) if generation.exists() else {}
    penalties = [
        f"{key}={defaults[key]}"
        for key, neutral in NEUTRAL_PENALTIES.items()
        if defaults.get(key) not in (None, neutral)
    ]
    if penalties:
        warnings.warn(
            f"the generation_config.json of {name} sets {', '.join(penalties)}. A vLLM server applies that "
            "by default; here it applies only if your sampling settings say so",
            stacklevel=3,
        )
    if "AutoModelForCausalLM" in (raw.get("auto_map") or {}):
        warnings.warn(
            f"{name} brings its own model code (auto_map), which is not run; it is read as a standard "
            f"{raw['model_type']} model",
            stacklevel=3,
        )


def max_length(text: Mapping[str, Any]) -> int:
    """The most tokens of a prompt and its output, as vLLM derives it from a text config."""
    length = text.get("model_max_length") or min(text[key] for key in LENGTH_KEYS if text.get(key))
    factors = [rope.get("factor") or 1 for rope in _ropes(text) if _rope_type(rope) == "linear"]
    return int(length * max(factors, default=1))


def stop_ids(folder: Path, tokenizer: Any) -> list[int]:
    """The tokens that end an answer, as a loaded target has them. It reads no weights."""
    generation = folder / "generation_config.json"
    raw = read_json(generation if generation.exists() else folder / "config.json")
    stated = raw.get("eos_token_id", (raw.get("text_config") or {}).get("eos_token_id"))
    ends = [*(stated if isinstance(stated, list) else [stated]), getattr(tokenizer, "eos_token_id", None)]
    return [token for token in dict.fromkeys(ends) if token is not None]


def text_config(folder: Path) -> Any:
    """transformers' config of the language model in `folder`."""
    from transformers import AutoConfig  # slow to import

    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False).get_text_config()
    except Exception as error:  # its validation errors share no base class
        raise DDTreeError(f"{folder / 'config.json'} is not valid: {' '.join(str(error).split())}") from error
    # A multimodal config may say it only at the top.
    if read_json(folder / "config.json").get("tie_word_embeddings"):
        config.tie_word_embeddings = True
    config._attn_implementation = config._experts_implementation = None  # either can name code on the hub
    return config


def _ropes(text: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    """The RoPE settings, of which Gemma has one for each type of layer."""
    for key in ("rope_parameters", "rope_scaling"):
        if isinstance(settings := text.get(key), dict):
            yield from [value for value in settings.values() if isinstance(value, dict)] or [settings]


def _rope_type(rope: Mapping[str, Any]) -> Any:
    return rope.get("rope_type", rope.get("type"))
