"""Anthropic's Messages, as vLLM turns them into a chat request."""

from typing import Any

from ddtree.prompts import BILLING_HEADER

from ..envelopes import Entry, objects_in
from ..fault import Fault
from ..row import read_cell, words
from ..settings import DataSettings
from .base import Dialect, Reading
from .conversation import read_messages, read_tools

OWN_BLOCKS = ("tool_use", "tool_result", "thinking", "redacted_thinking")
OWN_KEYS = ("thinking", "output_config", "stop_sequences", "anthropic_version")
KEYS = words("system anthropic_version thinking.type thinking.display tool_choice.disable_parallel_tool_use")
RENAMED = {"output_config.effort": "reasoning_effort", "tool_choice.type": "tool_choice"}


def matches(entry: Entry) -> bool:
    row, messages = entry.row, entry.objects
    is_chat = any("tool_calls" in item or item.get("role") in ("tool", "developer") for item in messages)
    if entry.field != "messages" or is_chat or not all("content" in item for item in messages):
        return False
    blocks = [block for message in messages for block in objects_in(message["content"])]
    has_blocks = any(block.get("type") in OWN_BLOCKS for block in blocks)
    has_tools = any("input_schema" in tool for tool in read_tools(row) or ())
    system = row.get("system")
    has_system = bool(objects_in(system) or (isinstance(system, str) and system and "max_tokens" in row.keys))
    return bool(messages) and (has_blocks or has_tools or has_system or bool(row.filled(OWN_KEYS)))


def read(entry: Entry, data: DataSettings) -> Reading:
    system = entry.row.get("system")
    if isinstance(system, str) and system.startswith("[{"):
        system = read_cell(system)  # a table's cell
    text = system if isinstance(system, str) else _system_text(objects_in(system))
    messages = [{"role": "system", "content": text}] if text else []
    for message in entry.prompt:
        messages += to_chat(message) if isinstance(message, dict) else [message]
    thinking = read_cell(entry.row.get("thinking"))
    is_off = isinstance(thinking, dict) and thinking.get("type") in ("disabled", "between_tools")
    tools = [_tool(tool) for tool in read_tools(entry.row) or ()]
    settings = {"thinking": ("reasoning_effort", "none")} if is_off else {}
    return Reading([read_messages(messages)], tools or None, settings)


def to_chat(message: dict[str, Any]) -> list[dict[str, Any]]:
    """The message, after one for each tool's result in it."""
    role, content = message.get("role"), message.get("content")
    if role == "system":
        text = _system_text(content if isinstance(content, list) else [{"type": "text", "text": content}])
        return [{"role": role, "content": text}] if text else []
    if not isinstance(content, list) or content != objects_in(content):
        return [message]
    results = []
    said: dict[str, Any] = {"role": role, "content": []}
    for block in content:
        match block.get("type"):
            case "thinking":
                said["reasoning"] = said.get("reasoning", "") + str(block.get("thinking") or "")
            case "tool_use":
                function = {"name": block.get("name") or "", "arguments": block.get("input") or {}}
                said.setdefault("tool_calls", []).append({"id": block.get("id"), "function": function})
            case "tool_result" if role == "user":
                results.append({"role": "tool", "tool_call_id": block.get("tool_use_id"), **_result(block)})
            case "redacted_thinking" | "tool_reference":
                pass  # vLLM shows the model neither.
            case kind if kind != "text" or block.get("text"):
                said["content"].append(block)  # What isn't text is refused later.
    return results if role == "user" and not said["content"] else [*results, said]


def _system_text(blocks: list[Any]) -> str:
    if others := [block.get("type") for block in objects_in(blocks) if block.get("type") != "text"]:
        raise Fault(f"a system message must be text, not {others[0]}")
    texts = (str(block.get("text") or "") for block in objects_in(blocks))
    return "".join(text for text in texts if not text.startswith(BILLING_HEADER))


def _result(block: dict[str, Any]) -> dict[str, Any]:
    """The tools that a result refers to come first, then its text in one piece."""
    if not (parts := objects_in(block.get("content"))):
        return {"content": block.get("content") or ""}
    text = "\n".join(str(part.get("text", "")) for part in parts if part.get("type") == "text")
    others = [part for part in parts if part.get("type") != "text"]
    others = [{"type": part.get("type"), "name": part.get("tool_name", part.get("name"))} for part in others]
    return {"content": [*others, *([text] if text else [])]}


def _tool(tool: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(schema := tool.get("input_schema"), dict):
        if "function" in tool:
            return tool  # Some proxies log them converted.
        raise Fault(f"the tool {tool.get('name')!r} has no `input_schema`, and vLLM serves no other kind")
    return {"function": tool | {"parameters": schema | {"type": schema.get("type", "object")}}}


DIALECT = Dialect("anthropic", matches, read, KEYS, RENAMED)
