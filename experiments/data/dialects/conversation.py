"""What every dialect makes of a row, and messages as OpenAI, ShareGPT and Gemini write them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ddtree.errors import DDTreeError
from ddtree.prompts import content_parts, joined_text

from ..faults import Fault
from ..row import ROLES, Row, is_blank, objects_in, read_cell, read_list

ROLE_KEYS = ("role", "from")
CONTENT_KEYS = ("content", "value", "text", "parts")
# A message that has none of these and no content holds its text under a name that isn't known.
INSTEAD_OF_CONTENT = ("tool_calls", "function_call", "refusal", "reasoning", "reasoning_content")


@dataclass(frozen=True)
class Reading:
    dialect: str
    prompts: list[Any]  # each text, token ids or chat messages; only a completions request has several
    tools: list[dict[str, Any]] | None = None
    # The dialect's own keys: each with vLLM's name if it is a setting, or None if it is read or harmless
    keys: Mapping[str, str | None] = field(default_factory=dict)
    settings: Mapping[str, tuple[str, Any]] = field(default_factory=dict)  # by key: vLLM's name, its value
    later_turns: Sequence[str] = ()  # what the user says after each of the model's answers
    answers: Sequence[range] = ()  # the parts of a prompt of token ids that the model wrote
    doubts: Sequence[str] = ()

    @property
    def is_api(self) -> bool:
        return self.dialect in ("chat", "completions", "responses", "anthropic")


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
    # Tables give each message the keys of all the others, as nulls.
    given = {key.lower(): value for key, value in item.items() if value is not None}
    speaker = str(given.get("role", given.get("from"))).strip().lower()
    if speaker not in ROLES:
        raise Fault(f"its role must be system, developer, user, assistant or tool, not {speaker[:40]!r}")
    # ShareGPT's `function` is the result of a call. OpenAI's is left to the template, as vLLM leaves it.
    role = "tool" if speaker == "function" and "role" not in given else ROLES[speaker]
    others = {key: value for key, value in given.items() if key not in (*ROLE_KEYS, *CONTENT_KEYS)}
    has_content = any(key.lower() in CONTENT_KEYS for key in item)
    if not has_content and others and others.keys().isdisjoint(INSTEAD_OF_CONTENT):
        raise Fault(f"it has no `content`, only {', '.join(f'`{key[:40]}`' for key in others)}")

    # A template can tell empty content from none, so a blank one is kept as it is.
    content = min((given[key] for key in CONTENT_KEYS if key in given), key=is_blank, default=None)
    content_parts(content)  # Images and the like are refused here, where the row is known.
    if not is_blank(others.get("images")):
        raise Fault("its content must be text, not `images`")
    if thoughts := [part for part in objects_in(content) if part.get("thought")]:  # Gemini's reasoning
        others["reasoning"] = joined_text(thoughts)
        content = [part for part in content or () if part not in thoughts]
    if not is_blank(calls := others.pop("tool_calls", None)):
        calls = read_cell(calls)
        others["tool_calls"] = calls if isinstance(calls, list) else [calls]
    return {"role": role, "content": content, **others}


def read_tools(row: Row) -> list[dict[str, Any]] | None:
    tools = read_list("tools", row.get("tools"))
    if tools != objects_in(tools):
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
