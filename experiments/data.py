"""Prompts from files."""

import gzip
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from omegaconf import DictConfig

from ddtree.errors import DDTreeError
from ddtree.hub import SHIPPED
from ddtree.prompts import Prompt

FIELDS = ("prompt", "question", "problem", "text", "turns", "instruction")


@dataclass(frozen=True)
class Example:
    source: str  # the data set's name, for splitting results
    prompt: Prompt


def load_examples(data: DictConfig) -> list[Example]:
    """The prompts that the `data` config names. `limit` applies to each file."""
    paths = data.path or SHIPPED / "prompts.jsonl"
    files = [Path(paths)] if isinstance(paths, (str, Path)) else [Path(path) for path in paths]
    return [example for file in files for example in read_examples(file, data.field, data.chat)[: data.limit]]


def read_examples(file: Path, field: str | None = None, chat: bool = True) -> list[Example]:
    try:
        content = file.read_bytes()
        text = (gzip.decompress(content) if file.suffix == ".gz" else content).decode("utf-8-sig").strip()
        rows = (
            json.loads(text)
            if text.startswith("[")
            else [json.loads(r) for r in text.split("\n") if r.strip()]
        )
    except (OSError, ValueError) as error:
        raise DDTreeError(f"can't read prompts from {file}: {error}") from error
    texts = [_text(row, field, file) for row in rows]
    return [Example(file.name.split(".")[0], [{"role": "user", "content": t}] if chat else t) for t in texts]


def _text(row: dict[str, Any], field: str | None, file: Path) -> str:
    field = field or next((name for name in FIELDS if name in row), FIELDS[0])
    if field not in row:
        raise DDTreeError(f"{file}: a row has no `{field}`; name the prompt's field with data.field")
    text = row[field][0] if field == "turns" else row[field]
    extra = row.get("instances", [row])[0].get("input") if field == "instruction" else None
    return f"{text}\n\n{extra}" if extra else text
