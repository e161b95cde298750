"""What one start of a server records: a description of the server, and its requests in frames.

A log is only ever appended to, a frame at a time. Each frame has its own checksums, so damage spoils only the
frames that it touches. What several requests rest on is in a spare log too, so that no request is lost with
another: the description, and the pieces of text that their prompts share.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ddtree.tree import Lattice

from ..facts import DrafterFacts

FORMAT = 2
SERVER_FILE = "server.json"
LOG_FILE = "requests.log"
SPARE_FILE = "spare.log"

# The arrays of a frame with R rounds, in the order in which they are stored.
ROUND_TYPES = {
    "text": "<i4",  # the tokens from the frame's `start` on
    "position": "<i4",  # [R]: the anchor's position in the text
    "emitted": "<i2",  # [R]
    "nodes": "<i2",  # [R]: how many the step verified
    "load": "<i2",  # [R]: the requests in that step
}
LATTICE_TYPES = {
    "tokens": "<i4",  # [R, depth, M, K]
    "logq": "<f2",
    "next": "<i2",  # only where there are several states
    "entropy": "<f2",  # [R, depth, M]
}


@dataclass(frozen=True, kw_only=True)
class ServedDrafter(DrafterFacts):
    """With what it takes to serve it again."""

    path: str  # a hub id or an absolute path
    revision: str | None
    shortlist: str | bool | None  # as in `speculator_options`


@dataclass(frozen=True)
class Server:
    """The content of server.json."""

    started: str  # ISO 8601, in UTC
    target: str
    vocab_size: int
    markers: dict[str, int]  # the ids of those of MARKERS that the vocabulary has
    drafter: ServedDrafter
    tree: str  # No code is ever imported by this name.
    budget: int
    width: int | list[int] | None
    max_depth: int
    candidates: int  # per state, that the tree could use
    drafted_width: int  # per state, that the drafter was asked for
    size: str  # "auto", "fixed" or "table"
    head: str | None  # as in `speculator_options`; a copy of the file lies beside server.json
    fp64_noise: bool
    device: str
    step_seconds: dict[int, dict[int, float]]  # by nodes, then by requests; empty if nothing was timed
    step_context: int  # the tokens that each timed request had
    token_seconds: dict[int, float] = field(default_factory=dict)  # by nodes: what a token of context adds
    weights: dict[str, str] = field(default_factory=dict)  # digests of the "target" and the "drafter"
    head_checksum: int | None = None  # the CRC-32 of the head's copy


@dataclass(frozen=True)
class Opening:
    """What a request's first frame says of it."""

    prompt_length: int  # After a preemption this counts the earlier output too.
    seed: int
    temperature: float
    has_grammar: bool
    sampling: dict[str, Any]  # the request's other settings
    stop_ids: tuple[int, ...] = ()


def to_stored(lattice: Lattice) -> dict[str, Tensor]:
    """A copy of the lattice in LATTICE_TYPES, on its device."""
    stored = {name: column for name, column in vars(lattice).items() if column is not None}
    if lattice.next.shape[2] == 1:
        del stored["next"]
    types = {name: getattr(torch, np.dtype(kind).name) for name, kind in LATTICE_TYPES.items()}
    return {name: column.to(types[name], copy=True) for name, column in stored.items()}


def from_stored(stored: Mapping[str, Tensor | np.ndarray]) -> Lattice:
    columns = {name: torch.as_tensor(column) for name, column in stored.items()}
    tokens = columns["tokens"].long()
    next_state = columns["next"].long() if "next" in columns else torch.zeros_like(tokens)
    entropy = columns["entropy"].float() if "entropy" in columns else None
    return Lattice(tokens, columns["logq"].float(), next_state, entropy)
