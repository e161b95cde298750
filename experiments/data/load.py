"""From the `data` config to examples."""

import re
import zlib
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from ddtree.errors import DDTreeError
from ddtree.hub import SHIPPED

from . import limits
from .example import Example, parse_row
from .fault import Fault
from .rows import read_rows
from .sets import SETS, set_rows
from .settings import DataSettings

SPLIT_NAME = re.compile(r"(test|train|val|valid|validation|dev|eval|data|questions?)(-\d+-of-\d+.*)?", re.I)


def load_examples(data: DataSettings) -> list[Example]:
    """The prompts that the `data` config names. `limit` applies to each file or set."""
    data = DataSettings.model_validate(data, from_attributes=True)
    files = data.files
    sets = data.set_names
    examples: list[Example] = []
    if files or not sets:
        named = zip(files, _source_names(files), strict=True)
        for file, source in named if files else [(SHIPPED / "prompts.jsonl", "builtin")]:
            rows = read_rows(file, data.field, data.encoding)
            examples += _examples(rows, str(file), source, data.field, data.chat, data.limit)
    elif unknown := [name for name in sets if name not in SETS]:
        raise DDTreeError(f"unknown data set {unknown[0]!r}; choose from {', '.join(SETS)}, or set data.path")
    else:
        for name in sets:
            examples += _examples(set_rows(name), name, name, SETS[name].field, data.chat, data.limit)
    if data.turns is not None:
        examples = [replace(e, later_turns=e.later_turns[: data.turns - 1]) for e in examples]
    if not data.chat and (example := next((e for e in examples if e.later_turns), None)):
        raise DDTreeError(f"{example.origin}: later turns need a chat template; set data.turns=1")
    return examples


def read_examples(file: Path, field: str | None = None, chat: bool = True) -> list[Example]:
    """Every prompt of one file."""
    return _examples(read_rows(file, field, None), str(file), _source_names([file])[0], field, chat, None)


def _examples(
    rows: Iterator[tuple[str, Any]], name: str, source: str, field: str | None, chat: bool, limit: int | None
) -> list[Example]:
    examples: list[Example] = []
    try:
        for place, row in islice(rows, limit):
            origin = f"{name}, {place}"
            try:
                if len(examples) == limits.MAX_ROWS:
                    raise Fault(f"this is past the limit of {limits.MAX_ROWS:,} rows; set data.limit")
                examples.append(parse_row(row, field, chat, source, origin))
            except Fault as fault:
                raise DDTreeError(f"{origin}: {fault}") from None
    except Fault as fault:
        raise DDTreeError(f"{name}{f', line {fault.line}' if fault.line else ''}: {fault}") from None
    except (OSError, EOFError, zlib.error) as error:
        raise DDTreeError(f"{name}: can't read it: {error}") from None
    if not examples:
        raise DDTreeError(f"{name} holds no prompts")
    return examples


def _source_names(files: list[Path]) -> list[str]:
    """A file's name, or its folder's if the name is only a split's. Both, where two would share one."""
    parts = [(file.absolute().parent.name, file.name.split(".")[0] or file.name) for file in files]
    names = [folder if folder and SPLIT_NAME.fullmatch(stem) else stem for folder, stem in parts]
    return [
        name if names.count(name) == 1 else "/".join(both) for name, both in zip(names, parts, strict=True)
    ]
