"""The settings of a run that may have begun earlier, and under other defaults."""

import copy
import secrets
from collections.abc import Callable, Iterator, Mapping
from dataclasses import is_dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel

from ddtree.hub import fingerprint

from .saved import CHANGED_DEFAULTS, FIRST_SHIPPED_HEAD, FREE_KEYS, as_saved, differences
from .store import MERGED_PREFIX, RunRecord, read_record

if TYPE_CHECKING:
    from .settings import Settings


def resumed(
    settings: "Settings", folder: Path, is_given: Callable[[str], bool], in_multirun: bool
) -> "Settings":
    """`settings`, with the defaults that the run in `folder` began under, and its seed if that was drawn.

    `is_given` tells whether the command line sets a dotted key. Such a key keeps the user's value.
    """
    own = read_record(folder)
    records = [own] if own else []
    if in_multirun:  # A job that had not begun follows the others, or shards would never be merged.
        siblings = [job for job in sorted(folder.parent.glob("*/")) if not job.name.startswith(MERGED_PREFIX)]
        records += filter(None, map(read_record, siblings))
    if records:
        oldest = min(records, key=lambda record: record.defaults_version)
        settings = with_earlier_defaults(settings, oldest, is_given)
        if own or not is_given("drafter.head"):  # A multirun's other jobs may have named that head.
            settings = _with_earlier_head(settings, own or oldest)
    if settings.sampling.seed is None:
        seed = _look_up(own.settings, "sampling.seed") if own else None
        settings = settings.changed(
            sampling={"seed": seed if isinstance(seed, int) else secrets.randbits(31)}
        )
    return settings


def with_earlier_defaults(
    settings: "Settings", record: RunRecord, is_given: Callable[[str], bool]
) -> "Settings":
    values = copy.deepcopy(dict(settings.given))
    # Without the preset's value, a later key has its class's default, which is the earlier behaviour.
    for key in _later_keys(settings, record.settings):
        group, _, name = key.rpartition(".")
        if not is_given(key) and key not in FREE_KEYS:
            (_look_up(values, group) or {}).pop(name, None)
    for key, old, new in reversed(CHANGED_DEFAULTS[record.defaults_version :]):
        group, _, name = key.rpartition(".")
        saved_group = _look_up(record.settings, group)
        saved_another = isinstance(saved_group, dict) and saved_group.get(name, new) != new
        if saved_another and not is_given(key) and _look_up(values, key) == new:
            _look_up(values, group)[name] = old

    earlier = type(settings).read(values)
    if changes := list(differences(as_saved(earlier), as_saved(settings))):
        print(f"resume:  keeping the defaults that this run began with ({'; '.join(changes)})")
    return earlier


def takes_shipped_head(settings: "Settings") -> bool:
    return settings.drafter.head is None and str(settings.drafter.path).startswith("shipped:")


def _with_earlier_head(settings: "Settings", record: RunRecord) -> "Settings":
    if not takes_shipped_head(settings) or record.revisions.get("head") != fingerprint(FIRST_SHIPPED_HEAD):
        return settings
    print("resume:  keeping the head of version 0.1.0, which this run began with")
    return settings.changed(drafter={"head": str(FIRST_SHIPPED_HEAD)})


def _later_keys(group: Any, saved: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    """The dotted keys that have a default, and that `saved` lacks."""
    if not isinstance(group, BaseModel):
        yield from (prefix + name for name in vars(group) if name not in saved)
        return
    for name, field in type(group).model_fields.items():
        value = getattr(group, name)
        if name not in saved and not field.is_required():
            yield prefix + name
        elif isinstance(saved.get(name), dict) and (isinstance(value, BaseModel) or is_dataclass(value)):
            yield from _later_keys(value, saved[name], f"{prefix}{name}.")


def _look_up(values: Any, key: str) -> Any:
    """The value of a dotted key, or None. The empty key is all of `values`."""
    for name in filter(None, key.split(".")):
        values = values.get(name) if isinstance(values, dict) else None
    return values
