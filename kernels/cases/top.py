"""Cases of the kernel that finds a drafter's candidates."""

import torch

from .maker import Arguments, Maker, case

MOST_PEAKS = 100  # bfloat16 tells this many values from 8 to 16 apart


@case()
def top_tokens(make: Maker) -> Arguments:
    """The highest logits differ, since the reference leaves the order of ties open."""
    shape = make.shape
    logits = make.normal(make.batch, 2, shape.vocab)
    width = min(shape.width, shape.vocab, MOST_PEAKS)
    columns = torch.randperm(shape.vocab, generator=make.generator)[:width].to(make.device)
    logits[..., columns] = (8 + torch.arange(width) / 16).to(logits)
    return logits, width


@case(kernel="top_tokens")
def capped_top_tokens_of_a_shortlist(make: Maker) -> Arguments:
    multiplier = 0.5
    softcap = 30.0
    offsets = torch.arange(make.shape.vocab).to(make.device)
    return *top_tokens(make), multiplier, softcap, offsets
