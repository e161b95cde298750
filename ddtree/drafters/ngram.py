"""A drafter with no weights: what followed the text's last few tokens where they appeared before."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..tree import History, Lattice

MATCHES = 8
LONGEST = 8  # tokens of a match that count
# A match of n tokens weighs n squared, against this weight for a token that no match offers.
OTHER_WEIGHT = 2.0


class NgramDrafter:
    taps: tuple[int, ...] = ()
    block_size = 16

    def depth(self, block_size: int) -> int:
        return block_size - 1

    def describe(self) -> str:
        return f"n-gram, the {MATCHES} longest matches in the prompt and output, block {self.block_size}"

    def new_state(self, batch: int, capacity: int, block_size: int) -> "NgramState":
        return NgramState(self.depth(block_size))

    def lattices_at(
        self, tokens: Tensor, taps: Tensor, anchors: Tensor, block_size: int, width: int
    ) -> Lattice:
        return _lattice(tokens.expand(len(anchors), -1), anchors, self.depth(block_size)).narrow(width)


class NgramState:
    """Holds nothing, since the history has the whole text."""

    def __init__(self, depth: int) -> None:
        self.depth = depth

    def reset(self, slot: int) -> None:
        pass

    def prefill(self, slot: int, start: int, tokens: Tensor, taps: Tensor) -> None:
        pass

    def commit(self, history: History, tokens: Tensor, taps: Tensor, count: Tensor) -> None:
        pass

    def draft(self, history: History, width: int) -> Lattice:
        text = history.tokens[:, : history.max_position + 1]
        return _lattice(text, history.position, self.depth).narrow(width)


def _matches(text: Tensor, position: Tensor) -> tuple[Tensor, Tensor]:
    """Where the longest matches end, the latest first among equals, and their lengths; both [B, MATCHES]."""
    size = max(text.shape[1], MATCHES)
    padded = F.pad(text, (LONGEST - 1, size - text.shape[1]), value=-1)
    windows = padded.unfold(1, LONGEST, 1)  # A view [B, size, LONGEST] of the tokens up to each position.
    ends = torch.arange(size, device=text.device)
    recent = padded.gather(1, position[:, None] + torch.arange(LONGEST, device=text.device))[:, None]
    matching = ends < position[:, None]
    lengths = torch.zeros_like(matching, dtype=torch.int32)
    for back in reversed(range(LONGEST)):  # One token at a time, so that temporaries are the text's size.
        matching = matching & (windows[..., back] == recent[..., back])
        lengths += matching
    best = (lengths * size + ends).topk(MATCHES).indices
    return best, lengths.gather(1, best)


def _lattice(text: Tensor, position: Tensor, depth: int) -> Lattice:
    """The trie of the matches' continuations. State m holds those that agree with match m so far."""
    ends, lengths = _matches(text, position)
    matched = lengths > 0
    steps = torch.arange(depth, device=text.device)[:, None]
    # A continuation that reaches the anchor goes round again, as a repeating text would.
    period = (position[:, None] - ends).clamp(min=1)[:, None]
    source = torch.where(matched[:, None], ends[:, None] + 1 + steps % period, 0)  # [B, depth, M]
    tokens = text.gather(1, source.flatten(1)).view_as(source)
    weight = ((lengths[:, None] + steps).clamp(max=LONGEST).square() * matched[:, None]).float()

    after = (tokens[..., None] == tokens[:, :, None]).cumprod(1).bool()  # [B, depth, M, M]: agree to here
    before = F.pad(after[:, :-1], (0, 0, 0, 0, 1, 0), value=True)
    first = ~after.tril(-1).any(3) & matched[:, None]  # Each branch is offered once, by its best match.
    branch = (after * weight[:, :, None]).sum(3)
    total = (before * weight[:, :, None]).sum(3)
    chance = branch[:, :, None] / (total[..., None] + OTHER_WEIGHT) * (before & first[:, :, None])
    logq, order = chance.log().sort(descending=True, stable=True)
    return Lattice(tokens[:, :, None].expand_as(order).gather(3, order), logq, order)
