"""OpenAI's Responses, as vLLM turns them into a chat request."""

from typing import Any

from ..envelopes import Entry
from ..faults import LeftOut
from ..row import objects_in, words
from ..settings import DataSettings
from .conversation import Reading, read_messages, read_tools

KEYS = dict.fromkeys(words("instructions truncation include background reasoning.summary text.verbosity"))
KEYS |= {"reasoning.effort": "reasoning_effort", "text.format": "response_format"}
# vLLM shows a custom tool as a function of one string, in these words.
PAYLOAD = {"input": {"type": "string", "description": "The text payload for this tool."}}
CUSTOM = {"type": "object", "properties": PAYLOAD, "required": ["input"], "additionalProperties": False}
GRAMMAR = "The `input` argument must match this {} grammar:\n{}"


def matches(entry: Entry) -> bool:
    is_chat = any(item.keys() & {"tool_calls", "from", "reasoning_content"} for item in entry.objects)
    has_keys = entry.is_request or bool(entry.filled(("max_output_tokens", "previous_response_id")))
    has_marks = has_keys or any("type" in item for item in entry.objects)
    return entry.field == "input" and has_marks and not is_chat and "instruction" not in entry.keys


def read(entry: Entry, data: DataSettings) -> Reading:
    items, instructions = entry.prompt, entry.get("instructions")
    if entry.filled(["previous_response_id"]):
        raise LeftOut("`previous_response_id` stands for earlier turns that only the server has")
    if isinstance(items, str) and items.strip() and not data.chat:
        return Reading("responses", [items])
    system = [{"role": "system", "content": instructions}] if instructions else []
    messages = to_chat(items if isinstance(items, list) else [{"role": "user", "content": items}])
    is_cut = entry.get("truncation") == "auto"
    settings: dict[str, Any] = {"truncation": ("truncate_prompt_tokens", -1)} if is_cut else {}
    last = entry.objects[-1] if entry.objects else {}
    if last.get("type", "message") == "message" and last.get("status") in ("in_progress", "incomplete"):
        settings["status"] = "continue_final_message", True
    declared = read_tools(entry) or []
    tools = [{"function": function} for tool in declared for function in _functions(tool)]
    doubts = [f"`{tool.get('type')}` tools are left out" for tool in declared if not _functions(tool)]
    prompt = system + read_messages(messages)
    return Reading("responses", [prompt], tools or None, KEYS, settings, doubts=doubts)


def to_chat(items: list[Any]) -> list[Any]:
    """The assistant's reasoning, text and calls are separate items, and join in one message."""
    messages: list[Any] = []

    def assistant(key: str) -> dict[str, Any]:
        last = messages[-1] if messages and isinstance(messages[-1], dict) else {}
        if last.get("role") != "assistant" or (key != "tool_calls" and key in last):
            messages.append(last := {"role": "assistant"})
        return last

    for item in items:
        match item.get("type") or "message" if isinstance(item, dict) else None:
            case "function_call" | "custom_tool_call" as kind:
                name = "__".join(str(item[key]) for key in ("namespace", "name") if item.get(key))
                given = item.get("arguments") if kind == "function_call" else {"input": item.get("input")}
                call = {"id": item.get("call_id"), "function": {"name": name, "arguments": given}}
                assistant("tool_calls").setdefault("tool_calls", []).append(call)
            case "function_call_output" | "custom_tool_call_output":
                result = {"tool_call_id": item.get("call_id"), "content": item.get("output")}
                messages.append({"role": "tool", **result})
            case "reasoning" if item.get("encrypted_content"):
                raise LeftOut("its reasoning is in `encrypted_content`, which only the server can read")
            case "reasoning":
                assistant("reasoning")["reasoning"] = _first_text(item.get("content") or item.get("summary"))
            case "message" if item.get("role") == "assistant":
                assistant("content")["content"] = _first_text(item.get("content"))
            case "message" | None:
                messages.append(item)
            case kind:
                raise LeftOut(f"an item of the type `{kind}` can't be resolved from a log")
    return messages


def _first_text(content: Any) -> str:
    """vLLM reads only the first part of what the assistant wrote."""
    parts = [{"text": content}] if isinstance(content, str) else objects_in(content)
    return str(parts[0].get("text") or "") if parts else ""


def _functions(tool: dict[str, Any]) -> list[dict[str, Any]]:
    """What the model is shown of a tool."""
    match tool:
        case {"function": dict(function)}:
            return [function]  # as in a chat request
        case {"type": "function"}:
            return [tool]
        case {"type": "namespace", "name": name, "tools": members}:
            functions = (function for member in objects_in(members) for function in _functions(member))
            return [function | {"name": f"{name}__{function.get('name')}"} for function in functions]
        case {"type": "custom", "format": {"syntax": syntax, "definition": grammar}}:
            texts = filter(None, [tool.get("description"), GRAMMAR.format(syntax, grammar)])
            return [tool | {"description": "\n\n".join(map(str, texts)), "parameters": CUSTOM}]
        case {"type": "custom"}:
            return [tool | {"parameters": CUSTOM}]
    return []
