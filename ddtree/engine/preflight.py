"""What the configs alone can tell, before any weights are fetched: does the pair match, and will it fit?"""

from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from ..drafters.backbone import Backbone
from ..drafters.config import parse_config
from ..drafters.families import is_block_drafter, refuse_other_families
from ..drafters.heads import DraftHeads
from ..drafters.load import NGRAM, check_fit, check_vocabulary
from ..errors import DDTreeError, Misfit
from ..hub import CONFIG_FILES, WEIGHTS_INDEX, locate, read_json
from ..kernels.backend import TORCH
from ..space import disk_shortage, file_bytes, memory, size_text, weight_bytes
from ..target import Target
from ..target.config import check_architecture, max_length, read_config, text_config
from ..target.load import resolve_device, resolve_dtype
from ..target.quantised import KEEP_FP8, has_fp8_units, quantisation, stays_fp8
from .room import Extent

LEAST_LOADED_SHARE = 0.9  # of a checkpoint's bytes, which may include a vision tower or an MTP layer


class TooLarge(Misfit):
    """The pair suits each other, and not the memory."""


def check_pair(
    target: str | Path,
    drafter: str | Path | None,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    requests: int = 1,
    tokens: int = 0,
) -> str:
    """Refuse a pair that can't start `requests` at once, each with up to `tokens` to generate.

    Returns a line on what it needs at the least, and what the device has.
    """
    device = resolve_device(device)
    dtype = resolve_dtype(dtype, device)
    folder = locate(target, CONFIG_FILES)
    raw = read_config(target, folder)
    _refuse_drafter(target, raw)
    check_architecture(str(target), raw)
    config = text_config(folder)
    in_fp8 = stays_fp8(raw, device)
    # The cache grows with the output, so only its first reservation is certain to be needed.
    limit = min(tokens, max_length(config.to_dict()))
    reserved = Extent(prompt=0, limit=limit, current=0).reservation(device)
    footprints = [model_footprint(config, dtype, reserved, in_fp8)]
    if drafter not in (None, NGRAM):
        footprints.append(_drafter_footprint(str(drafter), folder, config, device, dtype, reserved))
    weights, per_request = map(sum, zip(*footprints, strict=True))
    caches = requests * per_request
    available = memory(device)
    line = (
        f"weights {size_text(weights)} and caches {size_text(caches)}, of {size_text(available)} on {device}"
    )
    if method := quantisation(raw).get("quant_method"):
        line += f"; the {method} weights " + ("stay in FP8" if in_fp8 else f"are dequantised to {dtype}")
    if weights + caches > available:
        if weights < available and requests > 1:
            line += f"; lower the batch size, which is batch_size={requests}"
        elif method == "fp8" and has_fp8_units(device) and not in_fp8:
            line += f"; {KEEP_FP8}=1 keeps them in FP8, with a kernel that transformers downloads and runs"
        elif dtype == torch.float32 and weights / 2 < available:
            line += "; dtype bfloat16 halves that"
        raise TooLarge(f"{target} won't fit: {line}")
    _check_disk(folder)
    return line


