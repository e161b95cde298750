"""OpenAI's messages and tools, in the form that vLLM's chat endpoint hands them to a template."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from ..errors import DDTreeError

Message = Mapping[str, Any]

# The kinds of part that hold text, and the key that holds it.
TEXT_KEYS = dict.fromkeys(("text", "input_text", "output_text"), "text")
TEXT_KEYS |= {"refusal": "refusal", "thinking": "thinking", "tool_reference": "name"}
# Some clients begin a system message with this header, whose value differs in every request.
BILLING_HEADER = "x-anthropic-billing-header"


def normalise_message(message: Message, as_parts: bool) -> dict[str, Any]:
    """The fields that the message's role may have. `as_parts` is for templates that loop over content."""
    role = message["role"]
    content = message.get("content")
    if role == "assistant" and not content and message.get("refusal"):
        content = message["refusal"]
    parts = content_parts(content)
    if role == "system":
        parts = _without_billing_header(parts)
    # Templates take a tool's result as one string, unless it refers to other tools.
    is_plain_result = role == "tool" and all(part["type"] == "text" for part in parts)

    normal: dict[str, Any] = {"role": role, "content": parts if as_parts else joined_text(parts)}
    if as_parts and is_plain_result:
        normal["content"] = "\n".join(part["text"] for part in parts)
    if role == "assistant":
        normal |= _assistant_fields(message)
    if role == "tool" and "tool_call_id" in message:
        normal["tool_call_id"] = message["tool_call_id"]
    normal |= {key: message[key] for key in ("name", "task") if isinstance(message.get(key), str)}
    if role == "developer":
        normal["tools"] = message.get("tools")
    return normal


def content_parts(content: Any) -> list[dict[str, str]]:
    """A message's content as a list of text parts and tool references. Anything else is refused."""
    if content is None:
        return []
    parts = []
    for part in content if isinstance(content, list | tuple) else [content]:
        if isinstance(part, str):
            part = {"text": part}
        if not isinstance(part, Mapping):
            raise DDTreeError(f"its content must be text, not {type(part).__name__}")
        kind = str(part.get("type") or ("text" if "text" in part else "an object"))
        if kind not in TEXT_KEYS:
            raise DDTreeError(f"its content must be text, not {kind}")
        text = part.get(TEXT_KEYS[kind])
        if not isinstance(text, str):
            raise DDTreeError(f"its {kind} part has no text in `{TEXT_KEYS[kind]}`")
        kind = "tool_reference" if kind == "tool_reference" else "text"
        parts.append({"type": kind, TEXT_KEYS[kind]: text})
    return parts


def joined_text(content: Any) -> str:
    """A message's content as one string."""
    texts = (part[TEXT_KEYS[part["type"]]] for part in content_parts(content))
    return "\n".join(text for text in texts if text)


def without_developer_role(messages: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """For templates that don't know the role: one system message, placed first, says what all of them say."""
    instructions = [message for message in messages if message["role"] in ("system", "developer")]
    others = [message for message in messages if message["role"] not in ("system", "developer")]
    if len(instructions) == 1 and instructions[0] is messages[0]:
        system = messages[0] | {"role": "system"}
        system.pop("tools", None)
        return [system, *others]
    contents = (content_parts(message["content"]) for message in instructions)
    texts = ("\n".join(part["text"] for part in parts if "text" in part) for parts in contents)
    return [{"role": "system", "content": "\n\n".join(text for text in texts if text)}, *others]


def normalise_tool(tool: Any) -> Any:
    """Templates print a tool as JSON, so the order of its keys and its nulls change the prompt.

    A form that the endpoint would refuse, such as a bare function, is left to the template.
    """
    function = tool.get("function") if isinstance(tool, Mapping) else None
    if not isinstance(function, Mapping):
        return tool
    definition = {key: function.get(key) for key in ("name", "description", "parameters")}
    definition |= {key: function[key] for key in ("strict", "defer_loading") if function.get(key) is not None}
    normal = {"type": "function", "function": definition}
    if (deferred := tool.get("defer_loading")) is not None:
        normal["defer_loading"] = deferred
        definition.setdefault("defer_loading", deferred)
    return normal


def _without_billing_header(parts: list[dict[str, str]]) -> list[dict[str, str]]:
    kept = []
    for part in parts:
        if not part.get("text", "").startswith(BILLING_HEADER):
            kept.append(part)
        elif rest := part["text"].partition("\n")[2]:
            kept.append(part | {"text": rest})
    return kept


def _assistant_fields(message: Message) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    if calls := message.get("tool_calls"):
        if not isinstance(calls, Sequence) or not all(isinstance(call, Mapping) for call in calls):
            raise DDTreeError("`tool_calls` must be a list of objects")
        fields["tool_calls"] = [_normalise_call(call) for call in calls]
    reasoning = message.get("reasoning")
    if reasoning is None:
        reasoning = message.get("reasoning_content")
    if reasoning is not None:
        fields |= {"reasoning": reasoning, "reasoning_content": reasoning}  # Templates read either name.
    return fields


def _normalise_call(call: Mapping[str, Any]) -> Mapping[str, Any]:
    function = call.get("function")
    if not isinstance(function, Mapping):
        return call
    arguments = function.get("arguments")
    if isinstance(arguments, str):
        with suppress(ValueError, RecursionError):
            arguments = json.loads(arguments)
    # A model may once have written broken arguments. The server went on with none, so this does too.
    arguments = arguments if isinstance(arguments, Mapping) else {}
    # Some templates print a call as JSON, so its keys take the endpoint's order.
    normal = {"id": call["id"]} if "id" in call else {}
    normal["function"] = {"arguments": None, **function} | {"arguments": arguments}
    normal["type"] = call.get("type", "function")
    return normal | {key: value for key, value in call.items() if key not in normal}
