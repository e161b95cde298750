"""What a run decoded, as text to read. Looping or garbled output explains many a surprising accept length."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from ddtree.files import atomic

DECODED_FILE = "decoded.txt"


@dataclass(frozen=True)
class Decoded:
    source: str
    prompt: str
    output: str


def write_decoded(folder: Path, texts: Iterable[Decoded]) -> None:
    with atomic(folder / DECODED_FILE) as partial, partial.open("w", encoding="utf-8") as stream:
        for index, text in enumerate(texts):
            stream.write(f"===== prompt {index} ({text.source}) =====\n{text.prompt}\n")
            stream.write(f"----- output -----\n{text.output}\n\n")
