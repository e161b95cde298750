"""The target's token embeddings, read from its checkpoint without loading the model."""

from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from ddtree.hub import weight_files

EMBEDDING_NAME = "embed_tokens.weight"


def read_embeddings(folder: Path, vocab_size: int) -> Tensor | None:
    """[vocab_size, hidden], or None if the files in `folder` don't hold them as floating-point numbers."""
    for file in filter(Path.exists, weight_files(folder)):
        with safe_open(file, "pt") as opened:
            names = [name for name in opened.keys() if name.endswith(EMBEDDING_NAME)]  # noqa: SIM118
            if names:
                embeddings: Tensor = opened.get_tensor(min(names, key=len))
                is_usable = embeddings.is_floating_point() and len(embeddings) >= vocab_size
                return embeddings[:vocab_size] if is_usable else None
    return None


def principal_parts(embeddings: Tensor, rank: int) -> Tensor:
    """From [n, hidden] to [n, rank]: the directions in which they differ most, each with unit variance."""
    centred = embeddings.float() - embeddings.float().mean(0)
    variances, directions = torch.linalg.eigh(centred.T @ centred / len(centred))  # in rising order
    spread = variances[-rank:].clamp(min=1e-6 * float(variances[-1])).sqrt()
    parts: Tensor = centred @ directions[:, -rank:] / spread
    return parts
