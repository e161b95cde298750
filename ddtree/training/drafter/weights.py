"""The drafter that training starts from, new or a DFlash checkpoint, and its export for vLLM."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from ddtree.drafters import load_drafter
from ddtree.drafters.backbone import Backbone
from ddtree.drafters.block import BlockDrafter
from ddtree.drafters.config import DRAFTER_FORMAT, DraftConfig, to_zlab
from ddtree.drafters.keys import Keys
from ddtree.errors import DDTreeError
from ddtree.files import atomic, write_json
from ddtree.hub import CONFIG_FILES, locate, read_json
from ddtree.target import Target

from ..answers import Answer
from .loss import Distillation, DSparkDistillation

MARKOV_RANK = 256
# These describe files and tensors of the initial checkpoint that the export doesn't have.
STALE_KEYS = (
    "auto_map",
    "_name_or_path",
    "torch_dtype",
    "has_embed_tokens",
    "has_lm_head",
    "has_own_lm_head",
)


def with_markov_head(config: DraftConfig, kind: str, rank: int | None, is_trained: bool) -> DraftConfig:
    """The config of a DSpark drafter on this backbone."""
    rank = rank or MARKOV_RANK
    return replace(
        config,
        markov_kind=kind,
        markov_rank=rank,
        confidence_inputs=config.hidden_size + rank,
        anchor_first=config.anchor_first or not is_trained,  # Trained rows keep the positions that they know.
    )


def read_dflash(name: str, target: Target) -> tuple[DraftConfig, dict[str, Tensor]]:
    """The config and the backbone's weights of a checkpoint to fine-tune."""
    drafter = load_drafter(name, target)
    if not isinstance(drafter, BlockDrafter) or drafter.config.family != "DFlash":
        raise DDTreeError(f"train.init must be a DFlash checkpoint, and {name} is not")
    config = drafter.config
    weights = dict(drafter.backbone.state_dict())
    borrowed = {"embed_tokens.weight": target.embed.weight, "lm_head.weight": target.lm_head.matrix}
    same = all(torch.equal(weights.pop(key, ours), ours) for key, ours in borrowed.items())
    if not same or config.draft_vocab_size or config.softcap or config.output_multiplier != 1:
        raise DDTreeError(
            f"training uses the target's embedding and lm_head as they are, but {name} does not"
        )
    return config, weights


def starting_loss(
    config: DraftConfig, weights: dict[str, Tensor], target: Target, answers: Sequence[Answer]
) -> Distillation:
    """The loss on `answers` of a backbone with these `weights`, or of a new one if there are none."""
    backbone = Backbone(config).to(target.device)
    for name, parameter in backbone.named_parameters():
        if name.endswith(("o_proj.weight", "down_proj.weight")):
            nn.init.zeros_(parameter)
        elif name.endswith(("q_norm.weight", "k_norm.weight")):
            nn.init.constant_(parameter, 1.4)  # lets attention single out one position early on
    nn.init.constant_(backbone.norm.weight, 0.5)
    if weights:
        backbone.load_state_dict(weights)
    loss_class = DSparkDistillation if config.markov_rank else Distillation
    loss = loss_class(backbone, target.embed.weight, target.lm_head.matrix, answers)
    if weights:
        backbone.fc.weight.data /= loss.tap_scale  # The export multiplies it back.
    return loss


def export(loss: Distillation, target: Target, init: str | None, folder: Path) -> None:
    tensors = dict(loss.backbone.state_dict())
    tensors["fc.weight"] = tensors["fc.weight"] * loss.tap_scale
    tensors = {name: tensor.bfloat16().cpu() for name, tensor in tensors.items()}
    with atomic(folder / "model.safetensors") as partial:
        save_file(tensors, partial, metadata={"format": "pt"})
    initial = read_json(locate(init, CONFIG_FILES) / "config.json") if init else {}
    config = _config(loss.backbone.config, target, initial)
    write_json(folder / "config.json", config | {"ddtree_format": DRAFTER_FORMAT})


def _config(config: DraftConfig, target: Target, initial: Mapping[str, Any]) -> dict[str, Any]:
    """The initial config.json if it is in z-lab's layout, so that every server reads the two alike."""
    ours = to_zlab(config, len(target.layers))
    if initial.get("architectures") == ours["architectures"] and "dflash_config" in initial:
        kept = {key: value for key, value in initial.items() if key not in STALE_KEYS}
        return kept | {"dtype": ours["dtype"]}
    # Without this key, vLLM would take transformers' default of 32,768 for the drafter's limit.
    length = Keys.backbone(initial).get("max_position_embeddings", target.max_length)
    return ours | {"max_position_embeddings": length}
