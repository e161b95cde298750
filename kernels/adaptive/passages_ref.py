"""Choosing the text that the adaptive tree searches in one round, and the root's matches, in plain torch.

A short request is searched whole. A long one gives its RECENT last tokens, and a passage around each of the
earlier positions that end most like it does. The tree's search then costs the same at any length.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from .grow_inputs import (
    BROKEN,
    EDIT,
    FOLLOWING,
    LONGEST_MATCH,
    PASSAGE,
    PASSAGES,
    POSITION_BITS,
    RECENT,
    RESUMED,
    STRETCH,
    WINDOW,
    SearchedText,
)


def searched_text(tokens: Tensor, position: Tensor, max_position: int, vocab_size: int) -> SearchedText:
    """From tokens [B, capacity] and the anchors' positions [B]."""
    span = min(max_position + 1, WINDOW)
    positions = position[:, None] - torch.arange(span, device=tokens.device)
    if max_position >= WINDOW:
        matches = _best_matches(tokens, position, max_position)[..., None]  # [B, PASSAGES, 1]
        last = (matches % 2**POSITION_BITS + FOLLOWING).clamp(min=PASSAGE - 1)
        passages = last - torch.arange(PASSAGE, device=tokens.device)
        oldest = positions[:, RECENT:].view_as(passages)
        positions[:, RECENT:] = torch.where(matches > 0, passages, oldest).flatten(1)
    text = torch.where(positions >= 0, tokens.gather(1, positions.clamp(min=0)), vocab_size).long()
    return SearchedText(text, positions, _root_matches(text, vocab_size))


def _best_matches(tokens: Tensor, position: Tensor, max_position: int) -> Tensor:
    """[B, PASSAGES]: the longest, then nearest, match of each of the best stretches, or 0."""
    stretches = max(max_position // STRETCH + 1, PASSAGES)
    ends = torch.arange(stretches * STRETCH, device=tokens.device)
    anchor = position[:, None]
    searched = (ends <= anchor - RECENT) & (anchor >= WINDOW)
    length = torch.zeros_like(searched, dtype=torch.int32)
    agreeing = torch.zeros_like(length)
    for back in range(LONGEST_MATCH):
        earlier = tokens[:, (ends - back).clamp(0, tokens.shape[1] - 1)]
        equal = searched & (ends >= back) & (earlier == tokens.gather(1, (anchor - back).clamp(min=0)))
        length += equal & (length == back)
        agreeing += equal
    length += RESUMED * (agreeing - length >= BROKEN)
    matches = torch.where(length > 0, length << POSITION_BITS | ends, 0)
    return matches.unflatten(1, (stretches, STRETCH)).amax(2).topk(PASSAGES).values


def _root_matches(text: Tensor, vocab_size: int) -> Tensor:
    """[B, S]. They are longer where the clearest broken copy may go on."""
    padded = F.pad(text, (0, LONGEST_MATCH), value=vocab_size)
    earlier = padded[:, 1:].unfold(1, LONGEST_MATCH, 1)
    equal = ((earlier == padded[:, None, :LONGEST_MATCH]) & (earlier < vocab_size)).byte()  # [B, S, back]
    length = equal.cumprod(-1).sum(-1)
    behind, broken = (equal.sum(-1) - length).max(1, keepdim=True)  # [B, 1]; the nearest of equals
    edited = equal.take_along_dim(broken[..., None], 1).argmax(-1)  # the tokens since it last agreed
    shift = torch.arange(text.shape[1], device=text.device) - broken
    # The edit replaced as many tokens, or was inserted, or else the copy shows by having gone on already.
    goes_on = (shift == 0) | (shift == edited) | ((shift.abs() <= EDIT) & (length > 0))
    return (length + RESUMED * (goes_on & (behind >= BROKEN))).clamp(max=LONGEST_MATCH)
