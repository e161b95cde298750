"""Training data: answers to prompts, with the target's taps and top predictions, in shards on disk."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path

import torch
from torch import Tensor

from ddtree.files import damaged, read_checked_tensors, write_tensors
from ddtree.target import Target

SHARD_FORMAT = 1
TOP_TOKENS = 32
SCORED_ROWS = 256  # Logits are made for this many positions at once.


@dataclass(frozen=True)
class Answer:
    """A text of S tokens, whose last n answer the others."""

    tokens: Tensor  # [S] int32
    taps: Tensor  # [S - 1, taps x hidden] bfloat16
    top_tokens: Tensor  # [n, TOP_TOKENS] int32: the target's best guesses for each token of the answer
    top_logp: Tensor  # [n, TOP_TOKENS] float16

    @property
    def first_anchor(self) -> int:
        return len(self.tokens) - len(self.top_tokens) - 1

    def ending(self, prompt_tokens: int | None) -> "Answer":
        """After only that many of its prompt's last tokens. A drafter's positions are relative."""
        start = max(self.first_anchor + 1 - prompt_tokens, 0) if prompt_tokens else 0
        # A view would keep the whole prompt's taps in memory.
        return replace(self, tokens=self.tokens[start:], taps=self.taps[start:].clone())


@torch.inference_mode()
def score(target: Target, prompt: list[int], answer: list[int], taps: tuple[int, ...]) -> Answer:
    """The target's taps and predictions along an answer that is given."""
    tokens = torch.tensor(prompt + answer)
    hidden, tapped = target.read(tokens[:-1].to(target.device), taps)
    count = min(TOP_TOKENS, target.vocab_size)
    parts = hidden[len(prompt) - 1 :].split(SCORED_ROWS)
    tops = [target.lm_head(rows).float().log_softmax(-1).topk(count) for rows in parts]
    top_logp, top_tokens = (torch.cat(column).cpu() for column in zip(*tops, strict=True))
    return Answer(tokens.int(), tapped.bfloat16().cpu(), top_tokens.int(), top_logp.half())


def token_mass(answers: Sequence[Answer], vocab_size: int) -> Tensor:
    """[vocab]: how many times the target expects each token in these answers."""
    mass = torch.zeros(vocab_size)
    for answer in answers:
        mass.index_add_(0, answer.top_tokens.flatten(), answer.top_logp.float().exp().flatten())
    return mass


def save_shard(answers: Sequence[Answer], file: Path) -> None:
    names = [column.name for column in fields(Answer)]
    tensors = {name: torch.cat([getattr(answer, name) for answer in answers]) for name in names}
    tensors["lengths"] = torch.tensor([len(answer.tokens) for answer in answers])
    tensors["prompt_lengths"] = torch.tensor([answer.first_anchor + 1 for answer in answers])
    write_tensors(file, tensors, SHARD_FORMAT)


def load_shard(file: Path) -> list[Answer]:
    """The tensors are memory-mapped, so the data may be larger than memory."""
    tensors, _ = read_checked_tensors(file, SHARD_FORMAT)
    try:
        lengths = tensors["lengths"]
        answered = lengths - tensors["prompt_lengths"]
        sizes = {"tokens": lengths, "taps": lengths - 1, "top_tokens": answered, "top_logp": answered}
        columns = [tensors[name].split(size.tolist()) for name, size in sizes.items()]
    except (KeyError, RuntimeError):
        raise damaged(file, "its tensors are missing, or don't match its lengths") from None
    return [Answer(*row) for row in zip(*columns, strict=True)]
