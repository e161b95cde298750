"""What a run decoded, as text to read. Looping or garbled output explains many a surprising accept length."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ddtree.files import atomic


def decode(tokenizer: Any, ids: list[int]) -> str:
    return str(tokenizer.decode(ids)) if tokenizer else " ".join(map(str, ids))


def write_decoded(folder: Path, texts: Iterable[tuple[str, str, str]]) -> None:
    """`texts` has each request's data set, prompt and output."""
    with atomic(folder / "decoded.txt") as partial, partial.open("w", encoding="utf-8") as stream:
        for index, (source, prompt, output) in enumerate(texts):
            stream.write(f"===== prompt {index} ({source}) =====\n{prompt}\n----- output -----\n{output}\n\n")
