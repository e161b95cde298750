"""Where a row keeps its prompt: in a field of its own, or in a request that it logs."""

import re
from collections.abc import Collection
from typing import Any

from .faults import Fault
from .row import CONVERSATIONS, TOKEN_IDS, Row, is_message, objects_in, plain_key, read_cell, read_list

ENVELOPES = ("body", "request", "request_body", "params")  # Batch files and proxies keep the request there.
NOT_GENERATING = ("v1/embeddings", "v1/rerank", "v1/score", "v1/moderations", "v1/messages/count_tokens")
ENDPOINT = re.compile(rf"/((?:chat/)?completions|responses|messages|{'|'.join(NOT_GENERATING)})/?(\?.*)?$")
MESSAGES_AS_TEXT = re.compile(r"""\[\s*'?\{\s*["'](role|content|from|type)["']\s*:.*\]\s*""", re.DOTALL)


class Entry(Row):
    """A row, opened: the fields of the object that holds its prompt are merged in."""

    def __init__(self, values: dict[str, Any], field: str, enveloped: Collection[str] = ()) -> None:
        super().__init__(values)
        self.field = field  # the prompt's
        self.enveloped = enveloped  # the request's own keys, if an envelope held it
        self.prompt = self.get(field)
        is_list = plain_key(field) in (*CONVERSATIONS, *TOKEN_IDS, "turns")
        if isinstance(self.prompt, str) and (is_list or MESSAGES_AS_TEXT.fullmatch(self.prompt)):
            self.prompt = read_list(field, self.prompt)  # A table's cell holds a list as text.
        self.objects = objects_in(self.prompt)  # its messages or items, if it has any
        urls = (str(self.get(name)) for name in self.filled(("url", "endpoint", "path")))
        self.endpoint = next((match[1] for url in urls if (match := ENDPOINT.search(url))), None)
        self.is_request = bool(enveloped or "model" in self.keys or self.endpoint)


def open_row(value: Any, field: str | None) -> Entry:
    """`field` may name the prompt, or a request that holds it."""
    if not isinstance(value, dict):
        return Entry({"prompt": value}, "prompt")
    row = Row(value)
    if field and row.get(field) is not None:
        if request := _object_in(row, field):
            return _within(row, field, open_row(request.values, None))
        holder, dot, name = field.rpartition(".")
        if dot and plain_key(field) not in row.keys and isinstance(inner := row.get(holder), dict):
            # The tools are beside the prompt.
            return _within(row, holder, Entry(inner, name), is_envelope=plain_key(holder) in ENVELOPES)
        return Entry(value, field)

    for envelope in row.filled(ENVELOPES):
        request = _object_in(row, envelope) or Row({})
        asks = request.has_prompt_field() or request.filled(ENVELOPES) or request.get(field or "")
        # A row's own prompt outranks any envelope but a batch file's.
        if asks and (envelope == "body" or not row.has_prompt_field()):
            return _within(row, envelope, open_row(request.values, field))
    if field:
        raise Fault(f"the row has no `{field}`, only {row.listing()}")
    if is_message(value) and not row.has_prompt_field():
        raise Fault('this is one message, not a conversation; put the messages in {"messages": [...]}')
    return Entry(value, row.prompt_field())


def _object_in(row: Row, name: str) -> Row | None:
    """The object in a field. Logs often keep a request's body as text."""
    value = row.get(name)
    if isinstance(value, str) and value.startswith("{") and isinstance(parsed := read_cell(value), dict):
        value = parsed if plain_key(name.rpartition(".")[2]) in ENVELOPES or "messages" in parsed else value
    return Row(value) if isinstance(value, dict) else None


def _within(outer: Row, holder: str, inner: Entry, is_envelope: bool = True) -> Entry:
    hidden = {plain_key(holder), *inner.keys}
    kept = {key: value for key, value in outer.values.items() if plain_key(key) not in hidden}
    return Entry(kept | inner.values, inner.field, (inner.enveloped or inner.keys) if is_envelope else ())
