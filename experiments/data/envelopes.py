"""Where a row keeps its prompt: in a field of its own, or in a request that it logs."""

import re
from typing import Any, NamedTuple

from .fault import Fault
from .messages import is_message
from .row import Row, plain_key, read_cell

# Batch files and proxies' logs keep the request in one of these.
ENVELOPES = ("body", "request", "request_body", "params")
COMPLETIONS_URL = re.compile(r"(?<!/chat)/completions/?(\?.*)?$")


class PromptField(NamedTuple):
    row: Row  # with the fields of the object that holds the prompt merged in
    name: str
    in_request: bool = False


def find_prompt(value: Any, field: str | None) -> PromptField:
    """`field` may name the prompt, or a request that holds it."""
    if not isinstance(value, dict):
        return PromptField(Row({"prompt": value}), "prompt")
    row = Row(value)
    if field and row.get(field) is not None:
        if request := _object_in(row, field):
            return _find_in_request(row, field, request, None)
        holder, dot, name = field.rpartition(".")
        if dot and plain_key(field) not in row.keys and isinstance(inner := row.get(holder), dict):
            return PromptField(_merge(row, holder, Row(inner)), name)  # The tools are beside the prompt.
        return PromptField(row, field)

    for envelope in row.filled(ENVELOPES):
        request = _object_in(row, envelope)
        if request is None:
            continue
        # A row's own prompt outranks any envelope but a batch file's.
        holds_prompt = (
            request.has_prompt_field() or request.filled(ENVELOPES) or (field and request.get(field))
        )
        if holds_prompt and (envelope == "body" or not row.has_prompt_field()):
            return _find_in_request(row, envelope, request, field)
    if field:
        raise Fault(f"the row has no `{field}`, only {row.listing()}")
    if is_message(value) and not row.has_prompt_field():
        raise Fault('this is one message, not a conversation; put the messages in {"messages": [...]}')
    return PromptField(row, row.prompt_field())


def is_completions_request(row: Row) -> bool:
    return any(COMPLETIONS_URL.search(str(row.get(name))) for name in row.filled(("url", "endpoint", "path")))


def _find_in_request(row: Row, envelope: str, request: Row, field: str | None) -> PromptField:
    found = find_prompt(request.values, field)
    return PromptField(_merge(row, envelope, found.row), found.name, in_request=True)


def _object_in(row: Row, name: str) -> Row | None:
    """Logs often keep a request's body as text."""
    value = row.get(name)
    if isinstance(value, str) and value.startswith("{") and isinstance(parsed := read_cell(value), dict):
        is_envelope = plain_key(name.rpartition(".")[2]) in ENVELOPES
        value = parsed if is_envelope or "messages" in parsed else value
    return Row(value) if isinstance(value, dict) else None


def _merge(outer: Row, holder: str, inner: Row) -> Row:
    hidden = {plain_key(holder), *inner.keys}
    kept = {key: value for key, value in outer.values.items() if plain_key(key) not in hidden}
    return Row(kept | inner.values)
