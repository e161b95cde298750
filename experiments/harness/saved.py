"""Settings in the form that runs save, and how those that an earlier version saved are still recognised.

A key that was added since stands for its default in whatever was saved without it. A default that was changed
since needs a row in `CHANGED_DEFAULTS`. The tests resume every preset of version 0.1.0 to check both.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import MISSING, fields, is_dataclass
from typing import Any, NamedTuple

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from ddtree.hub import SHIPPED


class ChangedDefault(NamedTuple):
    key: str
    old: Any
    new: Any


# Defaults and presets' values that were changed, oldest first. Runs save its length, so only append to it.
CHANGED_DEFAULTS = (
    ChangedDefault("tree.budget", 64, 63),
    ChangedDefault("tree.budget", 32, 31),
    ChangedDefault("train.max_prompt_tokens", 192, "auto"),
    ChangedDefault("train.max_tokens", 256, "auto"),
    ChangedDefault("train.steps", 800, "auto"),
    ChangedDefault("train.block_mix", [4, 6, 4, 8, 4, 6, 3, 16], "auto"),
    ChangedDefault("train.learning_rate", 0.012, "auto"),
    ChangedDefault("train.shortlist", 12288, "auto"),
)
# Runs that began with the head that version 0.1.0 shipped resume with it.
FIRST_SHIPPED_HEAD = SHIPPED / "smollm2-135m-dflash" / "0.1.0.head"
# These change how results are shown and not what they are, so a run may resume with others.
FREE_KEYS = ("split_by",)
# The keys that a sweep had in version 0.1.0, by group. This is history, so nothing is ever added to it.
FIRST_KEYS = {
    "target": "path device dtype kernels cuda_graphs",
    "drafter": "path block_size min_confidence head",
    "tree": "name budget width",
    "data": "path sets limit turns field encoding chat chat_template_kwargs",
    "sampling": "max_tokens temperature top_p top_k min_p presence_penalty frequency_penalty "
    "repetition_penalty seed stop_token_ids ignore_eos",
    "recordings": "folder batch_size",
    "sweep": "trees budgets widths block_sizes shards shard report",
    "cost": "concurrency contexts repeats",
}
FIRST_KEYS_AT_THE_TOP = ("study", "baselines", "batch_size", "published")


def as_saved(settings: BaseModel, leave_out: Sequence[str] = ()) -> dict[str, Any]:
    """Every key, with each value in the form that it was given in."""
    values = _overlay(settings.model_dump(), getattr(settings, "given", {}))
    saved = without(json.loads(json.dumps(values)), [*leave_out, *FREE_KEYS])
    if saved.get("drafter", {}).get("head") == str(FIRST_SHIPPED_HEAD):
        saved["drafter"]["head"] = None  # as those runs saved it; its fingerprint tells it from today's
    return saved


def with_defaults(
    saved: Mapping[str, Any], settings: BaseModel, leave_out: Sequence[str] = ()
) -> dict[str, Any]:
    """`saved`, and the default of each key of `settings` that it lacks."""
    return without(_overlay(defaults(settings), saved), [*leave_out, *FREE_KEYS])


def differences(old: Any, new: Any, key: str = "") -> Iterator[str]:
    if isinstance(old, dict) and isinstance(new, dict):
        for name in sorted(old.keys() | new.keys()):
            yield from differences(old.get(name), new.get(name), f"{key}.{name}".lstrip("."))
    elif old != new:
        yield f"{key} was {old!r}, is {new!r}"


def first_form(settings: BaseModel, leave_out: Sequence[str] = ()) -> dict[str, Any]:
    """What the first version would have saved. Digests that name folders are taken of this.

    A later key is kept only where it differs from its default, so adding one renames no folder.
    """
    return _without_later_keys(as_saved(settings, leave_out), defaults(settings))


def _without_later_keys(values: Mapping[str, Any], default_values: Mapping[str, Any]) -> dict[str, Any]:
    kept = {}
    for name, value in values.items():
        default = default_values.get(name, MISSING)
        if name in FIRST_KEYS:
            first_keys = FIRST_KEYS[name].split()
            kept[name] = {
                key: item
                for key, item in value.items()
                if key in first_keys or item != default.get(key, MISSING)
            }
        elif name in FIRST_KEYS_AT_THE_TOP or value != default:
            kept[name] = value
    return kept


def defaults(group: Any) -> dict[str, Any]:
    """Of the keys that have one, in a group and the groups inside it."""
    if is_dataclass(group):
        declared = {field.name: field.default for field in fields(group) if field.default is not MISSING}
        return dict(to_jsonable_python(declared))
    found = {}
    for name, field in type(group).model_fields.items():
        value = getattr(group, name)
        if isinstance(value, BaseModel) or is_dataclass(value):
            found[name] = defaults(value)
        elif not field.is_required():
            found[name] = to_jsonable_python(field.get_default(call_default_factory=True))
    return found


def _overlay(under: Mapping[str, Any], over: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(under)
    for name, value in over.items():
        if isinstance(under.get(name), dict) and isinstance(value, dict):
            value = _overlay(under[name], value)
        merged[name] = value
    return merged


def without(values: Mapping[str, Any], keys: Sequence[str]) -> dict[str, Any]:
    """`values`, less some dotted keys."""
    kept = {}
    for name, value in values.items():
        inner = [key.removeprefix(f"{name}.") for key in keys if key.startswith(f"{name}.")]
        if name not in keys:
            kept[name] = without(value, inner) if inner and isinstance(value, dict) else value
    return kept
