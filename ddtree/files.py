"""Writing files whole or not at all, and checking what is read back."""

import hashlib
import json
import os
import secrets
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from pydantic import TypeAdapter, ValidationError
from safetensors import SafetensorError, safe_open

from .errors import DDTreeError

if TYPE_CHECKING:
    from torch import Tensor

Stored = TypeVar("Stored")

DELETE_IT = "delete it and run again"

_adapter: Callable[[type], TypeAdapter[Any]] = cache(TypeAdapter)  # Making one compiles its schema.
_outer_umasks: list[int] = []  # one for each `private_files` that is open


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


@contextmanager
def private_files() -> Iterator[None]:
    """Only their owner can read the files and folders that are made meanwhile."""
    _outer_umasks.append(os.umask(0o077))
    try:
        yield
    finally:
        os.umask(_outer_umasks.pop())


@contextmanager
def public_files() -> Iterator[None]:
    """Lifts `private_files` meanwhile, for downloads into a cache that other users may share."""
    private = os.umask(_outer_umasks[0]) if _outer_umasks else None
    try:
        yield
    finally:
        if private is not None:
            os.umask(private)


def write_text(file: Path, text: str) -> None:
    with atomic(file) as partial:
        partial.write_text(text, encoding="utf-8")


def write_json(file: Path, content: Any) -> None:
    write_text(file, json.dumps(content, indent=2) + "\n")


def stored_json(content: Any, file_format: int) -> str:
    """A dataclass or a pydantic model as JSON, after its format number."""
    values = _adapter(type(content)).dump_python(content, mode="json")
    return json.dumps({"format": file_format, **values}, indent=2) + "\n"


def write_stored(file: Path, content: Any, file_format: int) -> None:
    write_text(file, stored_json(content, file_format))


def read_stored(file: Path, kind: type[Stored], newest_format: int, advice: str = DELETE_IT) -> Stored:
    """A JSON file that ddtree wrote, as a dataclass or a pydantic model. Other keys are ignored."""
    try:
        content = json.loads(file.read_bytes())
    except (ValueError, RecursionError) as error:
        raise damaged(file, f"it is not JSON: {error}", advice) from None
    check_format(file, content.get("format") if isinstance(content, dict) else None, newest_format)
    try:
        return _adapter(kind).validate_python(content)
    except ValidationError as error:
        fault = error.errors()[0]
        key = ".".join(map(str, fault["loc"]))
        raise damaged(file, f"{key}: {fault['msg']}" if key else fault["msg"], advice) from None


def write_tensors(file: Path, tensors: Mapping[str, "Tensor"], file_format: int, **notes: object) -> None:
    """A safetensors file with a format number and a checksum. `notes` are saved as text."""
    from safetensors.torch import save_file  # The command line imports this module, and needs no torch.

    tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    metadata = {name: str(note) for name, note in {"format": file_format, **notes}.items()}
    with atomic(file) as partial:
        save_file(dict(tensors), partial, metadata | {"checksum": _checksum(tensors, metadata)})


def read_checked_tensors(file: Path, newest_format: int) -> tuple[dict[str, "Tensor"], dict[str, str]]:
    """The tensors, memory-mapped, and the notes. Files of version 0.1.0 have no checksum to compare."""
    try:
        with safe_open(file, "pt") as opened:
            notes = dict(opened.metadata() or {})
            check_format(file, notes.get("format"), newest_format)
            tensors = {name: opened.get_tensor(name) for name in opened.keys()}  # noqa: SIM118
    except SafetensorError as error:
        raise damaged(file, error) from None
    if "checksum" in notes and notes.pop("checksum") != _checksum(tensors, notes):
        raise damaged(file, "its content doesn't match its checksum")
    return tensors, notes


def have_same_tensors(*files: Path) -> bool:
    """Whether files of `write_tensors` hold the same. Their bytes may differ even so, in the notes' order."""
    checksums = set()
    for file in files:
        try:
            with safe_open(file, "numpy") as opened:
                checksums.add((opened.metadata() or {}).get("checksum", file))
        except SafetensorError:
            return False
    return len(checksums) == 1


def _checksum(tensors: Mapping[str, "Tensor"], notes: Mapping[str, str]) -> str:
    import torch

    shapes = {name: list(tensor.shape) for name, tensor in tensors.items()}
    checksum = zlib.crc32(json.dumps([shapes, notes], sort_keys=True).encode())
    for name in sorted(tensors):
        if tensors[name].numel():
            checksum = zlib.crc32(tensors[name].flatten().view(torch.uint8).numpy().data, checksum)
    return f"{checksum:08x}"


def damaged(file: Path, cause: object, advice: str = DELETE_IT) -> DDTreeError:
    """The error for a file that ddtree wrote, and can't read back."""
    return DDTreeError(f"{file} is damaged ({cause}); {advice}")


class NewerFormat(DDTreeError):
    """A later ddtree wrote the file, so it is not to be passed over as damage."""


def check_format(file: Path, stated: Any, newest: int) -> None:
    if not str(stated).isdecimal() or int(stated) < 1:
        raise DDTreeError(f"{file} is damaged, or not one of ddtree's files: it has no format number")
    if int(stated) > newest:
        raise NewerFormat(f"{file} has format {stated}, and this ddtree reads up to {newest}; upgrade it")


def sha256_of(content: Any) -> str:
    """Of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