def check_for_vllm(target: str, drafter: str, gpus: int | None) -> str:
    """The same for a pair that vLLM runs on `gpus` GPUs here, or on unknown ones. Returns a line on memory.

    vLLM judges the target's architecture itself, and keeps its weights at about their stored size.
    """
    folder = locate(target, CONFIG_FILES)
    raw = read_json(folder / "config.json")
    _refuse_drafter(target, raw)
    if not is_block_drafter(read_json(locate(drafter, CONFIG_FILES) / "config.json")):
        raise DDTreeError(f"target.backend=vllm needs a block drafter, and {drafter} is not one")
    config = SimpleNamespace(**raw.get("text_config") or raw)
    if missing := {"num_hidden_layers", "hidden_size", "vocab_size"} - vars(config).keys():
        raise DDTreeError(f"the config.json of {target} has no {min(missing)}")
    drafter_bytes, _ = _drafter_footprint(drafter, folder, config, torch.device("cpu"), torch.bfloat16, 0)
    _check_disk(folder)

    target_bytes = _stored_bytes(folder)
    line = f"weights {size_text(target_bytes)} as stored, and the drafter's {size_text(drafter_bytes)} a GPU"
    if gpus is None or not torch.cuda.is_available():
        return line
    if gpus > (present := torch.cuda.device_count()):
        raise DDTreeError(f"target.vllm.tensor_parallel_size is {gpus}, and torch sees {present} GPUs")
    available = memory(torch.device("cuda"))
    line += f", on {gpus} x {size_text(available)}"
    if target_bytes * LEAST_LOADED_SHARE / gpus + drafter_bytes > available:
        advice = "raise target.vllm.tensor_parallel_size" if gpus < present else "use more GPUs"
        raise TooLarge(f"{target} won't fit: {line}; {advice}, or use a smaller or quantised checkpoint")
    return line


def _refuse_drafter(target: str | Path, raw: dict[str, Any]) -> None:
    if is_block_drafter(raw):  # It may give a language model's `model_type`.
        raise DDTreeError(f"{target} is a drafter, and can't be the target")


def _stored_bytes(folder: Path) -> int:
    """A sharded checkpoint's index states its size, before the shards are fetched."""
    index = folder / WEIGHTS_INDEX
    stated = read_json(index).get("metadata", {}).get("total_size", 0) if index.exists() else 0
    return int(stated) or file_bytes(folder, "*.safetensors")


def model_footprint(config: Any, dtype: torch.dtype, tokens: int, fp8: bool) -> tuple[int, int]:
    """The bytes of a language model with this text config, and of its cache for a request of `tokens`."""
    from transformers import AutoModelForCausalLM  # slow to import

    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=dtype)
    weights = sum(
        p.numel() * (1 if fp8 and ".layers." in name else dtype.itemsize)
        for name, p in model.named_parameters()
    )
    target = Target(model, TORCH)  # It takes the model's weights, so they are counted first.
    return weights, target.new_cache(1, tokens).nbytes


def _drafter_footprint(
    name: str, target_folder: Path, target: Any, device: torch.device, dtype: torch.dtype, tokens: int
) -> tuple[int, int]:
    """The same for any drafter. It refuses one that is not for the target, whose text config is `target`."""
    folder = locate(name, CONFIG_FILES)
    raw = read_config(name, folder)
    refuse_other_families(raw)
    if not is_block_drafter(raw):
        check_architecture(name, raw)
        model = text_config(folder)
        check_vocabulary(model.vocab_size, target.vocab_size)
        _check_tokenizers(folder, target_folder)
        return model_footprint(model, dtype, tokens, stays_fp8(raw, device))
    config = parse_config(raw, {}, target.num_hidden_layers)
    check_fit(config, target.hidden_size, target.vocab_size, target.num_hidden_layers)
    with torch.device("meta"):
        weights = weight_bytes(dtype, Backbone(config), DraftHeads(config))
    per_token = len(config.windows) * 2 * config.kv_heads * config.head_dim
    return weights, tokens * per_token * dtype.itemsize


def _check_tokenizers(*folders: Path) -> None:
    """Added tokens may differ, as they do between a base model and its chat version."""
    files = [folder / "tokenizer.json" for folder in folders]
    if all(file.exists() for file in files):
        first, second = (read_json(file).get("model", {}).get("vocab") for file in files)
        if first != second:
            raise Misfit(
                "the drafter is for another target: the two tokenizers number their tokens differently"
            )


def _check_disk(folder: Path) -> None:
    """Refuse a download that won't fit in the hub's cache."""
    if folder.parent.name != "snapshots":
        return
    present = file_bytes(folder, "*.safetensors") + file_bytes(folder.parents[1], "blobs/*.incomplete")
    if shortage := disk_shortage(folder, _stored_bytes(folder) - present):
        raise DDTreeError(f"the download needs {shortage}; set HF_HOME to a folder on another disk")
