"""OpenAI's chat completions."""

from ..envelopes import Entry
from .base import Dialect
from .conversation import read


def matches(entry: Entry) -> bool:
    is_logged = entry.is_request or "max_tokens" in entry.row.keys or "temperature" in entry.row.keys
    return is_logged and entry.field == "messages" and any("role" in item for item in entry.objects)


DIALECT = Dialect("chat", matches, read)
