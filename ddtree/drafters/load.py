"""Finding out what kind of drafter a name stands for, and loading it."""

import warnings
from pathlib import Path

import torch
from torch import nn

from ..errors import DDTreeError, Misfit
from ..hub import ALL_FILES, CONFIG_FILES, locate, read_json, read_tensors
from ..target import Target, load_target
from .backbone import Backbone
from .base import Drafter
from .block import BlockDrafter
from .config import DraftConfig, is_block_drafter, parse_config, stated_block_size
from .lm import LMDrafter
from .ngram import NgramDrafter
from .shortlist import SHORTLIST_FILE, load_shortlist
from .weights import HEAD_NAMES, fill, load_heads, standard_names

NGRAM = "ngram"


def load_drafter(
    name: str | Path, target: Target, block_size: int | None = None, min_confidence: float = 0.0
) -> Drafter:
    """The drafter at a hub id or folder, or "ngram", on the target's device and in its dtype.

    `block_size` is what the caller will run; without it, a checkpoint that states none draws a warning.
    """
    if name != NGRAM and is_block_drafter(read_json(locate(name, CONFIG_FILES) / "config.json")):
        return _load_block(name, target, block_size, min_confidence)
    check_min_confidence(min_confidence, has_head=False)
    if name == NGRAM:
        return NgramDrafter()
    model = load_target(name, target.device, target.dtype, target.kernels.name)
    check_vocabulary(model.vocab_size, target.vocab_size)
    return LMDrafter(model)


def _load_block(
    name: str | Path, target: Target, block_size: int | None, min_confidence: float
) -> BlockDrafter:
    folder = locate(name, (*ALL_FILES, "mask_embedding.pt"))  # fetched to be noticed, never opened
    if (folder / "mask_embedding.pt").exists():
        raise DDTreeError(f"{name} has a mask_embedding.pt, which ddtree does not implement")
    raw, tensors = read_json(folder / "config.json"), standard_names(read_tensors(folder))
    config = parse_config(raw, {key: tensor.shape for key, tensor in tensors.items()}, len(target.layers))
    check_fit(config, target.hidden_size, target.vocab_size, len(target.layers))
    check_min_confidence(min_confidence, has_head=config.confidence_inputs > 0)

    with torch.device("meta"):
        backbone = Backbone(config)
        if "embed_tokens.weight" in tensors:
            backbone.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        if "lm_head.weight" in tensors or config.head_rows < config.vocab_size:
            backbone.lm_head = nn.Linear(config.hidden_size, config.head_rows, bias=False)
    fill(backbone, {key: tensor for key, tensor in tensors.items() if not key.startswith(HEAD_NAMES)})
    heads = load_heads(config, tensors, min_confidence).to(target.device, target.dtype)
    backbone.to(target.device, target.dtype)
    if block_size is None and stated_block_size(raw) is None:
        warnings.warn(
            f"the drafter's config.json has no block_size, so {config.block_size} is assumed; "
            "set the block size if it was trained at another",
            stacklevel=3,
        )
    embed, head = getattr(backbone, "embed_tokens", target.embed), getattr(backbone, "lm_head", target.head)
    if (folder / SHORTLIST_FILE).exists():
        head, heads.d2t = load_shortlist(folder / SHORTLIST_FILE, config, target, "lm_head.weight" in tensors)
    return BlockDrafter(backbone, embed, head, target.kernels, heads)


def check_fit(config: DraftConfig, hidden_size: int, vocab_size: int, layers: int) -> None:
    """Refuse a drafter that was made for another target than one of these sizes."""
    if config.hidden_size != hidden_size:
        raise Misfit(
            f"the drafter is for another target: its hidden size is {config.hidden_size}, "
            f"the target's {hidden_size}"
        )
    check_vocabulary(config.vocab_size, vocab_size)
    if not config.taps or not all(-1 <= tap < layers for tap in config.taps):
        raise Misfit(f"the drafter taps layers {list(config.taps)}, but the target has {layers} layers")
    if not 0 <= config.mask_id < vocab_size:
        raise DDTreeError(f"the drafter's mask_token_id {config.mask_id} is outside the vocabulary")


def check_vocabulary(drafter: int, target: int) -> None:
    if drafter != target:
        raise Misfit(f"the drafter is for another target: its vocabulary is {drafter}, the target's {target}")


def check_min_confidence(value: object, has_head: bool = True) -> None:
    if not (isinstance(value, (int, float)) and 0 <= value <= 1):
        raise DDTreeError(f"min_confidence must be a number from 0 to 1, not {value!r}")
    if value and not has_head:
        raise DDTreeError("min_confidence needs a drafter with a confidence head, and this one has none")
