"""Conversations in data sets: OpenAI's messages, ShareGPT's and Gemini's."""

from typing import Any

from ddtree.errors import DDTreeError
from ddtree.prompts import content_parts

from ..envelopes import Entry
from ..fault import Fault
from ..row import ROLES, Row, is_blank, read_cell, read_list
from ..settings import DataSettings
from .base import Dialect, Reading

ROLE_KEYS = ("role", "from")
CONTENT_KEYS = ("content", "value", "text", "parts")
# A message that has none of these and no content holds its text under a name that isn't known.
INSTEAD_OF_CONTENT = ("tool_calls", "function_call", "refusal", "reasoning", "reasoning_content")


def read(entry: Entry, data: DataSettings) -> Reading:
    return Reading([read_messages(entry.prompt)], read_tools(entry.row))


def read_messages(items: list[Any]) -> list[dict[str, Any]]:
    messages = []
    for number, item in enumerate(items, 1):
        try:
            messages.append(read_message(item))
        except DDTreeError as error:
            raise Fault(f"message {number}: {error}") from None
    return messages


def read_message(item: Any) -> dict[str, Any]:
    """The message with OpenAI's keys. `ddtree.prompts` does to it whatever a server would do."""
    if not isinstance(item, dict):
        raise Fault("it must be an object with a `role` and a `content`")
    keys = {key.lower() for key in item}
    # Tables give each message the keys of all the others, as nulls.
    given = {key.lower(): value for key, value in item.items() if value is not None}
    speaker = str(given.get("role", given.get("from"))).strip().lower()
    if speaker not in ROLES:
        raise Fault(f"its role must be system, developer, user, assistant or tool, not {speaker[:40]!r}")
    # ShareGPT's `function` is the result of a call. OpenAI's is left to the template, as vLLM leaves it.
    role = "tool" if speaker == "function" and "role" not in given else ROLES[speaker]
    others = {key: value for key, value in given.items() if key not in (*ROLE_KEYS, *CONTENT_KEYS)}
    if keys.isdisjoint(CONTENT_KEYS) and others and others.keys().isdisjoint(INSTEAD_OF_CONTENT):
        raise Fault(f"it has no `content`, only {', '.join(f'`{key[:40]}`' for key in others)}")

    contents = [given[key] for key in CONTENT_KEYS if key in given]
    # A template can tell empty content from none, so a blank one is kept as it is.
    content = min(contents, key=is_blank, default=None)
    content_parts(content)  # Images and the like are refused here, where the row is known.
    if not is_blank(calls := others.pop("tool_calls", None)):
        calls = read_cell(calls)
        others["tool_calls"] = calls if isinstance(calls, list) else [calls]
        if not all(isinstance(call, dict) for call in others["tool_calls"]):
            raise Fault("`tool_calls` must be a list of objects")
    return {"role": role, "content": content, **others}


def read_tools(row: Row) -> list[dict[str, Any]] | None:
    tools = read_list("tools", row.get("tools"))
    if not all(isinstance(tool, dict) for tool in tools):
        raise Fault("`tools` must be a list of objects")
    return [_without_padding(tool) for tool in tools] or None


def _without_padding(schema: Any) -> Any:
    """`datasets` gives each tool the parameters of all the others, as nulls, which no real schema has."""
    if not isinstance(schema, dict):
        return schema
    cleaned = {key: _without_padding(value) for key, value in schema.items()}
    if isinstance(properties := cleaned.get("properties"), dict):
        cleaned["properties"] = {name: value for name, value in properties.items() if value is not None}
    return cleaned


DIALECT = Dialect("conversation", lambda entry: bool(entry.objects), read)
