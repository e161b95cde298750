"""What a run decoded, as text to read. Looping or garbled output explains many a surprising accept length."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ddtree.files import atomic

NOT_KEPT = "(An earlier version decoded this, and kept no text.)"


def decode(tokenizer: Any, ids: list[int]) -> str:
    return str(tokenizer.decode(ids)) if tokenizer else " ".join(map(str, ids))


def write_decoded(
    folder: Path, tokenizer: Any, requests: Iterable[Any], outputs: Iterable[str | None]
) -> None:
    """Each request's data set, the new part of its prompt, and its output."""
    with atomic(folder / "decoded.txt") as partial, partial.open("w", encoding="utf-8") as stream:
        for index, (request, output) in enumerate(zip(requests, outputs, strict=True)):
            prompt = decode(tokenizer, request.new_ids)
            stream.write(f"===== prompt {index} ({request.source}) =====\n{prompt}\n")
            stream.write(f"----- output -----\n{NOT_KEPT if output is None else output}\n\n")
