"""Loading a target through transformers."""

import re
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError

from ..errors import DDTreeError
from ..hub import CONFIG_FILES, locate, read_json
from ..kernels.backend import load_kernels
from ..kernels.errors import KernelError
from ..prompts import load_tokenizer
from .model import Target
from .quantised import check_quantisation, loading_config, quantisation

FAMILIES = ("llama", "qwen3", "qwen3_moe", "qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text")
DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
# The vision tower, the multi-token head, and scales for a quantised KV cache.
UNUSED = re.compile(r"(^|\.)(visual|mtp)\.|\.[qkv]_(scale|zero_point)$")


def resolve_device(device: str | torch.device | None) -> torch.device:
    if device in (None, "auto"):
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if not re.fullmatch(r"(cpu|cuda)(:(0|[1-9]\d?))?", str(device)):
        raise DDTreeError(f"device must be cpu, cuda or cuda:N, not {device!r}")
    resolved = torch.device(str(device))
    if resolved.type == "cuda" and (resolved.index or 0) >= torch.cuda.device_count():
        raise DDTreeError(f"device {device} was asked for, but torch sees {torch.cuda.device_count()} GPUs")
    return resolved


def resolve_dtype(dtype: str | torch.dtype | None, device: torch.device) -> torch.dtype:
    if dtype in (None, "auto"):
        return torch.float32 if device.type == "cpu" else torch.bfloat16
    if (name := str(dtype).removeprefix("torch.")) not in DTYPES:
        raise DDTreeError(f"dtype must be one of {', '.join(DTYPES)}, not {dtype!r}")
    return DTYPES[name]


def check_architecture(name: str, raw: dict[str, Any]) -> None:
    """Refuse a config.json that our forward pass would get wrong."""
    if raw.get("model_type") not in FAMILIES:
        kind = raw.get("model_type")
        raise DDTreeError(f"{name} has the unsupported model_type {kind!r}; supported: {', '.join(FAMILIES)}")
    if "eagle" in str(raw.get("architectures")).lower():  # its model_type is its backbone's
        raise DDTreeError(f"{name} is an EAGLE drafter, which is unsupported")
    text = raw.get("text_config") or raw
    rope = text.get("rope_parameters") or text.get("rope_scaling") or {}
    if (kind := rope.get("rope_type", rope.get("type"))) in ("dynamic", "longrope"):
        raise DDTreeError(
            f"{name} uses {kind} RoPE, whose angles change with the length; that is unsupported"
        )
    if text.get("hidden_act", "silu") not in ("silu", "swish"):
        raise DDTreeError(f"{name} uses the activation {text['hidden_act']}; only silu is supported")
    check_quantisation(name, raw)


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


def load_target(
    name: str | Path,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    kernels: str = "auto",
) -> Target:
    device = resolve_device(device)
    dtype = resolve_dtype(dtype, device)
    raw = read_json(locate(name, CONFIG_FILES) / "config.json")
    check_architecture(str(name), raw)
    try:
        backend = load_kernels(kernels, device, dtype)
    except KernelError as error:
        raise DDTreeError(str(error)) from error
    folder = locate(name)
    try:
        model, report = _from_pretrained(folder, raw, device, dtype)
    except (OSError, SafetensorError) as error:
        raise DDTreeError(f"the weights of {name} are missing or damaged: {error}") from error
    except RuntimeError as error:
        if "conversion of the weights" not in str(error):
            raise
        raise DDTreeError(
            f"the expert or quantised tensors of {name} don't match its config; "
            "TRANSFORMERS_VERBOSITY=warning lists them"
        ) from error
    _check_report(str(name), report)
    target = Target(model, backend)
    if not (folder / "generation_config.json").exists():
        # Qwen3.5's config.json names the end of a document only. Its tokenizer names the end of a turn.
        end = getattr(load_tokenizer(folder), "eos_token_id", None)
        if end is not None and end < target.vocab_size:
            target.stop_ids = tuple(dict.fromkeys((*target.stop_ids, end)))
    return target


def _from_pretrained(folder: Path, raw: dict[str, Any], device: torch.device, dtype: torch.dtype) -> Any:
    from transformers import AutoModelForCausalLM  # slow to import

    config = text_config(folder)
    if quantisation(raw):
        config.quantization_config = loading_config(folder, raw, device)
    return AutoModelForCausalLM.from_pretrained(
        folder,
        config=config,
        dtype=dtype,
        device_map=device,
        use_safetensors=True,
        trust_remote_code=False,
        use_kernels=False,  # by default, transformers downloads kernels from the hub and runs them
        ignore_mismatched_sizes=True,  # so that they reach the report, and get a clear message
        output_loading_info=True,
    )


def _check_report(name: str, report: dict[str, Any]) -> None:
    """transformers would leave a missing tensor random, and drop an unknown one such as a scale."""
    faults = {
        "lacks {} tensors": report["missing_keys"],
        "has {} tensors of the wrong shape": [key for key, *_ in report["mismatched_keys"]],
        "has {} tensors that its config doesn't explain": [
            key for key in report["unexpected_keys"] if not UNUSED.search(key)
        ],
    }
    found = [
        f"{what.format(len(keys))}, such as {', '.join(sorted(keys)[:3])}"
        for what, keys in faults.items()
        if keys
    ]
    if found:
        raise DDTreeError(f"{name} {'; it '.join(found)}")
