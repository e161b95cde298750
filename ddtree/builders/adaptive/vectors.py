"""The adapter's token vectors in few bytes, since they are most of its file."""

import torch
from torch import Tensor

LEVELS = 16  # A number takes four bits.
LEVEL_STEP = 0.335  # in standard deviations, which gives the least error for normal numbers
FINE_ROWS = 3072  # The first rows are the commonest tokens', and get four more bits for their error.


def pack_vectors(vectors: Tensor) -> dict[str, Tensor]:
    """From [n, rank], where the rank is even."""
    levels, step = _to_levels(vectors)
    error = vectors - _from_levels(levels, step)
    fine_levels, fine_step = _to_levels(error[:FINE_ROWS])
    return {"levels": levels, "step": step, "fine_levels": fine_levels, "fine_step": fine_step}


def unpack_vectors(packed: dict[str, Tensor]) -> Tensor:
    vectors = _from_levels(packed["levels"], packed["step"])
    error = _from_levels(packed["fine_levels"], packed["fine_step"])
    vectors[: len(error)] += error
    return vectors


def _to_levels(vectors: Tensor) -> tuple[Tensor, Tensor]:
    """Two levels a byte [n, rank / 2], and each row's step between levels [n, 1]."""
    step = (LEVEL_STEP * vectors.square().mean(1, keepdim=True).sqrt()).clamp(min=1e-6)
    levels = (vectors / step + LEVELS / 2).floor().clamp(0, LEVELS - 1).to(torch.uint8)
    return levels[:, 0::2] * LEVELS + levels[:, 1::2], step


def _from_levels(pairs: Tensor, step: Tensor) -> Tensor:
    levels = torch.stack([pairs // LEVELS, pairs % LEVELS], -1).flatten(1)
    return (levels.float() - (LEVELS - 1) / 2) * step
