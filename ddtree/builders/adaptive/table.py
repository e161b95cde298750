"""What the target tends to write after each 1, 2 and 3 tokens: children conditioned on their parents."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from ddtree.kernels.adaptive.grow_inputs import (
    FOLLOWERS,
    KEY_FACTOR,
    KEY_MASK,
    ORDERS,
    TOKEN_FACTOR,
    TableRows,
)

from .counting import best_followers, texts_and_repeats, worth_of_hashed_rows, worth_of_rows
from .privacy import common, is_quoted

# Its tokens [S], and the target's top tokens and their probabilities [n, k] for the last n of them.
CountedText = tuple[Tensor, Tensor, Tensor]


def next_keys(keys: Tensor, token: Tensor) -> Tensor:
    """The hashes [..., ORDERS] of the last 1, 2 and 3 tokens, once `token` [...] has followed."""
    shorter = F.pad(keys[..., :-1], (1, 0), value=1)
    return (shorter * KEY_FACTOR + token[..., None] * TOKEN_FACTOR) & KEY_MASK


def keys_of(last: Tensor) -> Tensor:
    """The same from the last tokens [..., ORDERS], oldest first."""
    keys = torch.zeros_like(last)
    for token in last.unbind(-1):
        keys = next_keys(keys, token)
    return keys


@dataclass(frozen=True)
class NGramTable:
    """E contexts, sorted by hash. The last is an empty one above every hash, which ends every search."""

    keys: Tensor  # [E] int64
    seen: Tensor  # [E] float32: how many texts had the context
    tokens: Tensor  # [E, FOLLOWERS] int32
    probs: Tensor  # [E, FOLLOWERS] float32; 0 where there is no token

    def look_up(self, keys: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """For keys [B, W, ORDERS]: tokens and probs [B, W, ORDERS, FOLLOWERS], and seen [B, W, ORDERS]."""
        row = torch.searchsorted(self.keys, keys)
        row = torch.where(self.keys[row] == keys, row, len(self.keys) - 1)
        return self.tokens[row], self.probs[row], self.seen[row]

    @classmethod
    def count(
        cls,
        texts: Iterable[CountedText],
        vocab_size: int,
        contexts: int,
        conversations: Sequence[int] | None = None,
    ) -> "NGramTable":
        """Average the target's predictions by context, keeping the most useful `contexts`.

        A context counts once in each text that has it: what one text repeats says little about the next.
        For people's text, `conversations` numbers each text's conversation. Those then count in place of the
        texts, and a follower is kept only if several of them wrote it after that context without quoting.
        """
        parts = []
        for index, (text, top_tokens, top_probs) in enumerate(texts):
            answered = len(top_tokens)
            keys = keys_of(F.pad(text.long(), (ORDERS, -1)).unfold(0, ORDERS, 1))  # before each token
            quoted = is_quoted(keys[:, -1] * vocab_size + text, answered, ORDERS + 1)
            number = torch.full((answered,), index if conversations is None else conversations[index])
            # Copies let go of the prompt, which an agent's turns each repeat.
            answer_keys, written = keys[-answered:].clone(), text[-answered:].clone()
            parts.append((answer_keys, written, quoted, number, top_tokens.clone(), top_probs))
        all_keys, written, quoted, number, top_tokens, top_probs = map(torch.cat, zip(*parts, strict=True))

        keys, rows_at = all_keys.unique(return_inverse=True)  # [E], and [P, ORDERS]
        seen, repeats = texts_and_repeats(rows_at, number)
        rows, followers = rows_at[..., None], top_tokens[:, None]
        counts = top_probs[:, None] / repeats[..., None]  # [P, ORDERS, k]
        if conversations is not None:
            allowed = common((rows_at * vocab_size + written[:, None])[~quoted], number[~quoted])
            counts = counts * torch.isin(rows * vocab_size + followers, allowed)
        tokens, shares = best_followers(rows, followers, counts, seen, vocab_size)

        worth = worth_of_rows(rows_at, seen, tokens, shares)
        if conversations is not None:
            # Even with no follower, a row's key would confirm a guess at what someone wrote.
            has_follower = shares[:, 0] > 0
            worth[~has_follower] = -torch.inf
            contexts = min(contexts, int(has_follower.sum()))
        return cls._best_of(TableRows(keys, seen, tokens, shares), worth, contexts)

    def had_by(self, texts: int) -> "NGramTable":
        """Only the followers that at least this many texts account for."""
        is_common = (self.probs * self.seen[:, None]).round() >= texts
        rows = TableRows(self.keys, self.seen, self.tokens * is_common, self.probs * is_common)
        return self._closed(*(column[is_common[:, 0]] for column in rows))

    def pooled(self, other: "NGramTable", vocab_size: int, contexts: int) -> "NGramTable":
        """The counts of both tables, for the most useful `contexts`."""
        columns = (
            torch.cat([ours[:-1], theirs[:-1]]) for ours, theirs in zip(self.rows, other.rows, strict=True)
        )
        both = TableRows(*columns)
        keys, rows_at = both.keys.unique(return_inverse=True)
        seen = torch.zeros(len(keys)).index_add_(0, rows_at, both.seen)
        counts = both.probs * both.seen[:, None]
        tokens, shares = best_followers(rows_at[:, None], both.tokens, counts, seen, vocab_size)
        worth = worth_of_hashed_rows(seen, shares)
        return self._best_of(TableRows(keys, seen, tokens, shares), worth, contexts)

    @classmethod
    def _best_of(cls, rows: TableRows, worth: Tensor, contexts: int) -> "NGramTable":
        """The `contexts` rows of the highest `worth` [E], still in the order of their keys."""
        best = worth.argsort(descending=True, stable=True)[:contexts].sort().values
        return cls._closed(*(column[best] for column in rows))

    @classmethod
    def empty(cls) -> "NGramTable":
        rows = torch.zeros(0, FOLLOWERS)
        return cls._closed(rows[:, 0], rows[:, 0], rows.long(), rows)

    @classmethod
    def _closed(cls, keys: Tensor, seen: Tensor, tokens: Tensor, probs: Tensor) -> "NGramTable":
        rows = (0, 0, 0, 1)
        keys = F.pad(keys.long(), (0, 1), value=KEY_MASK + 1)
        return cls(keys, F.pad(seen.float(), (0, 1)), F.pad(tokens.int(), rows), F.pad(probs, rows))

    def pack(self) -> dict[str, Tensor]:
        """A compact form: absent followers are left out, and probabilities take a byte each."""
        present = self.probs > 0
        small = int(self.tokens.max()) < 2**16
        return {
            "keys": self.keys[:-1].int(),
            "seen": self.seen[:-1].clamp(max=255).to(torch.uint8),
            "lengths": present[:-1].sum(1).to(torch.uint8),
            "tokens": self.tokens[present].to(torch.uint16 if small else torch.int32),
            "root_probs": (self.probs[present].sqrt() * 255).round().to(torch.uint8),
        }

    @classmethod
    def unpack(cls, packed: dict[str, Tensor]) -> "NGramTable":
        present = torch.arange(FOLLOWERS) < packed["lengths"][:, None]
        tokens = torch.zeros(present.shape).long().masked_scatter(present, packed["tokens"].long())
        stored = (packed["root_probs"].float() / 255).square()
        probs = stored.new_zeros(present.shape).masked_scatter(present, stored)
        return cls._closed(packed["keys"], packed["seen"], tokens, probs)

    def rounded(self) -> "NGramTable":
        """As it will be when it has been saved and loaded."""
        return self.unpack(self.pack())

    def is_sound(self, vocab_size: int) -> bool:
        inside = (self.tokens >= 0) & (self.tokens < vocab_size)
        rising = self.keys.diff() > 0
        return len(self.keys) == len(self.seen) == len(self.tokens) and bool(inside.all() and rising.all())

    @property
    def rows(self) -> TableRows:
        return TableRows(self.keys, self.seen, self.tokens, self.probs)

    def to(self, device: torch.device) -> "NGramTable":
        return NGramTable(*(tensor.to(device) for tensor in self.rows))
