"""A sweep's recording, which has two files for each trace. docs/formats.md describes the format."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ddtree.errors import DDTreeError
from ddtree.files import check_format, damaged, read_checked_tensors, sha256_of, write_tensors
from ddtree.tree import Lattice

from .earlier import plain_lattice
from .lazy import LazyTraces
from .packing import pack, unpack
from .trace import Trace

TRACE_FORMAT = 1
TURN_FORMAT = 2  # a text that starts with tokens of another
LATTICE_FORMAT = 2
_last_read: dict[Path, Tensor] = {}  # Turns are read in order, so a few spare going back to the first.


def digest(content: Any) -> str:
    return sha256_of(content)[:20]


@dataclass(frozen=True)
class Text:
    """A prompt with its continuation, and how that was drawn."""

    tokens: Tensor  # [S] int64
    prompt_length: int
    seed: int
    temperature: float

    @cached_property
    def identity(self) -> str:
        return digest(self.tokens.tolist())

    def write(self, file: Path, follows: str = "", shared: int = 0) -> None:
        """The first `shared` tokens are left out, being those of the file beside it that it `follows`."""
        notes = {name: getattr(self, name) for name in ("prompt_length", "seed", "temperature")}
        notes |= {"follows": follows, "shared": shared} if shared else {}
        tokens = {"tokens": self.tokens[shared:].int()}
        write_tensors(file, tokens, TURN_FORMAT if shared else TRACE_FORMAT, text=self.identity, **notes)

    @classmethod
    def read(cls, file: Path) -> "Text":
        with _reading(file):
            stored, notes = read_checked_tensors(file, TURN_FORMAT)
            tokens = stored["tokens"].long()
            if shared := int(notes.get("shared", 0)):
                tokens = torch.cat([_start_of(file.with_name(notes["follows"]), shared), tokens])
                _last_read[file] = tokens
                if len(_last_read) > 2:
                    del _last_read[next(iter(_last_read))]
            text = cls(tokens, int(notes["prompt_length"]), int(notes["seed"]), float(notes["temperature"]))
        if shared and text.identity != notes["text"]:
            raise damaged(file, f"{notes['follows']} is not the text that it follows")
        # The earliest files have no checksum and no "text", but each is named after its prompt.
        if "text" not in notes and digest(tokens[: text.prompt_length].tolist()) != file.stem:
            raise damaged(file, "its prompt is not the one that it is named after")
        return text


@dataclass(frozen=True)
class TraceFiles:
    """Where one trace is kept: TARGET/DRAFTER/block-N/NAME, and TARGET/texts/NAME."""

    source: str  # the data set's name
    lattice: Path
    stop_ids: tuple[int, ...] = ()  # as in `Trace`

    @property
    def text(self) -> Path:
        return self.lattice.parents[2] / "texts" / self.lattice.name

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
                raise DDTreeError(f"another run replaced {self.lattice} with fewer candidates; run again")
            lattice = plain_lattice(self.lattice, stored) if notes["format"] == "1" else unpack(stored)
        if not _follows(notes, text) or len(lattice.tokens) != len(text.tokens) - text.prompt_length:
            raise damaged(self.lattice, f"it follows another text than {self.text}")
        drawn = text.tokens, text.prompt_length, text.seed, text.temperature
        return Trace(self.source, *drawn, lattice.narrow(width), stop_ids=self.stop_ids)


class Recording(LazyTraces[TraceFiles, Trace]):
    """Candidates at every position of some texts, which replay any tree exactly."""


@dataclass(frozen=True)
class RecordedAt:
    """A sweep's note of a trace's files. The sweep may be moved with the recordings or without them."""

    source: str
    name: str  # of its files
    drafter_folders: list[str]  # relative to the sweep's folder, and absolute
    stop_ids: tuple[int, ...] = ()

    @classmethod
    def of(cls, files: TraceFiles, sweep: Path) -> "RecordedAt":
        folder = files.lattice.parents[1].resolve()
        folders = [os.path.relpath(folder, sweep.resolve()), str(folder)]
        return cls(files.source, files.lattice.name, folders, files.stop_ids)

    def files(self, sweep: Path, block_size: int) -> TraceFiles:
        """In the first folder that has them, or else the last."""
        folders = [(sweep / folder).resolve() for folder in self.drafter_folders]
        lattices = [folder / f"block-{block_size}" / self.name for folder in folders]
        return TraceFiles(self.source, next(filter(Path.exists, lattices), lattices[-1]), self.stop_ids)


def _start_of(file: Path, length: int) -> Tensor:
    """The first tokens of a logged turn, which may lie in the files of any turns before it."""
    pieces: dict[Path, Tensor] = {}
    while length and file not in pieces:
        if file in _last_read:
            pieces[file] = _last_read[file][:length]
            break
        with _reading(file):
            stored, notes = read_checked_tensors(file, TURN_FORMAT)
            shared = int(notes.get("shared", 0))
            pieces[file] = stored["tokens"][: max(length - shared, 0)].long()
        file, length = file.with_name(notes.get("follows", file.name)), min(length, shared)
    return torch.cat(list(pieces.values())[::-1])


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


def _follows(lattice_notes: Mapping[str, str], text: Text) -> bool:
    """Whether candidates were drafted along this text. Those of format 1 don't say."""
    return lattice_notes.get("text") in (None, text.identity)
