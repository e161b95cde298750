"""From what a user passes as a prompt to token ids."""

from collections.abc import Mapping, Sequence
from numbers import Integral
from pathlib import Path
from typing import Any

from .errors import DDTreeError
from .hub import locate

Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]]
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


def encode(prompt: Prompt, tokenizer: Any, max_length: int = 0, /, **template_kwargs: Any) -> list[int]:
    """A string is a raw completion; messages go through the chat template.

    Text far past `max_length` tokens is refused by its start, since tokenizing it all takes gigabytes.
    """
    if not isinstance(prompt, Sequence):
        raise DDTreeError(f"expected a string, messages or token ids, not {type(prompt).__name__}")
    if len(prompt) == 0:
        raise DDTreeError("the prompt is empty")
    ids = [] if isinstance(prompt, str) else [int(i) for i in prompt if isinstance(i, Integral)]
    if len(ids) == len(prompt):
        return ids
    if tokenizer is None:
        raise DDTreeError("the target has no tokenizer, so prompts must be token ids")
    if isinstance(prompt, str):
        return _tokenize(prompt, tokenizer, max_length, add_special_tokens=True)
    if not all(isinstance(message, Mapping) and "role" in message for message in prompt):
        raise DDTreeError("a list must hold only token ids, or only messages with a `role`")
    if not tokenizer.chat_template:
        raise DDTreeError("the target has no chat template; pass raw text (data.chat=false)")
    given = {name: value for name, value in template_kwargs.items() if value is not None}
    try:
        text = tokenizer.apply_chat_template(
            list(prompt), add_generation_prompt=True, tokenize=False, **given
        )
    except Exception as error:  # a template can raise anything
        raise DDTreeError(f"the target's chat template refuses these messages: {error}") from error
    return _tokenize(text, tokenizer, max_length, add_special_tokens=False)


def _tokenize(text: str, tokenizer: Any, max_length: int, add_special_tokens: bool) -> list[int]:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise DDTreeError(f"the text holds {text[error.start]!r}, which is half of a character") from None
    size = 8 * max_length  # characters
    while 0 < size < len(text):
        if len(tokenizer.encode(text[:size])) > max_length + CUT_TOKENS:
            raise DDTreeError(
                f"{len(text):,} characters leave no room in the target's context of {max_length}"
            )
        size *= 4
    return list(tokenizer.encode(text, add_special_tokens=add_special_tokens))


def check_ids(ids: Sequence[int], vocab_size: int, max_length: int) -> None:
    if not ids:
        raise DDTreeError("the prompt is empty")
    if len(ids) >= max_length:
        raise DDTreeError(f"{len(ids)} tokens leave no room in the target's context of {max_length}")
    if min(ids) < 0 or max(ids) >= vocab_size:
        raise DDTreeError(f"token ids must be from 0 to {vocab_size - 1}; found {min(ids)} to {max(ids)}")
