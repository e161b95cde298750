"""A row's fields, found by name in any letter case, and the names that hold a prompt."""

import ast
import json
import re
import warnings
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache
from typing import Any

from .faults import Fault, check_row_size

CONVERSATIONS = ("messages", "conversations", "conversation")
TOKEN_IDS = ("prompt_token_ids", "input_ids", "token_ids")
QUESTIONS = ("question", "problem", "instruction", "problem_statement", "query")
LAST_RESORTS = (["text"], ["input"], ["contents"])  # Alpaca's `text` holds the answer too.
# Without data.field, the first group that a row has gives its prompt. Within a group, none outranks another.
PROMPT_GROUPS = (CONVERSATIONS, ["turns"], ["prompt"], QUESTIONS, TOKEN_IDS, *LAST_RESORTS)
PROMPT_FIELDS = list(dict.fromkeys(["prompt", *(name for group in PROMPT_GROUPS for name in group)]))
# An object such as {"data": [...]} stands for the rows in it.
WRAPPERS = ("data", "rows", "items", "examples", "prompts", "questions")
ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool", "function", "ipython")},
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model", "chatbot", "function_call"), "assistant"),
    "observation": "tool",
}
# `datasets` writes a list into a CSV cell as NumPy prints it, with no commas and with long ones cut short.
NUMPY_LIST = re.compile(r"""\barray\(|^\[\s*\d+\s+\d|[}'"]\s+[{'"]""")
CHOOSE = "choose one with data.field"


@lru_cache(maxsize=4096)  # Rows repeat their names.
def plain_key(key: str) -> str:
    """A field's name without its letter case and padding."""
    return key.strip().strip('"').lower().replace(" ", "_")


def is_blank(value: Any) -> bool:
    """Exports fill the fields that a row lacks with nulls, empty text or empty lists."""
    return not value.strip() if isinstance(value, str) else value in (None, [], {})


def is_message(value: Any) -> bool:
    keys = {key.lower() for key in value} if isinstance(value, dict) else set()
    if keys >= {"role", "content"} or keys >= {"from", "value"}:
        return True
    # A row may have a `role` and a `text` too, such as a part to play and what is said to it.
    return keys in ({"role", "text"}, {"role", "parts"}) and str(value.get("role")).lower() in ROLES


def is_token_ids(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(type(item) is int for item in value)


def objects_in(value: Any) -> list[dict[str, Any]]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def words(text: str) -> tuple[str, ...]:
    return tuple(text.split())


class Row:
    def __init__(self, values: dict[str, Any]) -> None:
        # pandas writes NaN for a missing value, and only NaN differs from itself.
        self.values: dict[str, Any] = {key: None if item != item else item for key, item in values.items()}
        self.keys: dict[str, list[str]] = {}  # each plain name's spellings
        for key in values:
            self.keys.setdefault(plain_key(key), []).append(key)

    def get(self, name: str) -> Any:
        """The field `name`, or None. Dots reach into objects."""
        if name in self.values:
            return self.values[name]
        keys = self.keys.get(plain_key(name), [])
        if len(keys) > 1:
            raise Fault(f"the row has both `{keys[0]}` and `{keys[1]}`; {CHOOSE}")
        if keys:
            return self.values[keys[0]]
        outer, dot, inner = name.partition(".")
        holder = self.get(outer) if dot else None
        return Row(holder).get(inner) if isinstance(holder, dict) else None

    def filled(self, names: Iterable[str]) -> list[str]:
        """Those of the plain `names` that the row has a value for."""
        present = filter(self.keys.__contains__, names)
        return [name for name in present if not all(is_blank(self.values[key]) for key in self.keys[name])]

    def has_prompt_field(self) -> bool:
        return not self.keys.keys().isdisjoint(PROMPT_FIELDS)

    def prompt_field(self) -> str:
        present = {plain_key(key) for key, value in self.values.items() if value is not None}
        if isinstance(self.values.get("text"), dict) and "input" in present:
            present.remove("text")  # In the Responses API it holds settings.
        for group in PROMPT_GROUPS:
            if names := [name for name in group if name in present]:
                if rivals := [name for name in names[1:] if self.get(name) != self.get(names[0])]:
                    raise Fault(f"the row has both `{names[0]}` and `{rivals[0]}`; {CHOOSE}")
                return names[0]
        missing = f"the row has no `prompt`, only {self.listing()}; name the prompt's field with data.field"
        raise Fault("the prompt is empty" if self.has_prompt_field() else missing)

    def listing(self) -> str:
        return ", ".join(f"`{key[:40]}`" for key in list(self.values)[:12]) or "{}"


def read_cell(cell: Any) -> Any:
    """The value that a table's cell spells in JSON or, as pandas saves it, in Python. Other text is kept."""
    if not isinstance(cell, str):
        return cell
    try:
        value = json.loads(cell.lower() if cell in ("TRUE", "FALSE") else cell)  # as spreadsheets spell them
    except (ValueError, RecursionError):
        value = cell
        with suppress(Exception), warnings.catch_warnings():  # Any text may come, and fail in any way.
            warnings.simplefilter("ignore")  # Python warns of odd escapes in the cell.
            # Python would read NumPy's ['a' 'b'] as ['ab'], so the value must print as the cell does.
            if repr(literal := ast.literal_eval(cell.strip())) == cell.strip():
                value = json.loads(json.dumps(literal))
    check_row_size(value)
    return value


def read_list(name: str, cell: Any) -> list[Any]:
    """A field that must hold a list, which a table spells as text."""
    value = [] if is_blank(cell) else read_cell(cell)
    if isinstance(value, list):
        return value
    if isinstance(value, str) and NUMPY_LIST.search(value):
        raise Fault(f"`{name}` is a list as NumPy prints it, which can't be read back; save JSONL or Parquet")
    raise Fault(f"`{name}` must be a list, or a list written as JSON")
