"""The drafter that training starts from: a new one, or a DFlash checkpoint."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from ddtree.drafters import load_drafter
from ddtree.drafters.backbone import Backbone
from ddtree.drafters.block import BlockDrafter
from ddtree.drafters.config import DraftConfig
from ddtree.errors import DDTreeError
from ddtree.target import Target

MARKOV_RANK = 256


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
    same = True
    for key, ours in (
        ("embed_tokens.weight", target.embed.weight),
        ("lm_head.weight", target.lm_head.matrix),
    ):
        same &= torch.equal(weights.pop(key, ours), ours)
    if not same or config.draft_vocab_size or config.softcap or config.output_multiplier != 1:
        raise DDTreeError(
            f"training uses the target's embedding and lm_head as they are, but {name} does not"
        )
    return config, weights


def new_backbone(config: DraftConfig) -> Backbone:
    backbone = Backbone(config)
    for name, parameter in backbone.named_parameters():
        if name.endswith(("o_proj.weight", "down_proj.weight")):
            nn.init.zeros_(parameter)
        elif name.endswith(("q_norm.weight", "k_norm.weight")):
            nn.init.constant_(parameter, 1.4)  # lets attention single out one position early on
    nn.init.constant_(backbone.norm.weight, 0.5)
    return backbone
