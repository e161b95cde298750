"""How large a prompt file may be, and how the reader refuses one, leaves a row out, or warns."""

import warnings
from dataclasses import dataclass, field
from typing import Any

from ddtree.errors import DDTreeError

MAX_FILE_BYTES = 1 << 30  # unpacked; the usual ShareGPT dump is 0.7 GB
MAX_ROWS = 1_000_000
MAX_ROW_CHARS = 16_000_000  # a million tokens are about 5 million
MAX_NESTING = 64
TOO_DEEP = f"the row nests deeper than the limit of {MAX_NESTING}"


class Fault(DDTreeError):
    """What is wrong with a file or a row. `load` adds the file's name, and the row's line if it has none."""

    def __init__(self, cause: str, line: int | None = None) -> None:
        super().__init__(cause)
        self.line = line


class LeftOut(Exception):
    """Why a sound row can't be used. The run goes on without it, and a warning names it."""


@dataclass
class Doubts:
    """What may be wrong with one file. Each cause becomes one warning, however many rows have it."""

    name: str
    lines: dict[str, list[str]] = field(default_factory=dict)  # by cause

    def add(self, line: str, cause: str) -> None:
        self.lines.setdefault(cause, []).append(line)

    def warn(self) -> None:
        for cause, (first, *others) in self.lines.items():
            more = f" and {len(others):,} more" if others else ""
            warnings.warn(f"{self.name}, {first}{more}: {cause}", stacklevel=1)


def check_file_size(size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise Fault(f"it holds more than the limit of {MAX_FILE_BYTES:,} bytes; split it")


def check_row_count(count: int, taken: int | None) -> None:
    if min(count, taken or count) > MAX_ROWS:
        raise Fault(f"it holds more than the limit of {MAX_ROWS:,} rows; set data.limit")


def check_row_length(characters: int, line: int | None = None) -> None:
    if characters > MAX_ROW_CHARS:
        raise Fault(f"the row is longer than the limit of {MAX_ROW_CHARS:,} characters", line)


def check_row_size(row: Any) -> None:
    level = [row]
    characters = 0
    for _ in range(MAX_NESTING + 1):
        characters += sum(len(item) for item in level if isinstance(item, str))
        holders = [item for item in level if isinstance(item, dict | list)]
        if not holders:
            return check_row_length(characters)
        level = [inner for item in holders for inner in (item.values() if isinstance(item, dict) else item)]
    raise Fault(TOO_DEEP)
