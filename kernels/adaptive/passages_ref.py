"""Choosing the text that the adaptive tree searches in one round, in plain torch.

A short request is searched whole. A long one gives its RECENT last tokens, and a passage around each of the
earlier positions that end most like it does. The tree's search then costs the same at any length.
"""

import torch
from torch import Tensor

from .grow_inputs import LEAD_IN, LONGEST_MATCH, PASSAGE, PASSAGES, POSITION_BITS, RECENT, STRETCH, WINDOW


def searched_text(tokens: Tensor, position: Tensor, max_position: int, vocab_size: int) -> Tensor:
    """[B, S] int64 with S <= WINDOW, from tokens [B, capacity] and the anchors' positions [B].

    It runs backwards from the anchor, so that padding can't change any result. `vocab_size` pads, and equals
    no token.
    """
    span = min(max_position + 1, WINDOW)
    sources = position[:, None] - torch.arange(span, device=tokens.device)
    if max_position >= WINDOW:
        matches = _best_matches(tokens, position, max_position)[..., None]  # [B, PASSAGES, 1]
        last = matches % 2**POSITION_BITS + PASSAGE - LEAD_IN
        passages = last - torch.arange(PASSAGE, device=tokens.device)
        oldest = sources[:, RECENT:].view_as(passages)
        sources[:, RECENT:] = torch.where(matches > 0, passages, oldest).flatten(1)
    return torch.where(sources >= 0, tokens.gather(1, sources.clamp(min=0)), vocab_size).long()


def _best_matches(tokens: Tensor, position: Tensor, max_position: int) -> Tensor:
    """[B, PASSAGES]: the longest, then nearest, match of each of the best stretches, or 0."""
    stretches = max(max_position // STRETCH + 1, PASSAGES)
    ends = torch.arange(stretches * STRETCH, device=tokens.device)
    anchor = position[:, None]
    matching = (ends >= LEAD_IN) & (ends <= anchor - RECENT) & (anchor >= WINDOW)
    length = torch.zeros_like(matching, dtype=torch.int64)
    for back in range(LONGEST_MATCH):
        earlier = tokens[:, (ends - back).clamp(0, tokens.shape[1] - 1)]
        matching = matching & (earlier == tokens.gather(1, (anchor - back).clamp(min=0)))
        length += matching
    matches = torch.where(length > 0, length << POSITION_BITS | ends, 0)
    return matches.unflatten(1, (stretches, STRETCH)).amax(2).topk(PASSAGES).values
