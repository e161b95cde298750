"""The drafter that training starts from: a new one, or a DFlash checkpoint."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from ddtree.drafters import load_drafter
from ddtree.drafters.backbone import Backbone
from ddtree.drafters.block import BlockDrafter
from ddtree.drafters.config import DraftConfig
from ddtree.drafters.load import check_fit
from ddtree.errors import DDTreeError
from ddtree.experiments.train.settings import ModelSection, TrainSection
from ddtree.target import Target

MARKOV_RANK = 256


def starting_point(train: TrainSection, target: Target) -> tuple[DraftConfig, dict[str, Tensor] | None]:
    """The config to train, and the backbone's weights for a warm start."""
    weights = None
    if train.init:
        config, weights = _read(train.init, target)
    else:
        config = _new_config(train.model, target)
    if train.markov_head:
        rank = train.markov_rank or MARKOV_RANK
        config = replace(
            config,
            markov_kind=train.markov_head,
            markov_rank=rank,
            confidence_inputs=config.hidden_size + rank,
            anchor_first=config.anchor_first or weights is None,  # trained rows keep the positions they know
        )
    return config, weights


def _read(name: str, target: Target) -> tuple[DraftConfig, dict[str, Tensor]]:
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


def _new_config(model: ModelSection, target: Target) -> DraftConfig:
    config = DraftConfig(
        hidden_size=target.hidden_size,
        mlp_size=model.mlp_size,
        heads=model.heads,
        kv_heads=model.kv_heads,
        head_dim=model.head_dim,
        vocab_size=target.vocab_size,
        taps=tuple(model.taps),
        mask_id=model.mask_token_id,
        block_size=model.block_size,
        windows=(model.window or 0,) * model.layers,
        causal=(bool(model.window),) * model.layers,
        rope_theta=model.rope_theta,
        embedding_scale=float(getattr(target.embed, "embed_scale", 1)),
    )
    check_fit(config, target.hidden_size, target.vocab_size, len(target.layers))
    return config


def new_backbone(config: DraftConfig) -> Backbone:
    backbone = Backbone(config)
    for name, parameter in backbone.named_parameters():
        if name.endswith(("o_proj.weight", "down_proj.weight")):
            nn.init.zeros_(parameter)
        elif name.endswith(("q_norm.weight", "k_norm.weight")):
            nn.init.constant_(parameter, 1.4)  # lets attention single out one position early on
    nn.init.constant_(backbone.norm.weight, 0.5)
    return backbone
