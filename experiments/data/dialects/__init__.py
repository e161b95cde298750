"""The kinds of row that are read, a file each. Each becomes a request in the terms of vLLM's chat API."""

from ..envelopes import NOT_GENERATING, Entry
from ..faults import LeftOut
from ..row import is_token_ids
from ..settings import DataSettings
from . import anthropic, openai, responses, table, token_ids
from .conversation import Reading

BY_ENDPOINT = {"completions": openai.read_completions, "responses": responses.read}


def read_dialect(entry: Entry, data: DataSettings) -> Reading:
    """In the dialect of the row's endpoint, or else the first whose marks it has."""
    if entry.endpoint in NOT_GENERATING:
        raise LeftOut(f"/{entry.endpoint} generates no text")
    if entry.endpoint in BY_ENDPOINT:
        return BY_ENDPOINT[entry.endpoint](entry, data)
    if entry.endpoint and entry.objects:
        return anthropic.read(entry) if entry.endpoint == "messages" else openai.read_chat(entry)
    if is_token_ids(entry.prompt):
        return token_ids.read(entry)
    if responses.matches(entry):
        return responses.read(entry, data)
    if entry.objects:
        return anthropic.read(entry) if anthropic.matches(entry) else openai.read_chat(entry)
    return table.read(entry, data)
