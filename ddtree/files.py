"""Writing files whole or not at all, and checking their format version."""

import hashlib
import json
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from .errors import DDTreeError


@contextmanager
def atomic(file: Path) -> Iterator[Path]:
    """A path to write to, which replaces `file` only once it is complete."""
    file.parent.mkdir(parents=True, exist_ok=True)
    partial = file.with_name(f".{file.name}.{secrets.token_hex(4)}.partial")  # machines may share a folder
    try:
        yield partial
        with partial.open("rb+") as written:
            os.fsync(written.fileno())
        partial.replace(file)
    finally:
        partial.unlink(missing_ok=True)


def write_text(file: Path, text: str) -> None:
    with atomic(file) as partial:
        partial.write_text(text, encoding="utf-8")


def write_json(file: Path, content: Any) -> None:
    write_text(file, json.dumps(content, indent=2) + "\n")


def check_format(file: Path, found: Any, newest: int) -> None:
    if not str(found).isdigit() or not 1 <= int(found) <= newest:
        raise DDTreeError(f"{file} has format {found}, and this ddtree reads up to {newest}; upgrade it")


def sha256_of(content: Any) -> str:
    """Of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
