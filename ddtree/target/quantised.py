"""Quantised targets. transformers loads them; this decides how, and refuses what it would get wrong."""

import math
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from ..errors import DDTreeError
from ..hub import weight_files

KEEP_FP8 = "DDTREE_KEEP_FP8"  # an environment variable


def quantisation(raw: Mapping[str, Any]) -> dict[str, Any]:
    """A config.json's `quantization_config`; empty for plain weights."""
    return raw.get("quantization_config") or (raw.get("text_config") or {}).get("quantization_config") or {}


def check_quantisation(name: str, raw: Mapping[str, Any]) -> None:
    settings = quantisation(raw)
    method = settings.get("quant_method")
    if not settings or method == "fp8" or (method == "mxfp4" and raw.get("model_type") == "gpt_oss"):
        return
    if method != "compressed-tensors" or settings.get("format") != "pack-quantized":
        scheme = f"{method} {settings.get('format') or ''}".strip()
        raise DDTreeError(
            f"{name} is quantised with {scheme}; supported: fp8, compressed-tensors pack-quantized, "
            "and gpt-oss's mxfp4"
        )
    schemes = [group.get("weights") or {} for group in (settings.get("config_groups") or {}).values()]
    if not schemes or any(scheme != schemes[0] for scheme in schemes):
        raise DDTreeError(f"{name} must have one quantisation scheme for all its packed weights")
    if settings.get("transform_config"):
        raise DDTreeError(f"{name} was rotated before quantising (transform_config), which is unsupported")


def has_fp8_units(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 9)


def stays_fp8(raw: Mapping[str, Any], device: torch.device) -> bool:
    """Only on request: to multiply in FP8, transformers downloads a kernel from the hub and runs it."""
    is_fp8 = quantisation(raw).get("quant_method") == "fp8"
    if not (is_fp8 and os.environ.get(KEEP_FP8) == "1" and has_fp8_units(device)):
        return False
    if raw.get("model_type") == "gpt_oss" or (raw.get("text_config") or raw).get("enable_moe_block"):
        raise DDTreeError(f"the experts of a {raw['model_type']} model can't stay in FP8; unset {KEEP_FP8}")
    from transformers.utils import is_kernels_available  # slow to import

    if not is_kernels_available():
        raise DDTreeError(f"{KEEP_FP8}=1 needs `pip install 'transformers[kernels]'`")
    return True


def loading_config(folder: Path, raw: Mapping[str, Any], device: torch.device) -> dict[str, Any]:
    """The `quantization_config` to load with, once the tensors' names and shapes have been checked."""
    settings = quantisation(raw)
    shapes = _shapes(folder)
    if any(name.endswith(".weight_g_idx") for name in shapes):
        raise DDTreeError(f"{folder} has weight_g_idx tensors (reordered groups), which transformers ignores")
    if any(".experts." in name and name.endswith(".weight_zero_point") for name in shapes):
        raise DDTreeError(f"{folder} has asymmetric int4 experts, whose zero points transformers ignores")
    for name in shapes:
        if name.endswith(".weight_packed") and name.replace("_packed", "_scale") not in shapes:
            raise DDTreeError(f"{folder}: {name} has no weight_scale")
    if settings["quant_method"] == "fp8" and (block := settings.get("weight_block_size")):
        _check_blocks(folder, shapes, block)
    if not stays_fp8(raw, device):
        return settings | {"dequantize": True}
    # The config's own list names modules of the multimodal model, so go by the tensors.
    scaled = {_module(name) for name in shapes if name.endswith("_scale_inv")}
    plain = {_module(name) for name in shapes if name.endswith((".weight", ".down_proj"))} | {"lm_head"}
    return settings | {"modules_to_not_convert": sorted(plain - scaled)}


def _module(tensor: str) -> str:
    """The module of the text model that a stored tensor loads into. A layer's experts are one module."""
    return re.sub(r"(?<=\.experts)\..*", "", tensor.rpartition(".")[0].replace(".language_model.", "."))


def _shapes(folder: Path) -> dict[str, list[int]]:
    shapes = {}
    for file in weight_files(folder):
        with safe_open(file, "pt") as opened:
            for name in opened.keys():  # noqa: SIM118
                if not name.startswith(("model.visual.", "mtp.")):
                    tensor = opened.get_slice(name)
                    shapes[name] = tensor.get_shape()
                    if tensor.get_dtype().startswith("F8") and name.endswith(".weight"):
                        shapes.setdefault(f"{name}_scale_inv", [])  # unless it is found, its shape is wrong
    return shapes


def _check_blocks(folder: Path, shapes: Mapping[str, list[int]], block: list[int]) -> None:
    """transformers takes a block's size from the number of scales, which is wrong if the last is partial."""
    for name, shape in shapes.items():
        if (scales := shapes.get(f"{name}_scale_inv")) is None:
            continue
        grid = [math.ceil(size / side) for size, side in zip(shape[-2:], block, strict=True)]
        if scales[-2:] != grid:
            raise DDTreeError(f"{folder}: {name} needs a weight_scale_inv of shape {grid}")
        if any(size > side and size % side for size, side in zip(shape[-2:], block, strict=True)):
            raise DDTreeError(f"{folder}: {name} is {shape}, which is not made of whole {block} blocks")
