"""Readers of what earlier releases wrote. Nothing writes these formats any more."""

import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from ddtree.files import damaged, read_stored
from ddtree.tree import Lattice


def plain_lattice(file: Path, stored: Mapping[str, Tensor]) -> Lattice:
    """A sweep's candidates in format 1, which are plain tensors with no checksum.

    A crash can leave zeros in a file. They break one of two rules: a state's tokens differ, and it has at
    most one certain edge.
    """
    tokens, logq = stored["tokens"].long(), stored["logq"]
    if tokens.shape[-1] == 1:
        is_zeroed = not (tokens.any() or logq.any())
    else:
        is_repeated = (tokens[..., 0] == tokens[..., 1]) & logq[..., 1].isfinite()
        is_zeroed = bool(is_repeated.any() or (logq[..., 1] == 0).any())
    if is_zeroed:
        raise damaged(file, "some of its candidates are zeros")
    return Lattice(tokens, logq, stored["next"].long(), stored.get("entropy"))


@dataclass(frozen=True)
class _Settings:
    """What is needed of a sweep's run.json, and of a recording's settings.json."""

    settings: dict[str, Any] | None = None
    sampling: dict[str, Any] | None = None


def lattices_near(sweep: Path, sampling: Mapping[str, Any], block_size: int) -> Iterator[Path]:
    """All files of candidates that a sweep may have used, if it didn't note which ones it did."""
    sweep = sweep.resolve()
    runs = sweep.parent.glob("*/run.json") if sweep.name.startswith("merged-") else sweep.glob("run.json")
    named = [(read_stored(run, _Settings, 1).settings or {}).get("recordings") for run in runs]
    paths = {Path(recordings["folder"]).expanduser() for recordings in named if recordings}
    # A relative path was relative to where the sweep was started, which is usually above its folder.
    roots = {start / path for path in paths for start in (Path.cwd(), sweep, *sweep.parents)}
    for settings in sorted(file for root in roots for file in root.glob("*/settings.json")):
        if read_stored(settings, _Settings, 1).sampling == sampling:
            yield from sorted(settings.parent.glob(f"*/block-{block_size}/*.safetensors"))


def is_whole_stream(coded: bytes) -> bool:
    """Whether a part of a server's frame is sound. In format 1 it has only zlib's own checksum."""
    decoder = zlib.decompressobj()
    try:
        decoder.decompress(coded)
    except zlib.error:
        return False
    return decoder.eof and not decoder.unused_data


def goes_on_from(rounds: Mapping[str, np.ndarray], length: int) -> bool:
    """Whether a server's frame surely follows `length` tokens. In format 1 only its first anchor tells."""
    return "position" in rounds and bool(rounds["position"][0] == length - 1)
