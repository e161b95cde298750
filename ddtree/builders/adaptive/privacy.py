"""Keeping one conversation's words out of what is learnt from people's text.

A table's rows can be chained into passages, and a shortlist's rare tokens tell what was written about. So
both keep only what several unrelated conversations had. Shapes: P positions in the texts.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

MIN_CONVERSATIONS = 3


def common(items: Tensor, conversation: Tensor) -> Tensor:
    """The values in `items` [P, ...] that enough conversations had. `conversation` [P] numbers them."""
    values, value_at = items.unique(return_inverse=True)
    count = int(conversation.max()) + 1 if len(conversation) else 1
    pairs = (value_at * count + conversation.view(-1, *[1] * (items.dim() - 1))).unique()
    return values[torch.bincount(pairs // count, minlength=len(values)) >= MIN_CONVERSATIONS]


def common_tokens(texts: Sequence[Tensor], conversations: Sequence[int], vocab_size: int) -> Tensor:
    """[vocab_size]: whether enough conversations had each token. `conversations` numbers the texts."""
    each = [text.long().unique() for text in texts]
    conversation = torch.tensor(conversations).repeat_interleave(torch.tensor([len(ids) for ids in each]))
    return torch.isin(torch.arange(vocab_size), common(torch.cat(each), conversation))


def is_quoted(runs: Tensor, answered: int, run_length: int) -> Tensor:
    """[answered]: whether each token of an answer lies in a run that its prompt has too.

    `runs` [S] identifies the `run_length` tokens up to each one of a text. What an answer quotes is no sign
    that one more conversation would write it: it may come from an earlier turn that wasn't recognised as one,
    or from a document that several people sent.
    """
    ends_a_quote = torch.isin(runs[-answered:], runs[:-answered])
    return F.pad(ends_a_quote, (0, run_length - 1)).unfold(0, run_length, 1).any(1)
