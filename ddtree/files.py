"""Writing files whole or not at all, and checking what is read back."""

import hashlib
import json
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from .errors import DDTreeError

Stored = TypeVar("Stored")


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


def write_stored(file: Path, content: Any, file_format: int) -> None:
    """A dataclass or a pydantic model as JSON, after its format number."""
    write_json(file, {"format": file_format, **_adapter(type(content)).dump_python(content, mode="json")})


def read_stored(file: Path, kind: type[Stored], newest_format: int) -> Stored:
    """A JSON file that ddtree wrote, as a dataclass or a pydantic model. Other keys are ignored."""
    try:
        content = json.loads(file.read_bytes())
    except (ValueError, RecursionError) as error:
        raise damaged(file, f"it is not JSON: {error}") from None
    check_format(file, content.get("format") if isinstance(content, dict) else None, newest_format)
    try:
        return _adapter(kind).validate_python(content)
    except ValidationError as error:
        fault = error.errors()[0]
        key = ".".join(map(str, fault["loc"]))
        raise damaged(file, f"{key}: {fault['msg']}" if key else fault["msg"]) from None


@cache
def _adapter(kind: type) -> TypeAdapter[Any]:
    return TypeAdapter(kind)


def damaged(file: Path, cause: object) -> DDTreeError:
    """The error for a file that ddtree wrote and can write again."""
    return DDTreeError(f"{file} is damaged ({cause}); delete it and run again")


def check_format(file: Path, found: Any, newest: int) -> None:
    if not str(found).isdecimal() or int(found) < 1:
        raise DDTreeError(f"{file} is damaged, or not one of ddtree's files: it has no format number")
    if int(found) > newest:
        raise DDTreeError(f"{file} has format {found}, and this ddtree reads up to {newest}; upgrade it")


def sha256_of(content: Any) -> str:
    """Of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
