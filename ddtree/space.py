"""How much memory and disk something takes, and how much there is."""

import shutil
from pathlib import Path

import psutil
import torch
from torch import nn

CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def weight_bytes(dtype: torch.dtype, *modules: nn.Module) -> int:
    """What the modules' parameters take in `dtype`. They may be on the meta device."""
    return sum(weight.numel() for module in modules for weight in module.parameters()) * dtype.itemsize


def file_bytes(folder: Path, pattern: str) -> int:
    return sum(file.stat().st_size for file in folder.glob(pattern))


def memory(device: torch.device) -> int:
    """All of the device's bytes, and not those that are free now, since a refusal must be certain."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    limits = [file.read_text().strip() for file in map(Path, CGROUP_LIMITS) if file.is_file()]
    return min([psutil.virtual_memory().total, *(int(limit) for limit in limits if limit.isdigit())])


def disk_shortage(folder: Path, needed: float) -> str | None:
    """If `needed` more bytes don't fit in `folder`, the words that follow "needs"."""
    free = shutil.disk_usage(folder).free
    return (
        f"{size_text(needed)}, and the disk of {folder} has {size_text(free)} free" if needed > free else None
    )


def size_text(count: float) -> str:
    """Bytes for people, such as 53.3 GiB."""
    for unit in ("B", "KiB", "MiB"):
        if count < 1024:
            return f"{count:.1f} {unit}"
        count /= 1024
    return f"{count:.1f} GiB"
