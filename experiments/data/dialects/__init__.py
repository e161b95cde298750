"""The kinds of row that are read, a file each. Each becomes a request in the terms of vLLM's chat API."""

from ..envelopes import Entry
from . import anthropic, chat, completions, conversation, responses, table, token_ids
from .base import Dialect

BY_ENDPOINT = {
    "chat/completions": chat.DIALECT,
    "completions": completions.DIALECT,
    "responses": responses.DIALECT,
    "messages": anthropic.DIALECT,
}
BY_FORM = [module.DIALECT for module in (token_ids, responses, anthropic, chat, conversation, table)]


def dialect_of(entry: Entry) -> Dialect:
    """That of the row's endpoint, or else the first whose marks it has. Any row passes for a table's."""
    if entry.endpoint and (entry.objects or entry.endpoint in ("completions", "responses")):
        return BY_ENDPOINT[entry.endpoint]
    return next(dialect for dialect in BY_FORM if dialect.matches(entry))
