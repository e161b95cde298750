"""Finding and reading checkpoint files. Nothing here unpickles or runs downloaded code."""

import errno
import hashlib
import json
import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

import huggingface_hub
from safetensors import SafetensorError, safe_open

from .errors import DDTreeError
from .files import public_files

if TYPE_CHECKING:
    from torch import Tensor

SHIPPED = Path(__file__).parent / "data"
CONFIG_FILES = ("*.json",)
ALL_FILES = ("*.json", "*.safetensors", "*.jinja", "*.txt", "*.model", "*.head")
WEIGHTS = "model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"
# With the weights, these decide what a model computes.
MODEL_FILES = ("config.json", "generation_config.json", "shortlist.json", "adapter_*")
HASH_NAME = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")
HASHED_BYTES = 1 << 28  # Larger files are told apart by their size and date.
EARLIEST_TRUE_DATE = 946_684_800  # The year 2000. Reproducible images give all their files one early date.
WITHOUT_THE_HUB = "To go on without the hub, copy the checkpoint here and give its folder"
SAMPLES = 256
SAMPLE_BYTES = 1 << 14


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
    repository, _, wanted = name.rpartition("@") if "@" in name else (name, "", "")
    if wanted and (shipped or Path(repository).expanduser().exists()):
        raise DDTreeError(f"{repository} is a folder, and only a hub checkpoint has revisions")
    if shipped or name.startswith((".", "/", "~")) or repository.count("/") > 1:
        raise DDTreeError(f"{name}: no such checkpoint folder")
    try:
        # Subfolders hold exports and training state, which can be larger than the model.
        with public_files():
            snapshot = huggingface_hub.snapshot_download(
                repository, revision=wanted or None, allow_patterns=list(patterns), ignore_patterns=["*/*"]
            )
    except Exception as error:  # the hub client's errors share no base class
        raise DDTreeError(
            f"{name} is not a folder, and can't be fetched: {hub_fault(error)}. {WITHOUT_THE_HUB}"
        ) from error
    return Path(snapshot)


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
            return "the hub has no such branch, tag or commit; check the revision"
        if isinstance(link, errors.RepositoryNotFoundError):
            return "the hub has no such repository; check the name, and if it is private, run `hf auth login`"
        if isinstance(link, errors.HfHubHTTPError):
            status = link.response.status_code
            is_refusal = status in (401, 403)
            advice = (
                "run `hf auth login`, or check the proxy and HF_ENDPOINT" if is_refusal else "try again later"
            )
            return f"the hub answered with HTTP status {status}; {advice}"
    if any(isinstance(link, (errors.LocalEntryNotFoundError, ConnectionError)) for link in chain):
        return "it isn't in the cache, and the hub can't be reached; check the network and HF_HUB_OFFLINE"
    return str(error).strip().partition("\n")[0] or type(error).__name__


def revision(name: str | Path) -> str:
    """A hub checkpoint's commit, or a digest of a folder's files. It fetches no weights."""
    folder = locate(name, CONFIG_FILES)
    files = {file for pattern in ALL_FILES for file in folder.glob(pattern)} | set(weight_files(folder))
    # A head may be fitted later, and runs record it on its own.
    files = {file for file in files if file.is_file() and file.suffix != ".head"}
    has_blobs = any(map(_blob_name, files))
    was_fetched = not Path(name).expanduser().is_dir()
    if folder.parent.name != "snapshots" or not (
        was_fetched or (has_blobs and HASH_NAME.fullmatch(folder.name))
    ):
        return f"files:{_digest(folder, files)}"
    # People edit config.json inside the hub's cache, and the commit doesn't show that.
    edited = {file for file in files if has_blobs and fingerprint(file) != _blob_name(file)}
    return f"{folder.name}, edited:{_digest(folder, edited)}" if edited else folder.name


def identity(name: str | Path) -> dict[str, str]:
    """The fingerprint of each file that decides what a model computes, wherever it is kept.

    Recordings are named by this, so what it gives for an ordinary checkpoint must never change.
    """
    folder = locate(name)
    usual_weights = set(folder.glob("model*.safetensors"))
    loaded_weights = set(weight_files(folder))
    files = {file for pattern in MODEL_FILES for file in folder.glob(pattern)} | usual_weights
    if loaded_weights != usual_weights:
        files |= {*loaded_weights, folder / WEIGHTS_INDEX}
    return _fingerprints(folder, {file for file in files if file.is_file()})


