"""OpenAI's chat and completions."""

from ..envelopes import Entry
from ..faults import Fault
from ..row import is_token_ids
from ..settings import DataSettings
from .conversation import Reading, read_messages, read_tools


def read_chat(entry: Entry) -> Reading:
    """A data set's conversation has the same form, but its other fields are no request's."""
    is_logged = entry.is_request or "max_tokens" in entry.keys or "temperature" in entry.keys
    is_chat = is_logged and entry.field == "messages" and any("role" in item for item in entry.objects)
    dialect = "chat" if is_chat or entry.endpoint else "conversation"
    return Reading(dialect, [read_messages(entry.prompt)], read_tools(entry))


def read_completions(entry: Entry, data: DataSettings) -> Reading:
    """The server gives a prompt to the model as it is, and takes a list as several."""
    is_list = isinstance(entry.prompt, list) and not is_token_ids(entry.prompt)
    prompts = entry.prompt if is_list else [entry.prompt]
    if not (prompts and all(item and (isinstance(item, str) or is_token_ids(item)) for item in prompts)):
        raise Fault(f"`{entry.field}` in a completions request must hold text or token ids, and not be empty")
    if len(prompts) > 1 and data.answers == "logged":
        raise Fault("data.answers=logged needs one prompt in each row, and this request has several")
    return Reading("completions", prompts)
