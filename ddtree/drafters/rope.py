"""A block drafter's rotary embedding, which is its own and never the target's."""

from typing import Any

import torch

from ..errors import DDTreeError
from ..target.step import Rope
from .keys import ROPE_SECTIONS, Keys

Yarn = dict[str, Any]  # its keys in transformers' `rope_parameters`


def rope_keys(backbone: Keys) -> Keys:
    """The sections that describe the rotation, under transformers' old and new names."""
    return Keys(*map(backbone.get, ROPE_SECTIONS))


def read_theta(backbone: Keys) -> float:
    """The base of the angles. Libraries default it differently, so it must be stated."""
    rope = rope_keys(backbone)
    return (rope if rope.get("rope_theta") else backbone).number("rope_theta")


def rope_kind(rope: Keys) -> str:
    """The kind of scaling. A drafter sees only text, on which M-RoPE is the plain rotation."""
    kind = str(rope.get("rope_type", rope.get("type", "default")))
    return "default" if kind == "mrope" else kind


def read_yarn(backbone: Keys) -> Yarn | None:
    """The scaling, which must be YaRN or none."""
    rope = rope_keys(backbone)
    kind = rope_kind(rope)
    if kind == "default":
        return None
    if kind != "yarn":
        raise DDTreeError(f"the drafter's RoPE scaling is not implemented: {rope.sections[0]}")
    if rope.get("original_max_position_embeddings"):
        original_length = rope.size("original_max_position_embeddings")
    else:
        original_length = backbone.size("max_position_embeddings")
    gains = {key: rope.number(key, 0.0) for key in ("attention_factor", "mscale", "mscale_all_dim")}
    return {
        "rope_type": "yarn",
        "factor": rope.number("factor"),
        "original_max_position_embeddings": original_length,
        "beta_fast": rope.number("beta_fast", 32.0),
        "beta_slow": rope.number("beta_slow", 1.0),
        "truncate": rope.flag("truncate") is not False,
        **{key: gain for key, gain in gains.items() if gain},
    }


def rope_parameters(theta: float, yarn: Yarn | None) -> dict[str, Any]:
    """The section of that name in a transformers config."""
    return {"rope_type": "default", "rope_theta": theta} | (yarn or {})


def make_rope(head_dim: int, theta: float, yarn: Yarn | None) -> Rope:
    """The rotation of whole heads. It is on the CPU, since its backbone may be on the meta device."""
    with torch.device("cpu"):
        if yarn is None:
            return Rope(1.0 / theta ** (torch.arange(0, head_dim, 2, dtype=torch.float32) / head_dim), 1.0)

        from transformers import Qwen3Config  # slow to import
        from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

        config = Qwen3Config(
            head_dim=head_dim,
            rope_parameters=rope_parameters(theta, yarn),
            max_position_embeddings=round(yarn["factor"] * yarn["original_max_position_embeddings"]),
        )
        return Rope(*ROPE_INIT_FUNCTIONS["yarn"](config))