def weights_digest(name: str, pin: str | None = None) -> str | None:
    """A digest of samples of a checkpoint's weights, or None if they aren't on this machine.

    It is quick at any size, fetches nothing, and unlike `identity` stays the same for a fresh copy.
    """
    folder = folder_at_hand(name, pin)
    files = sorted(folder.glob("*.safetensors")) if folder else []
    samples = "".join(_sample_digest(file, file.stat().st_size) for file in files)
    return hashlib.sha256(samples.encode()).hexdigest()[:32] if files else None


def folder_at_hand(name: str, pin: str | None = None) -> Path | None:
    """A folder, or a hub id's folder in the cache. Nothing is fetched."""
    if Path(name).is_dir():
        return Path(name)
    try:
        config = huggingface_hub.try_to_load_from_cache(name, "config.json", revision=pin)
    except ValueError:  # It is no hub id.
        return None
    return Path(config).parent if isinstance(config, str) else None


def _fingerprints(folder: Path, files: set[Path]) -> dict[str, str]:
    return {Path(os.path.relpath(file, folder)).as_posix(): fingerprint(file) for file in sorted(files)}


def _digest(folder: Path, files: set[Path]) -> str:
    return hashlib.sha256(json.dumps(_fingerprints(folder, files)).encode()).hexdigest()[:32]


def fingerprint(file: Path) -> str:
    """Text that changes when the file does."""
    blob = _blob_name(file)
    status = file.stat()
    if status.st_size <= HASHED_BYTES:
        content = file.read_bytes()
        if blob and blob == hashlib.sha1(b"blob %d\0%b" % (len(content), content)).hexdigest():
            return blob  # The hub names its small files as git does, and the others by their SHA-256.
        return hashlib.sha256(content).hexdigest()
    if blob:
        return blob
    if status.st_mtime < EARLIEST_TRUE_DATE:
        return f"{status.st_size} bytes, with samples {_sample_digest(file, status.st_size)}"
    return f"{status.st_size} bytes, written at {status.st_mtime_ns}"


def _blob_name(file: Path) -> str | None:
    """The hash that the hub's cache keeps this file under, if it is there."""
    stored = file.resolve()
    return stored.name if stored.parent.name == "blobs" and HASH_NAME.fullmatch(stored.name) else None


def _sample_digest(file: Path, size: int) -> str:
    digest = hashlib.sha256()
    with file.open("rb") as stream:
        for sample in range(SAMPLES):
            stream.seek(size * sample // SAMPLES)
            digest.update(stream.read(SAMPLE_BYTES))
    return digest.hexdigest()


def weight_files(folder: Path) -> list[Path]:
    """The safetensors that a loader reads, whatever they are called. They may not have been fetched yet."""
    config = read_json(folder / "config.json") if (folder / "config.json").exists() else {}
    # transformers reads the file that this key names in place of the usual ones.
    if named := config.get("transformers_weights"):
        entries = [folder / str(named)]
    else:
        entries = [folder / name for name in (WEIGHTS, WEIGHTS_INDEX) if (folder / name).exists()]
    files = []
    for entry in entries:
        files += _shards(entry) if entry.suffix == ".json" else [entry]
    return files


def _shards(index: Path) -> list[Path]:
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict):
        raise DDTreeError(f"{index} has no weight_map")
    return [index.parent / name for name in sorted(set(map(str, weight_map.values())))]


def check_weights(folder: Path) -> None:
    """Refuse truncated weights by their headers, without loading any."""
    for file in filter(Path.exists, weight_files(folder)):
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

    index = folder / WEIGHTS_INDEX
    tensors: dict[str, Tensor] = {}
    for file in _shards(index) if index.exists() else [folder / WEIGHTS]:
        try:
            tensors |= load_file(file)
        except (OSError, SafetensorError) as error:
            raise DDTreeError(f"{file} is missing or damaged: {error}") from error
    return tensors
