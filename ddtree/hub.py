"""Finding and reading checkpoint files. Nothing here unpickles or runs downloaded code."""

import json
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from .errors import DDTreeError

SHIPPED = Path(__file__).parent / "data"
CONFIG_FILES = ("*.json",)
ALL_FILES = ("*.json", "*.safetensors", "*.jinja", "*.txt", "*.model")


def locate(name: str | Path, patterns: tuple[str, ...] = ALL_FILES) -> Path:
    """The folder of a checkpoint given as a folder, as "shipped:NAME" or as a hub id."""
    name = str(name)
    shipped = name.startswith("shipped:")
    folder = SHIPPED / name.removeprefix("shipped:") if shipped else Path(name).expanduser()
    if folder.is_dir():
        return folder
    if shipped or folder.exists() or name.startswith((".", "/", "~")) or name.count("/") > 1:
        raise DDTreeError(f"{name}: no such checkpoint folder")
    try:
        # Subfolders hold exports and training state, which can be larger than the model.
        return Path(snapshot_download(name, allow_patterns=list(patterns), ignore_patterns=["*/*"]))
    except Exception as error:  # the hub client's errors share no base class
        cause = str(error).strip().splitlines()[0]
        raise DDTreeError(f"{name} is not a folder, and the hub did not serve it: {cause}") from error


def read_json(file: Path) -> dict[str, Any]:
    try:
        content = json.loads(file.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise DDTreeError(f"can't read {file}: {error}") from error
    if not isinstance(content, dict):
        raise DDTreeError(f"{file} must hold a JSON object")
    return content


def read_tensors(folder: Path) -> dict[str, Tensor]:
    """The tensors of model.safetensors, or of the shards that its index names."""
    index = folder / "model.safetensors.index.json"
    names = set(read_json(index)["weight_map"].values()) if index.exists() else {"model.safetensors"}
    tensors: dict[str, Tensor] = {}
    for name in sorted(names):
        try:
            tensors |= load_file(folder / name)
        except (OSError, SafetensorError) as error:
            raise DDTreeError(f"{folder / name} is missing or damaged: {error}") from error
    return tensors
