"""The two files of a trace, and a recording that reads them. docs/formats.md describes the format."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, overload

from safetensors import SafetensorError, safe_open
from torch import Tensor

from ddtree.errors import DDTreeError
from ddtree.files import check_format, damaged, read_checked_tensors, sha256_of, write_tensors
from ddtree.tree import Lattice

from .facts import DrafterFacts
from .packing import pack, unpack
from .splits import Markers
from .trace import Trace

TRACE_FORMAT = 1
LATTICE_FORMAT = 2


def digest(content: Any) -> str:
    return sha256_of(content)[:20]


@dataclass(frozen=True)
class Text:
    """A prompt with its continuation, and how that was drawn."""

    tokens: Tensor  # [S] int64
    prompt_length: int
    seed: int
    temperature: float

    @property
    def identity(self) -> str:
        return digest(self.tokens.tolist())

    def write(self, file: Path) -> None:
        notes = {"prompt_length": self.prompt_length, "seed": self.seed, "temperature": self.temperature}
        write_tensors(file, {"tokens": self.tokens.int()}, TRACE_FORMAT, text=self.identity, **notes)

    @classmethod
    def read(cls, file: Path) -> "Text":
        with _reading(file):
            stored, notes = read_checked_tensors(file, TRACE_FORMAT)
            tokens = stored["tokens"].long()
            text = cls(tokens, int(notes["prompt_length"]), int(notes["seed"]), float(notes["temperature"]))
        # Files of version 0.1.0 have no checksum and no "text", but each is named after its prompt.
        if "text" not in notes and digest(tokens[: text.prompt_length].tolist()) != file.stem:
            raise damaged(file, "its prompt is not the one that it is named after")
        return text


@dataclass(frozen=True)
class TraceFiles:
    source: str  # the data set's name
    text: Path
    lattice: Path

    def recorded_width(self) -> int:
        """0 if the candidates are missing, or follow another continuation, which has since been replaced."""
        if not (self.lattice.exists() and self.text.exists()):
            return 0
        with _reading(self.lattice), safe_open(self.lattice, "pt") as header:
            notes = header.metadata() or {}
            check_format(self.lattice, notes.get("format"), LATTICE_FORMAT)
            width = int(notes["width"])
        return width if _follows(notes, Text.read(self.text)) else 0

    def write_lattice(self, lattice: Lattice, width: int, text: Text) -> None:
        write_tensors(self.lattice, pack(lattice), LATTICE_FORMAT, width=width, text=text.identity)

    def read(self, width: int) -> Trace:
        text = Text.read(self.text)
        with _reading(self.lattice):
            stored, notes = read_checked_tensors(self.lattice, LATTICE_FORMAT)
            if int(notes["width"]) < width:
                raise DDTreeError(
                    f"another run replaced {self.lattice} with fewer candidates; run this again"
                )
            lattice = _from_format_1(stored) if notes["format"] == "1" else unpack(stored)
        if not _follows(notes, text) or len(lattice.tokens) != len(text.tokens) - text.prompt_length:
            raise damaged(self.lattice, f"it follows another text than {self.text}")
        if "text" not in notes and _is_zeroed(lattice):
            raise damaged(self.lattice, "some of its candidates are zeros")
        narrowed = lattice.narrow(width)
        return Trace(self.source, text.tokens, text.prompt_length, text.seed, text.temperature, narrowed)


@dataclass(frozen=True)
class Recording(Sequence[Trace]):
    """One drafter at one block size, on some prompts. A trace is read from disk when it is asked for."""

    files: Sequence[TraceFiles] = field(repr=False)
    width: int
    facts: DrafterFacts
    markers: Markers = field(default_factory=Markers)

    def __len__(self) -> int:
        return len(self.files)

    @overload
    def __getitem__(self, index: int) -> Trace: ...

    @overload
    def __getitem__(self, index: slice) -> "Recording": ...

    def __getitem__(self, index: int | slice) -> "Trace | Recording":
        if isinstance(index, slice):
            return replace(self, files=self.files[index])
        return self.files[index].read(self.width)

    def __iter__(self) -> Iterator[Trace]:
        return (files.read(self.width) for files in self.files)


@contextmanager
def _reading(file: Path) -> Iterator[None]:
    """A tensor or a note that is missing from `file` is reported as damage."""
    try:
        yield
    except FileNotFoundError:
        raise DDTreeError(f"{file} is missing; run again to record it") from None
    except KeyError as error:
        raise damaged(file, f"it has no {error}") from None
    except SafetensorError as error:
        raise damaged(file, error) from None


def _from_format_1(stored: Mapping[str, Tensor]) -> Lattice:
    return Lattice(stored["tokens"].long(), stored["logq"], stored["next"].long(), stored.get("entropy"))


def _follows(lattice_notes: Mapping[str, str], text: Text) -> bool:
    """Files of version 0.1.0 don't say which text they follow."""
    return lattice_notes.get("text") in (None, text.identity)


def _is_zeroed(lattice: Lattice) -> bool:
    """A state's tokens differ, and it has at most one certain edge. Zeros break one rule or the other."""
    if lattice.tokens.shape[-1] == 1:
        return not (lattice.tokens.any() or lattice.logq.any())
    repeated = (lattice.tokens[..., 0] == lattice.tokens[..., 1]) & lattice.logq[..., 1].isfinite()
    return bool(repeated.any() or (lattice.logq[..., 1] == 0).any())
