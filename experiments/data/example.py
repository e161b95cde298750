"""From one row of any file or data set to a prompt."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from typing import Any

from ddtree.prompts import Prompt

from . import limits
from .fault import Fault
from .messages import conversation, is_message
from .text import too_long

# Without data.field, the first group that a row has gives its prompt. Within a group, none outranks another.
CONVERSATIONS = ("messages", "conversations", "conversation")
TOKEN_IDS = ("prompt_token_ids", "input_ids", "token_ids")
GROUPS = (
    CONVERSATIONS,
    ("turns",),
    ("prompt",),
    ("question", "problem", "instruction", "problem_statement", "query"),
    TOKEN_IDS,
    ("text",),  # in Alpaca it holds the answer too
    ("input",),
)
FIELDS = list(dict.fromkeys(["prompt", *(name for group in GROUPS for name in group)]))


@dataclasses.dataclass(frozen=True, slots=True)
class Example:
    source: str  # the data set's name, for splitting results
    prompt: Prompt
    later_turns: tuple[str, ...] = ()  # what the user says after each of the model's answers
    tools: Sequence[Mapping[str, Any]] | None = None
    origin: str = dataclasses.field(default="", compare=False)  # the file and line, for messages


def plain_key(key: str) -> str:
    """A field's name without its letter case and padding."""
    return key.strip().strip('"').lower().replace(" ", "_")


def parse_row(row: Any, field: str | None, chat: bool, source: str, origin: str) -> Example:
    _check_size(row)
    if not isinstance(row, dict):
        row, field = {"prompt": row}, None
    elif is_message(row) and not field and {plain_key(key) for key in row}.isdisjoint(FIELDS):
        raise Fault('this is one message, not a conversation; put the messages in {"messages": [...]}')
    if isinstance(body := _get(row, "body"), dict) and not (field and _get(row, field) is not None):
        row = body  # a request in a batch file
    name = field or _find_field(row)
    if (value := _get(row, name)) is None:
        raise Fault(f"the row has no `{name}`, only {_names(row)}")
    if plain_key(name) in (*CONVERSATIONS, *TOKEN_IDS, "turns"):
        value = _from_cell(name, value)
    if isinstance(value, list) and value and all(type(item) is int for item in value):
        return Example(source, value, origin=origin)

    later: list[str] = []
    if isinstance(value, list) and any(isinstance(item, dict) for item in value):
        messages = conversation(value)
    else:
        text, *later = _turns(name, value)
        if plain_key(name) == "instruction" and (extra := _alpaca_input(row)):
            text = f"{text}\n\n{extra}"
        if not text.strip():
            raise Fault("the prompt is empty")
        if not chat:
            return Example(source, text, tuple(later), origin=origin)
        messages = [{"role": "user", "content": text}]
    system = _get(row, "system") or _get(row, "system_prompt")
    if system and messages[0]["role"] != "system":
        messages = conversation([{"role": "system", "content": system}, *messages])
    return Example(source, messages, tuple(later), _tools(row), origin)


def _check_size(row: Any) -> None:
    level, size = [row], 0
    for _ in range(limits.MAX_NESTING + 1):
        size += sum(len(item) for item in level if isinstance(item, str))
        if size > limits.MAX_ROW_CHARS:
            raise too_long()
        holders = [item for item in level if isinstance(item, (dict, list))]
        if not holders:
            return
        level = [inner for item in holders for inner in (item.values() if isinstance(item, dict) else item)]
    raise Fault(f"the row nests deeper than the limit of {limits.MAX_NESTING}")


def _get(row: Any, name: str) -> Any:
    """The field `name`, in any letter case. Dots reach into objects."""
    if not isinstance(row, dict):
        return None
    if name in row:
        return row[name]
    keys = [key for key in row if plain_key(key) == plain_key(name)]
    if len(keys) > 1:
        raise Fault(f"the row has both `{keys[0]}` and `{keys[1]}`; choose one with data.field")
    if keys:
        return row[keys[0]]
    outer, dot, inner = name.partition(".")
    return _get(_get(row, outer), inner) if dot else None


def _find_field(row: dict[str, Any]) -> str:
    present = {plain_key(key) for key, value in row.items() if value is not None}
    for group in GROUPS:
        if names := [name for name in group if name in present]:
            if others := [name for name in names[1:] if _get(row, name) != _get(row, names[0])]:
                raise Fault(f"the row has both `{names[0]}` and `{others[0]}`; choose one with data.field")
            return names[0]
    if not {plain_key(key) for key in row}.isdisjoint(FIELDS):
        raise Fault("the prompt is empty")
    raise Fault(f"the row has no `prompt`, only {_names(row)}; name the prompt's field with data.field")


def _names(row: dict[str, Any]) -> str:
    return ", ".join(f"`{key[:40]}`" for key in list(row)[:12]) or "{}"


def _from_cell(name: str, value: Any) -> Any:
    """A table's cell holds a list as JSON text."""
    if not isinstance(value, str) or not value.strip():
        return value
    try:
        value = json.loads(value)
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, list):
        raise Fault(f"`{name}` must be a list, or a list written as JSON")
    _check_size(value)
    return value


def _turns(name: str, value: Any) -> list[str]:
    turns = (value or [""]) if isinstance(value, list) else [value]
    if not all(isinstance(turn, str) for turn in turns):
        kinds = " and ".join(sorted({type(turn).__name__ for turn in turns}))
        raise Fault(f"`{name}` must hold text, a list of turns, messages or token ids, not {kinds}")
    if not all(turn.strip() for turn in turns[1:]):
        raise Fault("a later turn is empty")
    return turns


def _alpaca_input(row: dict[str, Any]) -> Any:
    instances = _get(row, "instances")  # Self-Instruct's form
    holder = instances[0] if isinstance(instances, list) and instances else row
    return _get(holder, "input") or _get(holder, "context")


def _tools(row: dict[str, Any]) -> list[dict[str, Any]] | None:
    tools = _from_cell("tools", _get(row, "tools"))
    if tools and not (isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)):
        raise Fault("`tools` must be a list of objects")
    return tools or None
