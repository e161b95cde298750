"""Keeping tokens and keys out of what a run writes or prints."""

import os
import re
from typing import Any

HIDDEN = "[hidden]"
# A bare "token" or "key" at the end of a name is a secret's, except in names such as eos_token.
SECRET_NAME = re.compile(
    r"(^|[_-])(?<!eos_)(?<!bos_)(?<!pad_)(?<!mask_)(token|key|apikey|secret|password|authorization)$", re.I
)
SECRET_TEXT = re.compile(r"\bhf_[A-Za-z0-9]{20,}|\bsk-[\w-]{20,}|(?<=Bearer )\S+|(?<=://)[^/\s@]+(?=@)")


def redact(value: Any) -> Any:
    """Text, or JSON-like data, with its secrets replaced."""
    if isinstance(value, dict):
        return {
            name: HIDDEN if isinstance(item, str) and SECRET_NAME.search(str(name)) else redact(item)
            for name, item in value.items()
        }
    if isinstance(value, list):
        return [redact(item) for item in value]
    if not isinstance(value, str):
        return value
    for name, secret in os.environ.items():
        if SECRET_NAME.search(name) and len(secret.strip()) >= 8:
            value = value.replace(secret.strip(), HIDDEN)
    return SECRET_TEXT.sub(HIDDEN, value)
