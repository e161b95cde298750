"""OpenAI and ShareGPT conversations, in the form that chat templates take."""

import json
from contextlib import suppress
from typing import Any

from .fault import Fault

ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bing", "bard", "model", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation"), "tool"),
}
KEPT = ("name", "tool_call_id", "reasoning_content")


def is_message(value: Any) -> bool:
    keys = {key.lower() for key in value} if isinstance(value, dict) else set()
    return keys >= {"role", "content"} or keys >= {"from", "value"}


def conversation(raw: list[Any]) -> list[dict[str, Any]]:
    """The messages up to the one that the model should answer."""
    messages = []
    for number, message in enumerate(raw, 1):
        try:
            messages.append(_message(message))
        except Fault as error:
            raise Fault(f"message {number}: {error}") from None
    while messages and messages[-1]["role"] == "assistant":
        messages.pop()
    if all(message["role"] in ("system", "assistant") for message in messages):
        raise Fault("the conversation has no user message to answer")
    if messages[-1]["role"] == "user" and not messages[-1]["content"].strip():
        raise Fault("the prompt is empty")
    return messages


def _message(raw: Any) -> dict[str, Any]:
    if not isinstance(raw, dict):
        raise Fault("it must be an object with a `role` and a `content`")
    raw = {key.lower(): value for key, value in raw.items() if value is not None}  # Parquet pads with nulls
    role = str(raw.get("role", raw.get("from"))).strip().lower()
    if role not in ROLES:
        raise Fault(f"its role must be system, user, assistant or tool, not {role[:40]!r}")
    message: dict[str, Any] = {
        "role": ROLES[role],
        "content": _text(raw.get("content", raw.get("value", ""))),
    }
    if calls := raw.get("tool_calls"):
        message["tool_calls"] = [_tool_call(call) for call in (calls if isinstance(calls, list) else [calls])]
    return message | {key: raw[key] for key in KEPT if key in raw}


def _text(content: Any) -> str:
    """Parts are joined by line breaks, as vLLM joins them."""
    texts = []
    for part in content if isinstance(content, list) else [content]:
        text = part.get("text") if isinstance(part, dict) else part
        if not isinstance(text, str):
            kind = part.get("type", "an object") if isinstance(part, dict) else type(part).__name__
            raise Fault(f"its content must be text, not {kind}")
        texts.append(text)
    return "\n".join(texts)


def _tool_call(call: Any) -> dict[str, Any]:
    if not isinstance(call, dict):
        raise Fault("`tool_calls` must be a list of objects")
    function = call.get("function")
    if isinstance(function, dict) and isinstance(function.get("arguments"), str):
        # OpenAI sends the arguments as JSON text, and templates iterate over them.
        with suppress(ValueError, RecursionError):
            return call | {"function": function | {"arguments": json.loads(function["arguments"] or "{}")}}
    return call
