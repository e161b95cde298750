"""A lattice in few bytes, and back, bit for bit. docs/formats.md describes the streams.

Nothing is rounded or left out: any builder may read any edge, and a changed last bit can break a tie the
other way. Each column becomes small whole numbers, which zlib then codes.
"""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from ddtree.tree import Lattice

from .codec import deflate, inflate

# Logits in 16 bits are multiples of this, unless they are near 0, and so are the gaps between them.
GRID = np.float32(2**-10)
LARGEST_GAP = 2**24  # in steps of the grid; float32 holds it exactly
WORD = "<i4"


def pack(lattice: Lattice) -> dict[str, Tensor]:
    """From a lattice [A, depth, M, K] on the host."""
    tokens = lattice.tokens.numpy()
    logq = lattice.logq.float().numpy()

    counts = np.bincount(tokens.ravel())
    vocabulary = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]
    rank_of = np.zeros(len(counts), WORD)
    rank_of[vocabulary] = np.arange(len(vocabulary))

    best = logq[..., :1]
    with np.errstate(invalid="ignore", over="ignore"):  # An absent edge is -inf.
        gaps = np.nan_to_num((best - logq) / GRID).clip(0, LARGEST_GAP).round().astype(WORD)
    streams = {
        "vocabulary": vocabulary,
        "ranks": rank_of[tokens],
        "best": best.view(WORD),
        "steps": _unsigned(np.diff(gaps)),
        "corrections": _unsigned(logq.view(WORD) - _on_grid(best, gaps).view(WORD)),
    }
    if lattice.next.any():
        streams["next"] = np.take_along_axis(_by_depth(lattice.next.numpy()), _by_token(tokens), -1)
    if lattice.entropy is not None:
        streams["entropy"] = lattice.entropy.float().numpy().view(WORD)
    return {"shape": torch.tensor(tokens.shape)} | {name: _deflate(words) for name, words in streams.items()}


def unpack(stored: Mapping[str, Tensor]) -> Lattice:
    shape = tuple(stored["shape"].tolist())
    *states, width = shape
    tokens = _inflate(stored["vocabulary"]).astype(np.int64)[_inflate(stored["ranks"])].reshape(shape)

    best = _inflate(stored["best"]).view(np.float32).reshape(*states, 1)
    gaps = np.zeros(shape, WORD)
    np.cumsum(_signed(_inflate(stored["steps"])).reshape(*states, width - 1), -1, out=gaps[..., 1:])
    corrections = _signed(_inflate(stored["corrections"])).reshape(shape)
    logq = (_on_grid(best, gaps).view(WORD) + corrections).view(np.float32)

    following = np.zeros(shape, np.int64)
    if "next" in stored:
        order = _by_token(tokens)
        np.put_along_axis(_by_depth(following), order, _inflate(stored["next"]).reshape(order.shape), -1)
    entropy = None
    if "entropy" in stored:
        entropy = torch.from_numpy(_inflate(stored["entropy"]).view(np.float32).reshape(states))
    return Lattice(torch.from_numpy(tokens), torch.from_numpy(logq), torch.from_numpy(following), entropy)


def _on_grid(best: np.ndarray, gaps: np.ndarray) -> np.ndarray:
    """The product is exact and the difference is rounded once, so every machine gets the same bits."""
    return best - gaps.astype(np.float32) * GRID


def _by_depth(edges: np.ndarray) -> np.ndarray:
    """[A, depth, M x K]"""
    return edges.reshape(*edges.shape[:2], -1)


def _by_token(tokens: np.ndarray) -> np.ndarray:
    """Each depth's edges in the order of their tokens. Those with one token mostly lead to one state."""
    return np.argsort(_by_depth(tokens), axis=-1, kind="stable")


def _unsigned(words: np.ndarray) -> np.ndarray:
    """0, -1, 1, -2, ... become 0, 1, 2, 3, ..., so that the high bytes of a small number are zeros."""
    return (words << 1) ^ (words >> 31)


def _signed(words: np.ndarray) -> np.ndarray:
    return (words.view("<u4") >> 1).view(WORD) ^ -(words & 1)


def _deflate(words: np.ndarray) -> Tensor:
    return torch.frombuffer(bytearray(deflate([words.astype(WORD)])), dtype=torch.uint8)


def _inflate(coded: Tensor) -> np.ndarray:
    return inflate(coded.numpy().tobytes(), [(WORD, [-1])])[0]
