"""The answer that a row logs beside its prompt: text, token ids, a message, or a response of any API."""

import re
from dataclasses import dataclass
from typing import Any

from .dialects import anthropic, responses
from .dialects.conversation import read_message
from .envelopes import Entry
from .faults import LeftOut
from .row import Row, is_blank, is_token_ids, objects_in, read_cell, read_list

ANSWER_TOKENS = ("output_token_ids", "completion_token_ids", "response_token_ids")
REPLIES = ("response", "response_body", "completion")  # These are a model's, and the others may be a set's.
ANSWER_FIELDS = (*ANSWER_TOKENS, *REPLIES, "output", "answer", "chosen")
CUT = ("length", "max_tokens", "stop_sequence", "incomplete")
FAILED = ("abort", "aborted", "error", "failed", "cancelled", "content_filter", "in_progress", "queued")
STREAM = re.compile(r"\s*(:.*\s+)*(event: ?[\w.]+\s+)?data: ?\{")
# JSON with these is a server's. A model's answer may be any other.
SERVER_JSON = re.compile(
    r"""["'](choices|status_code|candidates|stop_reason)["']\s*:|["'](chatcmpl-|cmpl-|resp_|msg_)"""
    r"""|["'](role|from)["']\s*:\s*["'](assistant|gpt)|^\{\s*["']error["']|["']object["']: ?["']error"""
)


@dataclass(frozen=True, slots=True)
class LoggedAnswer:
    content: list[int] | dict[str, Any]  # token ids, or the assistant's message
    is_cut: bool = False  # A limit or a stop string ended it, so the model wrote no end token.


def answer_field(row: Row) -> str | None:
    """An empty reply counts too: the model gave none, and a set's answer must not stand in for it."""
    names = (name for name in ANSWER_FIELDS if row.filled([name]) or (name in REPLIES and name in row.keys))
    return next(names, None)


def logged_answer(entry: Entry, name: str) -> LoggedAnswer:
    value = entry.get(name)
    if name in ANSWER_TOKENS:
        value = read_list(name, value)
    elif isinstance(value, str) and value.lstrip().startswith(("{", "[{")):
        parsed = read_cell(value)
        if isinstance(parsed, str) and (entry.enveloped or SERVER_JSON.search(value)):
            raise LeftOut(f"`{name}` is JSON that is cut short")
        value = parsed if SERVER_JSON.search(value) else value
    return _answer_in(name, value, is_cut(entry.values) if name in REPLIES else ended_early(entry))


def ended_early(row: Row) -> bool:
    """Beside a data set's answer, a `status` or an `error` is the task's, and says nothing of the text."""
    return is_cut({"finish_reason": row.get("finish_reason")})


def is_cut(holder: dict[str, Any]) -> bool:
    """Whether a row, a response or a choice says that its answer was cut. One that failed is left out."""
    states = {key: holder.get(key) for key in ("finish_reason", "stop_reason", "status", "status_code")}
    for key, state in states.items():
        if state in FAILED or (key != "stop_reason" and re.match(r"[45]\d\d", str(state))):
            raise LeftOut(f"its `{key}` is {state}")
    if read_cell(holder.get("error")) or holder.get("object") == "error":
        raise LeftOut("it logs an `error`")
    at_stop_string = states["finish_reason"] == "stop" and isinstance(states["stop_reason"], str)
    return any(state in CUT for state in states.values()) or (at_stop_string and states["stop_reason"] != "")


def _answer_in(name: str, value: Any, cut: bool) -> LoggedAnswer:
    if isinstance(value, str) and STREAM.match(value):
        value = objects_in([read_cell(line[5:]) for line in value.split("\n") if line.startswith("data:")])
    if any("choices" in item or item.get("type") == "message_start" for item in objects_in(value)):
        value = _joined_stream(objects_in(value))
    cut = (isinstance(value, dict) and is_cut(value)) or cut
    match value:
        case None | "" | []:
            raise LeftOut("the logged answer is empty")
        case str():
            return LoggedAnswer({"role": "assistant", "content": value}, cut)
        case list() if is_token_ids(value):
            return LoggedAnswer(value)
        case {"body": body}:  # a batch's output, or a proxy's
            is_stream = isinstance(body, str) and STREAM.match(body)
            if is_stream or not isinstance(body := read_cell(body), str):
                return _answer_in(name, body, cut)
        case {"choices": [dict(choice), *_]}:
            said = choice.get("token_ids") or choice.get("message") or choice.get("text")
            return _answer_in(name, said, is_cut(choice))
        case [*_, {"response": dict(response)}]:
            return _answer_in(name, response, cut)  # The last event of a stream of Responses has it all.
        case {"output": list(items)} | ([{"type": "reasoning" | "function_call"}, *_] as items):
            if len(messages := responses.to_chat(items)) == 1:
                return _answer_in(name, messages[0], cut)
        case [*_, dict(message)] | dict(message) if message.keys() & {"role", "from"}:
            message = read_message([message, *anthropic.to_chat(message)][-1])
            if message["role"] == "assistant":
                return LoggedAnswer(message, cut)
    raise LeftOut(f"`{name}` holds no whole answer as text, token ids, the assistant's message or a response")


def _joined_stream(events: list[dict[str, Any]]) -> dict[str, Any]:
    """The response that the chunks of a chat or completions stream, or Anthropic's events, add up to."""
    whole: dict[str, Any] = {}
    for event in events:
        is_cut(event)
        if "index" in event:  # It starts one of Anthropic's blocks, or adds to it.
            block = event.get("content_block") or event.get("delta") or {}
            _add(whole, {"content": [{**block, "index": event["index"]}]})
        else:
            _add(whole, event.get("delta") or {"choices": event.get("choices")})
    if whole.get("stop_reason"):
        blocks = objects_in(whole.get("content"))
        calls = ({"input": block.get("partial_json") or block.get("input")} for block in blocks)
        return whole | {"role": "assistant", "content": list(map(dict.__or__, blocks, calls))}
    choice = next(iter(objects_in(whole.get("choices"))), {})
    if is_blank(choice.get("finish_reason")):
        raise LeftOut("its stream ends before its answer does")
    message = {"role": "assistant", "content": None} | choice["delta"] if choice.get("delta") else None
    return {"choices": [choice | {"message": message}]}


def _add(whole: dict[str, Any], piece: dict[str, Any]) -> None:
    """Texts and token ids are appended, objects in lists are matched by their `index`, and names stay."""
    for key, value in piece.items():
        if isinstance(value, dict):
            _add(whole.setdefault(key, {}), value)
        elif items := objects_in(value):
            for item in items:
                known = whole.setdefault(key, [])
                if not (same := [other for other in known if other.get("index") == item.get("index")]):
                    known += (same := [{}])
                _add(same[0], item)
        elif key in whole and isinstance(value, str | list) and key not in ("role", "type", "id", "name"):
            whole[key] += value
        elif value is not None:
            whole.setdefault(key, value)
