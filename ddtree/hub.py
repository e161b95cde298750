"""Finding and reading checkpoint files. Nothing here unpickles or runs downloaded code."""

import errno
import hashlib
import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

import huggingface_hub
from safetensors import SafetensorError, safe_open

from .errors import DDTreeError

if TYPE_CHECKING:
    from torch import Tensor

SHIPPED = Path(__file__).parent / "data"
CONFIG_FILES = ("*.json",)
ALL_FILES = ("*.json", "*.safetensors", "*.jinja", "*.txt", "*.model", "*.head")
HASHED_BYTES = 1 << 28  # larger files are told apart by their size and date


def pinned(name: str | Path, revision: str | None) -> str:
    """The name that `locate` takes for a hub checkpoint at a branch, a tag or a commit."""
    return str(name) if revision is None else f"{name}@{revision}"


def locate(name: str | Path, patterns: tuple[str, ...] = ALL_FILES) -> Path:
    """The folder of a checkpoint given as a folder, as "shipped:NAME" or as a hub id, which may be pinned."""
    name = str(name)
    shipped = name.startswith("shipped:")
    folder = SHIPPED / name.removeprefix("shipped:") if shipped else Path(name).expanduser()
    if folder.is_dir():
        return folder
    if folder.exists():
        raise DDTreeError(f"{name} is a file; give the folder that holds config.json and the safetensors")
    repository, _, wanted = name.partition("@")
    if wanted and (shipped or Path(repository).expanduser().exists()):
        raise DDTreeError(f"{repository} is a folder, and only a hub checkpoint has revisions")
    if shipped or name.startswith((".", "/", "~")) or repository.count("/") > 1:
        raise DDTreeError(f"{name}: no such checkpoint folder")
    try:
        # Subfolders hold exports and training state, which can be larger than the model.
        found = huggingface_hub.snapshot_download(
            repository, revision=wanted or None, allow_patterns=list(patterns), ignore_patterns=["*/*"]
        )
    except Exception as error:  # the hub client's errors share no base class
        raise DDTreeError(f"{name} is not a folder, and can't be fetched: {hub_fault(error)}") from error
    return Path(found)


def hub_fault(error: Exception) -> str:
    """Why a download failed, and what to do about it."""
    from huggingface_hub import errors

    chain: list[BaseException] = [error]
    while (cause := chain[-1].__cause__) and cause not in chain:
        chain.append(cause)
    for link in chain:
        if getattr(link, "errno", None) == errno.ENOSPC or "No space left" in str(link):
            return "the disk is full; free some space, or set HF_HOME to a folder on another disk"
        if isinstance(link, errors.GatedRepoError):
            return "it is gated; accept its terms on its hub page, and run `hf auth login`"
        if isinstance(link, errors.RevisionNotFoundError):
            return "the hub has no such branch, tag or commit"
        if isinstance(link, errors.RepositoryNotFoundError):
            return "the hub has no such repository; if it is private, run `hf auth login`"
        if isinstance(link, errors.HfHubHTTPError):
            return f"the hub answered with HTTP status {link.response.status_code}"
    if any(isinstance(link, (errors.LocalEntryNotFoundError, ConnectionError)) for link in chain):
        return "it isn't in the cache, and the hub can't be reached; check the network and HF_HUB_OFFLINE"
    return str(error).strip().partition("\n")[0] or type(error).__name__


def revision(name: str | Path) -> str:
    """A hub checkpoint's commit, or a digest of a folder's files. It fetches no weights."""
    folder = locate(name, CONFIG_FILES)
    if folder.parent.name == "snapshots":
        return folder.name
    files = sorted(file for pattern in ALL_FILES for file in folder.glob(pattern) if file.is_file())
    # A head may be fitted later, and runs record it on its own.
    listing = json.dumps({file.name: fingerprint(file) for file in files if file.suffix != ".head"})
    return f"files:{hashlib.sha256(listing.encode()).hexdigest()[:32]}"


def fingerprint(file: Path) -> str:
    """Text that changes when the file does."""
    stored, status = file.resolve(), file.stat()
    if stored.parent.name == "blobs":  # the hub's cache names a file by its hash
        return stored.name
    if status.st_size > HASHED_BYTES:
        return f"{status.st_size} bytes, written at {status.st_mtime_ns}"
    return hashlib.sha256(file.read_bytes()).hexdigest()


def check_weights(folder: Path) -> None:
    """Refuse truncated weights by their headers, without loading any."""
    for file in sorted(folder.glob("model*.safetensors")):
        try:
            safe_open(file, "numpy")
        except (OSError, SafetensorError) as error:
            raise DDTreeError(f"{file} is truncated or damaged; fetch it again ({error})") from error


def read_json(file: Path) -> dict[str, Any]:
    try:
        content = json.loads(file.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError, RecursionError) as error:
        raise DDTreeError(f"can't read {file}: {error}") from error
    if not isinstance(content, dict):
        raise DDTreeError(f"{file} must hold a JSON object")
    return content


def read_tensors(folder: Path) -> "dict[str, Tensor]":
    """The tensors of model.safetensors, or of the shards that its index names."""
    from safetensors.torch import load_file  # the prompt readers import this module, and need no torch

    index = folder / "model.safetensors.index.json"
    shards = read_json(index).get("weight_map") if index.exists() else {"": "model.safetensors"}
    if not isinstance(shards, dict):
        raise DDTreeError(f"{index} has no weight_map")
    tensors: dict[str, Tensor] = {}
    for name in sorted(set(shards.values())):
        try:
            tensors |= load_file(folder / name)
        except (OSError, SafetensorError) as error:
            raise DDTreeError(f"{folder / name} is missing or damaged: {error}") from error
    return tensors
