"""Settings in the form that run.json holds, and how two of them differ."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import MISSING, fields, is_dataclass
from itertools import zip_longest
from typing import Any

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

# These change how results are shown and not what they are, so a run may resume with others.
FREE_KEYS = ("split_by",)


def as_saved(settings: BaseModel, leave_out: Sequence[str] = ()) -> dict[str, Any]:
    """Every key with its value, but the dotted keys `leave_out`."""
    return without(json.loads(json.dumps(settings.model_dump())), [*leave_out, *FREE_KEYS])


def completed(saved: Any, settings: Any) -> Any:
    """`saved`, with the default of each key that it lacks and that the classes of `settings` have.

    A key that was added after a run began thereby keeps the behaviour that the run had.
    """
    if isinstance(saved, list) and isinstance(settings, list):
        return [completed(item, parsed) for item, parsed in zip_longest(saved, settings[: len(saved)])]
    if not isinstance(saved, dict):
        return saved
    inner = {name: completed(value, getattr(settings, name, None)) for name, value in saved.items()}
    return to_jsonable_python(_defaults(settings)) | inner


def _defaults(section: Any) -> dict[str, Any]:
    if isinstance(section, BaseModel):
        optional = {name: key for name, key in type(section).model_fields.items() if not key.is_required()}
        return {name: key.get_default(call_default_factory=True) for name, key in optional.items()}
    if is_dataclass(section):
        return {key.name: key.default for key in fields(section) if key.default is not MISSING}
    return {}


def differences(old: Any, new: Any, key: str = "") -> Iterator[str]:
    """A line for each dotted key whose value differs."""
    if isinstance(old, dict) and isinstance(new, dict):
        for name in sorted(old.keys() | new.keys()):
            yield from differences(old.get(name), new.get(name), f"{key}.{name}".lstrip("."))
    elif old != new and not _is_written_form(old, new, key):
        yield f"{key} was {old!r}, is {new!r}"


def _is_written_form(old: Any, new: Any, key: str) -> bool:
    """Whether the list `new` is `old` once parsed. Releases up to 0.2.0 saved lists as users wrote them."""
    if old is None and key == "baselines":
        return bool(new == [])
    items = old if isinstance(old, list) else [old]
    return bool(new == [item for index, item in enumerate(items) if item not in items[:index]])


def without(values: Mapping[str, Any], keys: Sequence[str]) -> dict[str, Any]:
    """`values`, less some dotted keys."""
    kept = {}
    for name, value in values.items():
        inner = [key.removeprefix(f"{name}.") for key in keys if key.startswith(f"{name}.")]
        if name not in keys:
            kept[name] = without(value, inner) if inner and isinstance(value, dict) else value
    return kept
