"""Where a row keeps its prompt: in a field of its own, or in a request that it logs."""

import re
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from .fault import Fault
from .row import CONVERSATIONS, TOKEN_IDS, Row, is_message, plain_key, read_cell, read_list

# Batch files and proxies' logs keep the request in one of these.
ENVELOPES = ("body", "request", "request_body", "params")
ENDPOINT = re.compile(r"/(chat/completions|completions|responses|messages)/?(\?.*)?$")
MESSAGES_AS_TEXT = re.compile(r"""\[\s*'?\{\s*["'](role|content|from|type)["']\s*:.*\]\s*""", re.DOTALL)


@dataclass(frozen=True)
class Entry:
    """A row, opened."""

    row: Row  # with the fields of the object that holds the prompt merged in
    field: str  # the prompt's
    request: Row | None = None  # the request alone, if an envelope held it

    @cached_property
    def prompt(self) -> Any:
        """The field's value. A table's cell holds a list as text."""
        value = self.row.get(self.field)
        is_list = plain_key(self.field) in (*CONVERSATIONS, *TOKEN_IDS, "turns")
        if isinstance(value, str) and (is_list or MESSAGES_AS_TEXT.fullmatch(value)):
            return read_list(self.field, value)
        return value

    @property
    def objects(self) -> list[dict[str, Any]]:
        """The prompt's messages or items, if it has any."""
        return objects_in(self.prompt)

    @property
    def endpoint(self) -> str | None:
        """Such as "chat/completions", if the row names one."""
        urls = (str(self.row.get(name)) for name in self.row.filled(("url", "endpoint", "path")))
        return next((match[1] for url in urls if (match := ENDPOINT.search(url))), None)

    @property
    def is_request(self) -> bool:
        return self.request is not None or "model" in self.row.keys or self.endpoint is not None


def objects_in(value: Any) -> list[dict[str, Any]]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def open_row(value: Any, field: str | None) -> Entry:
    """`field` may name the prompt, or a request that holds it."""
    if not isinstance(value, dict):
        return Entry(Row({"prompt": value}), "prompt")
    row = Row(value)
    if field and row.get(field) is not None:
        if request := _object_in(row, field):
            return _within(row, field, open_row(request.values, None))
        holder, dot, name = field.rpartition(".")
        if dot and plain_key(field) not in row.keys and isinstance(inner := row.get(holder), dict):
            entry = _within(row, holder, Entry(Row(inner), name))  # The tools are beside the prompt.
            return entry if plain_key(holder) in ENVELOPES else replace(entry, request=None)
        return Entry(row, field)

    for envelope in row.filled(ENVELOPES):
        request = _object_in(row, envelope)
        if request and (request.has_prompt_field() or request.filled(ENVELOPES) or request.get(field or "")):
            if envelope != "body" and row.has_prompt_field():
                continue  # A row's own prompt outranks any envelope but a batch file's.
            return _within(row, envelope, open_row(request.values, field))
    if field:
        raise Fault(f"the row has no `{field}`, only {row.listing()}")
    if is_message(value) and not row.has_prompt_field():
        raise Fault('this is one message, not a conversation; put the messages in {"messages": [...]}')
    return Entry(row, row.prompt_field())


def _object_in(row: Row, name: str) -> Row | None:
    """Logs often keep a request's body as text."""
    value = row.get(name)
    if isinstance(value, str) and value.startswith("{") and isinstance(parsed := read_cell(value), dict):
        is_envelope = plain_key(name.rpartition(".")[2]) in ENVELOPES
        value = parsed if is_envelope or "messages" in parsed else value
    return Row(value) if isinstance(value, dict) else None


def _within(outer: Row, holder: str, inner: Entry) -> Entry:
    hidden = {plain_key(holder), *inner.row.keys}
    kept = {key: value for key, value in outer.values.items() if plain_key(key) not in hidden}
    return Entry(Row(kept | inner.row.values), inner.field, inner.request or inner.row)
