"""Settings whose type nothing else checks in time. Hydra reads `no` and `off` as text, which is true."""

from pathlib import Path
from types import UnionType

from omegaconf import DictConfig, ListConfig, OmegaConf

from ddtree.errors import DDTreeError

KINDS: dict[str, tuple[type | UnionType, str]] = {
    "baselines": (ListConfig | str | None, "a list such as [plain,chain]"),
    "batch_size": (int, "a whole number"),
    "data.chat_template_kwargs": (DictConfig, "keys and values"),
    "data.chat_template_kwargs.enable_thinking": (bool | None, "true, false or null"),
    "sampling.ignore_eos": (bool, "true or false"),
    "target.cuda_graphs": (bool, "true or false"),
    "target.path": (str, "a hub id or a folder"),
    "drafter.head": (str | None, "a file, unfitted or null"),
    "drafter.path": (str | None, "a hub id, a folder, ngram or null"),
}
# Hydra adds any key that is given with a plus, even a misspelt one.
KEYS = {
    "tree": {"name", "budget", "width"},
    "drafter": {"path", "block_size", "min_confidence", "head"},
    "target": {"path", "device", "dtype", "kernels", "cuda_graphs"},
}


def check_kinds(cfg: DictConfig) -> None:
    for key, (kind, words) in KINDS.items():
        value = OmegaConf.select(cfg, key)
        if not isinstance(value, kind) or value == "":
            raise DDTreeError(f"{key} must be {words}, not {'null' if value is None else repr(value)}")
    for group, known in KEYS.items():
        if unknown := sorted(set(cfg[group]) - known):
            raise DDTreeError(f"unknown key '{group}.{unknown[0]}'; --cfg job lists the keys")
    if cfg.drafter.head not in (None, "unfitted") and not Path(cfg.drafter.head).expanduser().is_file():
        raise DDTreeError(f"drafter.head: there is no file {cfg.drafter.head}")
