"""Loading a target through transformers."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError

from ..errors import DDTreeError
from ..hub import CONFIG_FILES, locate
from ..kernels.backend import DELTANET_KERNELS, EXPERT_KERNELS, load_kernels
from ..kernels.cases import Shape
from ..kernels.errors import KernelError
from ..prompts import load_tokenizer
from .config import check_architecture, read_config, text_config, warn_of_ignored
from .families import families
from .model import Target
from .pages import PAGE_SIZE
from .quantised import loading_config, quantisation

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
KV_CACHE_SCALE = re.compile(r"\.[qkv]_(scale|zero_point)$")  # our cache is never quantised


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


def load_target(
    name: str | Path,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    kernels: str = "auto",
) -> Target:
    device = resolve_device(device)
    dtype = resolve_dtype(dtype, device)
    folder = locate(name, CONFIG_FILES)
    raw = read_config(name, folder)
    check_architecture(str(name), raw)
    warn_of_ignored(name, folder, raw)
    config = text_config(folder)
    try:
        backend = load_kernels(kernels, device, dtype, unused_kernels(config), kernel_shapes(config))
    except KernelError as error:
        raise DDTreeError(str(error)) from error
    folder = locate(name)
    try:
        model, report = _from_pretrained(folder, raw, config, device, dtype)
    except (OSError, SafetensorError) as error:
        raise DDTreeError(f"the weights of {name} are missing or damaged: {error}") from error
    except RuntimeError as error:
        if "conversion of the weights" not in str(error):
            raise
        raise DDTreeError(
            f"the expert or quantised tensors of {name} don't match its config; "
            "TRANSFORMERS_VERBOSITY=warning lists them"
        ) from error
    _check_report(str(name), report, families()[raw["model_type"]].skips)
    target = Target(model, backend)
    # vLLM stops at the tokenizer's end token too. In Qwen3.5, only that one ends a turn.
    end = getattr(load_tokenizer(folder), "eos_token_id", None)
    if end is not None and end < target.vocab_size:
        target.stop_ids = tuple(dict.fromkeys((*target.stop_ids, end)))
    return target


def unused_kernels(config: Any) -> frozenset[str]:
    unused: frozenset[str] = frozenset()
    if "linear_attention" not in (getattr(config, "layer_types", None) or ()):
        unused |= DELTANET_KERNELS
    if not getattr(config, "num_experts", None):
        unused |= EXPERT_KERNELS
    return unused


def kernel_shapes(config: Any) -> tuple[Shape, Shape]:
    """What the kernels are checked on: the model's sizes, and those with a window, as a drafter may have."""
    raw = config.to_dict()
    softcap = raw.get("attn_logit_softcapping") or 0.0
    model = replace(Shape.of(raw), page_size=PAGE_SIZE, softcap=softcap, sinks=config.model_type == "gpt_oss")
    return model, replace(model, window=raw.get("sliding_window") or 270)


def _from_pretrained(
    folder: Path, raw: dict[str, Any], config: Any, device: torch.device, dtype: torch.dtype
) -> Any:
    from transformers import AutoModelForCausalLM  # slow to import

    prefix = families()[raw["model_type"]].text_prefix
    if quantisation(raw):
        config.quantization_config = loading_config(folder, raw, device)
    return AutoModelForCausalLM.from_pretrained(
        folder,
        config=config,
        key_mapping={f"^{re.escape(prefix)}": "model."} if prefix else None,
        dtype=dtype,
        device_map=device,
        use_safetensors=True,
        trust_remote_code=False,
        use_kernels=False,  # by default, transformers downloads kernels from the hub and runs them
        ignore_mismatched_sizes=True,  # so that they reach the report, and get a clear message
        output_loading_info=True,
    )


def _check_report(name: str, report: dict[str, Any], skips: tuple[str, ...]) -> None:
    """transformers would leave a missing tensor random, and drop an unknown one such as a scale."""
    faults = {
        "lacks {} tensors": report["missing_keys"],
        "has {} tensors of the wrong shape": [key for key, *_ in report["mismatched_keys"]],
        "has {} tensors that its config doesn't explain": [
            key
            for key in report["unexpected_keys"]
            if not KV_CACHE_SCALE.search(key) and set(skips).isdisjoint(key.split("."))
        ],
    }
    complaints = [
        f"{what.format(len(keys))}, such as {', '.join(sorted(keys)[:3])}"
        for what, keys in faults.items()
        if keys
    ]
    if complaints:
        raise DDTreeError(f"{name} {'; it '.join(complaints)}")
