"""A reduced vocabulary that needs no weights: the rows of the target's head that a drafter may use.

A small drafter spends most of its time in the head. Other servers ignore the file, and use every row.
"""

import json
from pathlib import Path

import torch
from torch import Tensor, nn

from ..errors import DDTreeError
from ..files import check_format, write_text
from ..hub import read_json
from ..target import Target
from ..target.projection import Projection
from .config import DraftConfig

SHORTLIST_FILE = "shortlist.json"
SHORTLIST_FORMAT = 1


def save_shortlist(file: Path, token_ids: Tensor) -> None:
    write_text(file, json.dumps({"format": SHORTLIST_FORMAT, "token_ids": sorted(token_ids.tolist())}) + "\n")


def load_shortlist(
    file: Path, config: DraftConfig, target: Target, own_head: bool
) -> tuple[Projection, Tensor]:
    """The reduced head, and the offsets from its rows to target ids."""
    saved = read_json(file)
    check_format(file, saved.get("format"), SHORTLIST_FORMAT)
    if own_head or config.markov_rank or config.selector_rank:
        raise DDTreeError(f"{file} is for a plain DFlash drafter that uses the target's head")
    listed = saved.get("token_ids")
    if not (isinstance(listed, list) and listed and set(listed) <= set(range(target.vocab_size))):
        raise DDTreeError(f"{file} must list token_ids from 0 to {target.vocab_size - 1}")
    ids = torch.tensor(listed, device=target.device).long().unique()
    head = nn.Linear(target.hidden_size, len(ids), bias=False, device="meta")
    head.weight = nn.Parameter(target.head.matrix[ids], requires_grad=False)
    return Projection(head), ids - torch.arange(len(ids), device=ids.device)
