"""What settings are built from, and the one line that tells a user which key is wrong."""

import re
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

Item = TypeVar("Item")

Count = Annotated[int, Field(ge=1)]
OneOrMore = Annotated[
    list[Item], BeforeValidator(lambda value: value if isinstance(value, list) else [value])
]

# By the type of pydantic's error. The fields are those of the error's context.
EXPECTED = {
    "bool_type": "true or false",
    "int_type": "a whole number",
    "float_type": "a number",
    "string_type": "text",
    "list_type": "a list such as [a,b]",
    "dict_type": "keys and values",
    "model_type": "keys and values",
    "literal_error": "one of {expected}",
    "greater_than": "above {gt:g}",
    "greater_than_equal": "at least {ge:g}",
    "less_than": "below {lt:g}",
    "less_than_equal": "at most {le:g}",
}


class Section(BaseModel):
    """A group of keys.

    It is strict, because Hydra reads `no` and `off` as text, and adds any key that is given with a plus, even
    a misspelt one. Defaults stand in conf/. A class gives a value only to a key that has no preset or that
    earlier runs didn't save; they resume with that value, so it must keep their behaviour.
    """

    model_config = ConfigDict(frozen=True, strict=True, extra="forbid")


def as_override(key: str, path: Path) -> str:
    """KEY=PATH to paste into a command. An odd path is quoted, once for Hydra and once for the shell."""
    is_plain = re.fullmatch(r"[\w/.-]+", str(path), re.ASCII)
    return f"{key}={path}" if is_plain else shlex.quote(f'{key}="{path}"')


def first_fault(error: ValidationError, values: Mapping[str, Any]) -> str:
    """One line, which names the dotted key. `values` are what was validated."""
    fault = error.errors()[0]
    key = _dotted_key(fault["loc"], values)
    given = fault["input"]
    shown = "null" if given is None else repr(given)
    context = fault.get("ctx", {})
    if fault["type"] == "extra_forbidden":
        return f"unknown key {key!r}; --cfg job lists the keys"
    if fault["type"] == "missing":
        return f"{key}.{fault['loc'][-1]} is missing".lstrip(".")
    if fault["type"].endswith("too_short") and not given:
        return f"{key} is empty"
    if fault["type"] in EXPECTED:
        return f"{key} must be {EXPECTED[fault['type']].format(**context)}, not {shown}"

    # A validator's own message may continue the key, start with a key of the group, or stand alone.
    message = str(context.get("error", fault["msg"]))
    if message.startswith("must "):
        return f"{key} {message}, not {shown}"
    if isinstance(given, dict) and message.partition(" ")[0] in given:
        return f"{key}.{message}"
    return message if key in message else f"{key}: {message}"


def _dotted_key(location: tuple[int | str, ...], values: Any) -> str:
    """pydantic's location also counts list items and names the members of a union, which are no keys."""
    names = []
    for part in location:
        if isinstance(values, Mapping) and part in values:
            names.append(str(part))
            values = values[part]
        elif isinstance(values, list) and isinstance(part, int):
            values = values[part]
    return ".".join(names)
