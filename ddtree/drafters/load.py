"""Finding out what kind of drafter a name stands for, and loading it."""

import warnings
from pathlib import Path

import torch
from torch import nn

from ..errors import DDTreeError
from ..hub import locate, read_json, read_tensors
from ..target import Target
from .backbone import Backbone
from .base import Drafter
from .block import BlockDrafter
from .config import DraftConfig, parse_config, stated_block_size
from .weights import HEAD_NAMES, fill, load_heads, standard_names


def load_drafter(
    name: str | Path, target: Target, block_size: int | None = None, min_confidence: float = 0.0
) -> Drafter:
    """The drafter at a hub id or folder, on the target's device and in its dtype.

    `block_size` is what the caller will run; without it, a checkpoint that states none draws a warning.
    """
    return _load_block(locate(name), target, block_size, min_confidence)


def _load_block(folder: Path, target: Target, block_size: int | None, min_confidence: float) -> BlockDrafter:
    if (folder / "mask_embedding.pt").exists():
        raise DDTreeError(f"{folder} has a mask_embedding.pt, which ddtree does not implement")
    raw, tensors = read_json(folder / "config.json"), standard_names(read_tensors(folder))
    config = parse_config(raw, {key: tensor.shape for key, tensor in tensors.items()}, len(target.layers))
    check_fit(config, target.hidden_size, target.vocab_size, len(target.layers))
    if min_confidence and not config.confidence_inputs:
        raise DDTreeError("min_confidence needs a drafter with a confidence head, and this one has none")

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
    return BlockDrafter(backbone, embed, head, target.kernels, heads)


def check_fit(config: DraftConfig, hidden_size: int, vocab_size: int, layers: int) -> None:
    """Refuse a drafter that was made for another target than one of these sizes."""
    for what, theirs, ours in (
        ("hidden size", config.hidden_size, hidden_size),
        ("vocabulary", config.vocab_size, vocab_size),
    ):
        if theirs != ours:
            raise DDTreeError(
                f"the drafter is for another target: its {what} is {theirs}, the target's {ours}"
            )
    if not all(-1 <= tap < layers for tap in config.taps):
        raise DDTreeError(f"the drafter taps layers {list(config.taps)}, but the target has {layers} layers")
    if not 0 <= config.mask_id < vocab_size:
        raise DDTreeError(f"the drafter's mask_token_id {config.mask_id} is outside the vocabulary")
