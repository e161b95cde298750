"""The settings of a resumed run: those in its run.json, whatever the defaults and presets now say.

The command keeps the keys that it sets, and everything that names a file, a model, an address or code, since
a run's folder may come from someone else. `open_run` refuses the run if one of those differs.
"""

import re
import secrets
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .saved import FREE_KEYS, as_saved, completed, differences
from .store import RunRecord, environment, read_record

if TYPE_CHECKING:
    from .settings import Settings

NEVER_READ_BACK = ("study", "target.vllm", *FREE_KEYS)
ARM = re.compile(r"[a-z_]+-\d+(-[a-z]+)*")  # a word with a size, as `serve.arms` has them


def resumed(
    settings: "Settings", config: Mapping[str, Any], overrides: Sequence[str], folder: Path
) -> "Settings":
    """The settings to run in `folder` with. `settings` were read from `config`, which `overrides` made."""
    kept_keys = [*NEVER_READ_BACK, *map(_key_set_by, overrides)]
    record = read_record(folder)
    followed = record or _earlier_shard(settings, folder)
    if followed and followed.settings.get("study", settings.study) == settings.study:
        earlier = settings.read(_read_back(config, completed(followed.settings, settings), kept_keys))
        if changes := list(differences(as_saved(earlier), as_saved(settings))):
            print(f"resume:  keeping the settings that this run began with ({'; '.join(changes)})")
        settings = earlier
    release = record and record.environment.get("ddtree")
    keeps_rounds = settings.study in ("compare", "sweep") and "adaptive" in settings.tree_names
    if keeps_rounds and release and release != environment().get("ddtree"):
        warnings.warn(
            f"ddtree {release} began this run, and its rounds are kept. Its adaptive tree was another, so "
            "for figures of that tree, start again in a new hydra.run.dir",
            stacklevel=1,
        )
    if settings.sampling.seed is None:
        seed = record.settings.get("sampling", {}).get("seed") if record else None
        return settings.changed(sampling={"seed": secrets.randbits(31) if seed is None else seed})
    return settings


def _earlier_shard(settings: "Settings", folder: Path) -> RunRecord | None:
    """A shard of this sweep that another release began. Under other defaults, the two would never merge."""
    if getattr(getattr(settings, "sweep", None), "shards", 1) == 1 or not folder.name.isdigit():
        return None
    for shard in filter(None, map(read_record, sorted(folder.parent.glob("[0-9]*/")))):
        # A multirun's other jobs may be shards of another model's sweep, or another tree's.
        is_same_sweep = _subject(shard.settings) == _subject(as_saved(settings))
        if is_same_sweep and shard.environment.get("ddtree") != environment().get("ddtree"):
            return shard
    return None


def _subject(saved: Mapping[str, Any]) -> tuple[str, ...] | None:
    if saved.get("study") != "sweep":
        return None
    return saved["target"]["path"], saved["drafter"]["path"], saved["tree"]["name"]


def _key_set_by(override: str) -> str:
    """The dotted key or group that an override sets. `tree=NAME` leaves the sizes to a preset."""
    key, _, value = override.lstrip("+~").partition("=")
    return "tree.name" if key == "tree" and not value.startswith("{") else key


def _read_back(configured: Any, saved: Any, kept_keys: Sequence[str], key: str = "") -> Any:
    """The value of the dotted `key` to resume with. The empty key is the whole config."""
    if key in kept_keys:
        return configured
    if isinstance(configured, Mapping) and isinstance(saved, Mapping):
        return dict(configured) | {
            name: _read_back(configured[name], saved[name], kept_keys, f"{key}.{name}".lstrip("."))
            for name in configured.keys() & saved.keys()
        }
    sets_an_item = any(kept.startswith(f"{key}.") for kept in kept_keys)  # as fit.held_out.0.prompts does
    return saved if _is_plain(saved) and _is_plain(configured) and not sets_an_item else configured


def _is_plain(value: Any) -> bool:
    """Whether `value` holds only numbers, switches and single words, such as `adaptive` or `float32`."""
    if isinstance(value, Mapping):
        return all(map(_is_plain, value.values()))
    if isinstance(value, list):
        return all(map(_is_plain, value))
    return not isinstance(value, str) or value.isidentifier() or bool(ARM.fullmatch(value))
