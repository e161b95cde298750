"""A reduced vocabulary that needs no weights: the rows of the target's lm_head that a drafter may use.

A small drafter spends most of its time in the lm_head. Other servers ignore the file, and use every row.
"""

from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from ..errors import DDTreeError
from ..files import read_stored, write_stored
from .config import DraftConfig

SHORTLIST_FILE = "shortlist.json"
SHORTLIST_FORMAT = 1


@dataclass(frozen=True)
class Shortlist:
    token_ids: list[int]


def save_shortlist(file: Path, token_ids: Tensor) -> None:
    write_stored(file, Shortlist(sorted(token_ids.tolist())), SHORTLIST_FORMAT)


def read_shortlist(file: Path, vocab_size: int) -> Tensor:
    """The distinct token ids [V'] in rising order, on the CPU."""
    if not file.is_file():
        raise DDTreeError(f"there is no shortlist file {file}")
    listed = read_stored(file, Shortlist, SHORTLIST_FORMAT).token_ids
    if not listed or min(listed) < 0 or max(listed) >= vocab_size:
        raise DDTreeError(f"{file} must list token_ids from 0 to {vocab_size - 1}")
    return torch.tensor(listed, device="cpu").unique()


def check_takes_shortlist(file: Path, config: DraftConfig, own_lm_head: bool) -> None:
    if own_lm_head or config.markov_rank or config.selector_rank:
        raise DDTreeError(f"{file} is for a plain DFlash drafter that uses the target's lm_head")
