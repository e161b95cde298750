"""OpenAI's completions. The server gives a prompt to the model as it is, and takes a list as several."""

from ..envelopes import Entry
from ..fault import Fault
from ..row import is_token_ids
from ..settings import DataSettings
from .base import Dialect, Reading


def read(entry: Entry, data: DataSettings) -> Reading:
    is_list = isinstance(entry.prompt, list) and not is_token_ids(entry.prompt)
    prompts = entry.prompt if is_list else [entry.prompt]
    if not (prompts and all(item and (isinstance(item, str) or is_token_ids(item)) for item in prompts)):
        raise Fault(f"`{entry.field}` in a completions request must hold text or token ids, and not be empty")
    if len(prompts) > 1 and data.answers == "logged":
        raise Fault("data.answers=logged needs one prompt in each row, and this request has several")
    return Reading(prompts)


DIALECT = Dialect("completions", lambda _: False, read)  # Only the endpoint tells it from a table's row.
