"""What is recorded for one prompt, and its two files. docs/cliff.md describes the format."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from ddtree.errors import DDTreeError
from ddtree.files import atomic, check_format
from ddtree.tree import History, Lattice

TRACE_FORMAT = 1


@dataclass(frozen=True)
class Trace:
    """A text of S tokens, whose last A are the target's.

    Anchor a is the token at position prompt_length - 1 + a, so it is followed by output token a.
    """

    source: str  # the data set's name
    tokens: Tensor  # [S] int64
    prompt_length: int
    seed: int
    temperature: float  # 0 for greedy
    lattice: Lattice  # [A, depth, M, K]: the candidates after each anchor

    @property
    def output(self) -> Tensor:
        """[A]"""
        return self.tokens[self.prompt_length :]

    def future(self, anchors: Tensor, depth: int) -> Tensor:
        """[n, depth]: the tokens that follow anchors [n], and -1 past the end of the text."""
        padded = torch.cat([self.output, self.tokens.new_full((depth,), -1)])
        return padded[anchors[:, None] + torch.arange(depth)]

    def at(self, anchors: Tensor, room: int = 0) -> tuple[Lattice, History]:
        """What a builder is given at anchors [n], with `room` spare positions. The future is blanked."""
        position, lattice = anchors + self.prompt_length - 1, self.lattice
        tokens = torch.cat([self.tokens, self.tokens.new_zeros(room)])
        history = History(
            tokens * (torch.arange(len(tokens)) <= position[:, None]),
            position,
            int(position.max()),
            torch.full_like(position, self.seed),
            torch.full(position.shape, self.temperature),
        )
        return Lattice(lattice.tokens[anchors], lattice.logq[anchors], lattice.next[anchors]), history


@dataclass(frozen=True)
class Recording:
    """One drafter at one block size, on some prompts. A trace is read from disk when it is asked for."""

    sources: Sequence[str]
    texts: Sequence[Path]
    lattices: Sequence[Path]
    width: int

    def __len__(self) -> int:
        return len(self.texts)

    def __getitem__(self, index: int) -> Trace:
        with opened(self.texts[index]) as text, opened(self.lattices[index]) as found:
            if int(found.metadata()["width"]) < self.width:
                raise DDTreeError(
                    f"another run replaced {self.lattices[index]} with fewer candidates; run this again"
                )
            notes = text.metadata()
            tokens, logq, after = (found.get_tensor(name) for name in ("tokens", "logq", "next"))
            return Trace(
                self.sources[index],
                text.get_tensor("tokens").long(),
                int(notes["prompt_length"]),
                int(notes["seed"]),
                float(notes["temperature"]),
                Lattice(tokens.long(), logq, after.long()).narrow(self.width),
            )

    def __iter__(self) -> Iterator[Trace]:
        return (self[index] for index in range(len(self)))


def write(file: Path, tensors: dict[str, Tensor], **notes: Any) -> None:
    metadata = {name: str(value) for name, value in {"format": TRACE_FORMAT, **notes}.items()}
    with atomic(file) as partial:
        partial.write_bytes(save({name: t.contiguous() for name, t in tensors.items()}, metadata))


@contextmanager
def opened(file: Path) -> Iterator[Any]:
    try:
        content = safe_open(file, "pt")
    except (OSError, SafetensorError) as error:
        raise DDTreeError(f"{file} is missing or damaged ({error}); delete it to record it again") from error
    with content:
        check_format(file, (content.metadata() or {}).get("format"), TRACE_FORMAT)
        yield content
