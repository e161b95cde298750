"""Strict loading. A wrongly loaded drafter still gives correct text, so nothing may be skipped or guessed."""

from pathlib import Path

import torch
from torch import Tensor, nn

from ..errors import DDTreeError
from ..hub import locate, read_json, read_tensors
from ..target import Target
from .backbone import Backbone
from .base import Drafter
from .block import BlockDrafter
from .config import DraftConfig, parse_config


def load_drafter(name: str | Path, target: Target) -> Drafter:
    """The drafter at a hub id or folder, on the target's device and in its dtype."""
    folder = locate(name)
    if (folder / "mask_embedding.pt").exists():
        raise DDTreeError(f"{name} has a mask_embedding.pt, which ddtree does not implement")
    tensors = read_tensors(folder)
    shapes = {key: tensor.shape for key, tensor in tensors.items()}
    config = parse_config(read_json(folder / "config.json"), shapes, len(target.layers))
    check_fit(config, target.hidden_size, target.vocab_size, len(target.layers))

    with torch.device("meta"):
        backbone = Backbone(config)
        if "embed_tokens.weight" in tensors:
            backbone.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        if "lm_head.weight" in tensors:
            backbone.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
    _check_tensors(str(name), backbone.state_dict(), tensors)
    backbone.load_state_dict(tensors, assign=True)
    backbone.requires_grad_(False).to(target.device, target.dtype)
    embed, head = getattr(backbone, "embed_tokens", target.embed), getattr(backbone, "lm_head", target.head)
    return BlockDrafter(backbone, embed, head, target.kernels)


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


def _check_tensors(name: str, expected: dict[str, Tensor], found: dict[str, Tensor]) -> None:
    faults = {
        "unknown tensors": sorted(found.keys() - expected.keys()),
        "missing tensors": sorted(expected.keys() - found.keys()),
        "wrong shapes": [
            f"{key} is {list(found[key].shape)}, not {list(tensor.shape)}"
            for key, tensor in expected.items()
            if key in found and found[key].shape != tensor.shape
        ],
        "quantised tensors": [
            key
            for key, tensor in expected.items()
            if key in found and tensor.is_floating_point() and found[key].element_size() == 1
        ],
    }
    report = [
        f"{kind}: {', '.join(keys[:6])}{f' and {len(keys) - 6} more' if len(keys) > 6 else ''}"
        for kind, keys in faults.items()
        if keys
    ]
    if report:
        raise DDTreeError(f"the drafter {name} does not match its config; {'; '.join(report)}")
