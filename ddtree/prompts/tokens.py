"""The tokenizer, and the token ids of a prompt in any of its forms."""

from collections.abc import Mapping, Sequence
from numbers import Integral
from pathlib import Path
from typing import Any

from ..errors import DDTreeError
from ..hub import locate
from .messages import Message
from .template import render

Prompt = str | Sequence[int] | Sequence[Message]
TOKENIZER_FILES = ("*.json", "*.jinja", "*.txt", "*.model")
CUT_TOKENS = 256  # more than cutting a text in the middle of a word can add


def load_tokenizer(name: str | Path) -> Any:
    """The checkpoint's tokenizer, or None if it has none; token ids still work then."""
    from transformers import AutoTokenizer  # slow to import

    folder = locate(name, TOKENIZER_FILES)
    if not any((folder / file).exists() for file in ("tokenizer.json", "tokenizer.model", "vocab.json")):
        return None
    try:
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # `tokenizers` raises the base class
        raise DDTreeError(f"the tokenizer of {name} is damaged or needs remote code: {error}") from error


def encode(
    prompt: Prompt,
    tokenizer: Any,
    max_length: int = 0,
    /,
    add_special_tokens: bool | None = None,
    **template_kwargs: Any,
) -> list[int]:
    """A string is a raw completion, and messages go through the chat template.

    By default only a string gets the tokenizer's special tokens, since a template writes its own.
    """
    if not isinstance(prompt, Sequence):
        raise DDTreeError(f"expected a string, messages or token ids, not {type(prompt).__name__}")
    if len(prompt) == 0:
        raise DDTreeError("the prompt is empty")
    ids = [] if isinstance(prompt, str) else [int(item) for item in prompt if isinstance(item, Integral)]
    if len(ids) == len(prompt):
        return ids
    if tokenizer is None:
        raise DDTreeError("the target has no tokenizer, so prompts must be token ids")
    if add_special_tokens is None:
        add_special_tokens = isinstance(prompt, str)
    if not isinstance(prompt, str):
        messages = [item for item in prompt if isinstance(item, Mapping) and "role" in item]
        if len(messages) < len(prompt):
            raise DDTreeError("a list must hold only token ids, or only messages with a `role`")
        prompt = render(messages, tokenizer, **template_kwargs)
    _check_text(prompt, tokenizer, max_length)
    return list(tokenizer.encode(prompt, add_special_tokens=add_special_tokens))


def _check_text(text: str, tokenizer: Any, max_length: int) -> None:
    """Text far past `max_length` tokens is refused by its start, since tokenizing it all takes gigabytes."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise DDTreeError(f"the text holds {text[error.start]!r}, which is half of a character") from None
    characters = 8 * max_length
    while 0 < characters < len(text):
        if len(tokenizer.encode(text[:characters])) > max_length + CUT_TOKENS:
            raise DDTreeError(f"{len(text):,} characters leave no room in a context of {max_length} tokens")
        characters *= 4


def check_ids(ids: Sequence[int], vocab_size: int, max_length: int) -> None:
    if not ids:
        raise DDTreeError("the prompt is empty")
    if len(ids) >= max_length:
        raise DDTreeError(f"{len(ids)} tokens leave no room in the target's context of {max_length}")
    if min(ids) < 0 or max(ids) >= vocab_size:
        raise DDTreeError(f"token ids must be from 0 to {vocab_size - 1}; found {min(ids)} to {max(ids)}")
