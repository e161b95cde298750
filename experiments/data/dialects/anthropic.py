"""Anthropic's Messages, as vLLM turns them into a chat request."""

from typing import Any

from ddtree.prompts.messages import BILLING_HEADER

from ..envelopes import Entry
from ..faults import Fault
from ..row import objects_in, read_cell
from .conversation import Reading, read_messages, read_tools

OWN_BLOCKS = ("tool_use", "tool_result", "thinking", "redacted_thinking")
OWN_KEYS = ("thinking", "output_config", "stop_sequences", "anthropic_version")
KEYS = dict.fromkeys(["system", "anthropic_version", "thinking.type", "thinking.display"])
KEYS |= {"output_config.effort": "reasoning_effort", "tool_choice.type": "tool_choice"}
KEYS |= {"tool_choice.disable_parallel_tool_use": None}


def matches(entry: Entry) -> bool:
    messages, system = entry.objects, entry.get("system")
    is_chat = any("tool_calls" in item or item.get("role") in ("tool", "developer") for item in messages)
    if entry.field != "messages" or is_chat or not all("content" in item for item in messages):
        return False
    blocks = [block for message in messages for block in objects_in(message["content"])]
    has_blocks = any(block.get("type") in OWN_BLOCKS for block in blocks)
    has_tools = any("input_schema" in tool for tool in read_tools(entry) or ())
    is_typed = any("type" in block for block in objects_in(system))  # Bedrock's blocks are not.
    has_system = is_typed or (isinstance(system, str) and system and "max_tokens" in entry.keys)
    return bool(has_blocks or has_tools or has_system or entry.filled(OWN_KEYS))


def read(entry: Entry) -> Reading:
    system = entry.get("system")
    system = read_cell(system) if str(system).startswith("[{") else system  # A table's cell is text.
    text = system if isinstance(system, str) else _system_text(system)
    messages = [{"role": "system", "content": text}] if text else []
    for message in entry.prompt:
        messages += to_chat(message) if isinstance(message, dict) else [message]
    thinking = read_cell(entry.get("thinking"))
    is_off = isinstance(thinking, dict) and thinking.get("type") in ("disabled", "between_tools")
    settings = {"thinking": ("reasoning_effort", "none")} if is_off else {}
    tools = [_tool(tool) for tool in read_tools(entry) or ()]
    return Reading("anthropic", [read_messages(messages)], tools or None, KEYS, settings)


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


def _system_text(blocks: Any) -> str:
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
    if isinstance(schema := tool.get("input_schema"), dict):
        return {"function": tool | {"parameters": schema | {"type": schema.get("type", "object")}}}
    if "function" not in tool:  # Some proxies log them converted.
        raise Fault(f"the tool {tool.get('name')!r} has no `input_schema`, and vLLM serves no other kind")
    return tool
