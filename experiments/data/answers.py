"""The answer that a row logs beside its prompt: text, token ids, a message, or a response of any API."""

import re
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

from .dialects import anthropic, responses
from .dialects.conversation import read_message
from .envelopes import Entry
from .faults import LeftOut
from .row import Row, is_blank, is_token_ids, objects_in, plain_key, read_cell, read_list, words

ANSWER_TOKENS = ("output_token_ids", "completion_token_ids", "response_token_ids")
REPLIES = ("response", "response_body", "completion")  # These are a model's, and the others may be a set's.
ANSWER_FIELDS = (*ANSWER_TOKENS, *REPLIES, "output", "answer", "chosen")
CUT = words("length max_tokens stop_sequence incomplete model_context_window_exceeded")
FAILED = words("abort aborted error failed failure cancelled timeout content_filter in_progress queued")
STATE_KEY = re.compile(r"(finish|done|stop)_?reason|(?P<status>(http_?)?status(_?code)?)")
NOT_APPENDED = ("role", "type", "id", "name", "finish_reason", "stop_reason")  # A stream may repeat these.
PRINTED_OBJECT = re.compile(r"""[A-Z]\w+\((id|request_id|content)=["']""")  # as in ChatCompletion(id='1')
STREAM = re.compile(r"\s*(:.*\s+)*(event: ?[\w.]+\s+)?data: ?\{")
# JSON with these is a server's. A model's answer may be any other.
SERVER_JSON = re.compile(
    r"""["'](choices|status_code|candidates|meta_info|(stop|done)_?[rR]eason)["']\s*:|^\{\s*["']error["']"""
    r"""|["'](chatcmpl-|cmpl-|resp_|msg_|(role|from)["']\s*:\s*["'](assistant|gpt)|object["']: ?["']error)"""
)


@dataclass(frozen=True, slots=True)
class LoggedAnswer:
    content: list[int] | dict[str, Any]  # token ids, or the assistant's message
    is_cut: bool = False  # A limit or a stop string ended it, so the model wrote no end token.


def answer_field(row: Row) -> str | None:
    """An empty reply counts too: the model gave none, and a set's answer must not stand in for it."""
    present = filter(row.keys.__contains__, ANSWER_FIELDS)
    return next((name for name in present if name in (*REPLIES, "output") or row.filled([name])), None)


def logged_answer(entry: Entry, name: str) -> LoggedAnswer:
    value = entry.get(name)
    if name in ANSWER_TOKENS:
        value = read_list(name, value)
    elif isinstance(value, str) and value.lstrip().startswith(("{", "[{")):
        parsed = read_cell(value)
        if isinstance(parsed, str) and (entry.enveloped or SERVER_JSON.search(value)):
            raise LeftOut(f"`{name}` is JSON that is cut short")
        value = parsed if SERVER_JSON.search(value) else value
    return _answer_in(name, value, is_cut(entry.values, is_task=name not in REPLIES and not entry.enveloped))


def is_cut(holder: dict[str, Any], is_task: bool = False) -> bool:
    """Whether a row, a response or a choice says that its answer was cut. One that failed is left out.

    Beside a data set's answer, a `status` or an `error` is the task's, and says nothing of the text.
    """
    if not is_task and (read_cell(holder.get("error")) or holder.get("object") == "error"):
        raise LeftOut("it logs an `error`")
    if holder.get("finish_reason") == "stop" and isinstance(stop := holder.get("stop_reason"), str) and stop:
        return True  # vLLM names the stop string there.
    states = []
    for key, value in holder.items():
        if (match := STATE_KEY.fullmatch(plain_key(key))) and not (is_task and match["status"]):
            states.append(state := str(value.get("type") if isinstance(value, dict) else value).lower())
            if state in FAILED or (match["status"] and re.match(r"[45]\d\d", state)):
                raise LeftOut(f"its `{key}` is {state}")
    return any(state in CUT for state in states)


def _answer_in(name: str, value: Any, cut: bool) -> LoggedAnswer:
    if isinstance(value, str) and STREAM.match(value):
        events = map(read_cell, re.findall(r"^data:(.*\S)", value, re.MULTILINE))
        value = list(takewhile(lambda event: isinstance(event, dict), events))  # A broken one leaves a hole.
    if any("choices" in item or item.get("type") == "message_start" for item in objects_in(value)):
        value = _joined_stream(objects_in(value))
    cut = (isinstance(value, dict) and is_cut(value)) or cut
    match value:
        case None | "" | []:
            raise LeftOut("the logged answer is empty")
        case str() if not PRINTED_OBJECT.match(value):
            return LoggedAnswer({"role": "assistant", "content": value}, cut)
        case list() if is_token_ids(value):
            return LoggedAnswer(value)
        case {"body": body}:  # a batch's output, or a proxy's
            is_stream = isinstance(body, str) and STREAM.match(body)
            if is_stream or not isinstance(body := read_cell(body), str):
                return _answer_in(name, body, cut)
        case {"choices": [dict(choice), *_]} | {"candidates": [dict(choice), *_]}:
            said = next(filter(None, map(choice.get, ("token_ids", "message", "text", "content"))), None)
            return _answer_in(name, said, is_cut(choice))
        case [*_, {"response": dict(inner)}] | {"message": dict(inner)} | {"output": dict(inner)}:
            return _answer_in(name, inner, cut)  # the last event of Responses; Ollama's; Bedrock's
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
        elif key in whole and isinstance(value, str | list) and key not in NOT_APPENDED:
            whole[key] += value
        elif value is not None:
            whole.setdefault(key, value)
