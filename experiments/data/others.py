"""A row's other fields: those that seem to belong in its prompt, and those that results can be split by."""

import re
from collections.abc import Iterator
from typing import Any

from ddtree.prompts import Prompt

from .answers import ANSWER_FIELDS
from .row import PROMPT_FIELDS, TOKEN_IDS, WRAPPERS, Row, plain_key, read_cell

SYSTEM_FIELDS = ("system", "system_prompt", "system_message", "system_instruction", "systeminstruction")
# These belong in the prompt even where data.field names another field.
CONTEXT_FIELDS = (*SYSTEM_FIELDS, "history", "tools", "functions", "image", "images", "audios", "videos")
# In well-known sets, each of these holds text that the model is meant to read.
TEXT_FIELDS = (
    *(name for name in PROMPT_FIELDS if name not in TOKEN_IDS),
    *("instructions", "context", "passage", "article", "document", "choices", "options"),
)
NOT_LABELS = {*PROMPT_FIELDS, *SYSTEM_FIELDS, *ANSWER_FIELDS, "headers"}
MAX_VALUE_CHARS = 80
SECRET_NAME = re.compile(r"authorization|bearer|secret|password|cookie|salt|api.?key|(^|[._-])(token|key)$")


def left_out_fields(row: Row, name: str, prompt: Prompt, tools: Any, chosen: str | None) -> list[str]:
    """The fields with text that the prompt, which came from the field `name`, doesn't have."""
    others = row.filled(CONTEXT_FIELDS)
    if not chosen:
        others += row.filled(TEXT_FIELDS)
        others += [other for other in row.filled(WRAPPERS) if isinstance(row.get(other), list)]
    others = [other for other in others if other != plain_key(name) and not (other == "tools" and tools)]
    # Token ids were made of the row's text.
    if not others or isinstance(prompt[0], int):
        return []
    read = [*_texts(prompt), *_texts(row.get(name))]
    asked = next(_texts(row.get(name)), "")
    left_out = []
    for other in others:
        value = row.values[row.keys[other][0]]
        texts = list(_texts(read_cell(value) if other == "history" else value))
        # A `text` often holds the prompt and its answer, as they were rendered for training.
        if other == "text" and any(asked in text for text in texts):
            continue
        if not all(any(text in known for known in read) for text in texts):
            left_out.append(other)
    return left_out


def split_fields(row: Row, prompt_field: str) -> dict[str, str]:
    """The short values of the row and of the objects in it, as text, by names such as `meta.language`."""
    labels = {}
    for key in row.keys.keys() - NOT_LABELS - {plain_key(prompt_field)}:
        value = row.values[row.keys[key][0]]
        for inner, item in value.items() if isinstance(value, dict) else [("", value)]:
            name = f"{key}.{plain_key(inner)}" if inner else key
            label = str(item).strip() if isinstance(item, str | int | float) else ""
            if 0 < len(label) <= MAX_VALUE_CHARS and label.isprintable() and not SECRET_NAME.search(name):
                labels[name] = label
    return dict(sorted(labels.items()))


def _texts(value: Any) -> Iterator[str]:
    """The strings in a value, other than the roles and types that give messages their form."""
    if isinstance(value, str):
        yield value.strip()
    elif isinstance(value, list):
        for item in value:
            yield from _texts(item)
    elif isinstance(value, dict):
        for key, item in value.items():
            if key not in ("role", "from", "type"):
                yield from _texts(item)
