"""What a block drafter takes from its target, whether that runs in our engine or in a vLLM worker."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ..kernels.backend import Kernels
from ..target import Target
from ..target.projection import Projection

TensorMap = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Borrowed:
    layers: int
    hidden_size: int
    vocab_size: int
    embedding_scale: float  # what the target multiplies its embeddings by
    embed: nn.Embedding | TensorMap  # before that scale
    lm_head: TensorMap
    lm_head_for: Callable[[Tensor], TensorMap]  # the lm_head of some token ids [V'] alone
    kernels: Kernels
    device: torch.device
    dtype: torch.dtype

    @classmethod
    def of(cls, target: Target) -> "Borrowed":
        return cls(
            layers=len(target.layers),
            hidden_size=target.hidden_size,
            vocab_size=target.vocab_size,
            embedding_scale=float(getattr(target.embed, "embed_scale", 1)),
            embed=target.embed,
            lm_head=target.lm_head,
            lm_head_for=lambda ids: Projection.of(target.lm_head.matrix[ids], target.kernels),
            kernels=target.kernels,
            device=target.device,
            dtype=target.dtype,
        )
