"""Loading a target through transformers."""

from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError

from ..errors import DDTreeError
from ..hub import CONFIG_FILES, locate, read_json
from ..kernels.backend import load_kernels
from .model import Target

FAMILIES = ("llama", "qwen3", "qwen3_moe", "qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text")
DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


def resolve_device(device: str | torch.device | None) -> torch.device:
    if device in (None, "auto"):
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if str(device).partition(":")[0] not in ("cpu", "cuda"):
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
    text = raw.get("text_config") or raw
    rope = text.get("rope_parameters") or text.get("rope_scaling") or {}
    if (kind := rope.get("rope_type", rope.get("type"))) in ("dynamic", "longrope"):
        raise DDTreeError(
            f"{name} uses {kind} RoPE, whose angles change with the length; that is unsupported"
        )
    if text.get("hidden_act", "silu") not in ("silu", "swish"):
        raise DDTreeError(f"{name} uses the activation {text['hidden_act']}; only silu is supported")


def load_target(
    name: str | Path,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    kernels: str = "auto",
) -> Target:
    from transformers import AutoModelForCausalLM  # slow to import

    device = resolve_device(device)
    dtype = resolve_dtype(dtype, device)
    check_architecture(str(name), read_json(locate(name, CONFIG_FILES) / "config.json"))
    backend = load_kernels(kernels, device, dtype)
    folder = locate(name)
    try:
        model, report = AutoModelForCausalLM.from_pretrained(
            folder,
            dtype=dtype,
            device_map=device,
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
        )
    except (OSError, SafetensorError) as error:
        raise DDTreeError(f"the weights of {name} are missing or damaged: {error}") from error
    if missing := sorted(report["missing_keys"]):  # transformers would leave them random
        raise DDTreeError(f"{name} lacks {len(missing)} tensors, such as {', '.join(missing[:3])}")
    return Target(model, backend)
