"""How large a prompt file may be."""

from typing import Any

from .fault import Fault

MAX_FILE_BYTES = 1 << 30  # unpacked; the usual ShareGPT dump is 0.7 GB
MAX_ROWS = 1_000_000
MAX_ROW_CHARS = 16_000_000  # a million tokens are about 5 million
MAX_NESTING = 64


def check_file_size(size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise Fault(f"it holds more than the limit of {MAX_FILE_BYTES:,} bytes; split it")


def check_row_count(count: int, taken: int | None) -> None:
    if min(count, taken or count) > MAX_ROWS:
        raise Fault(f"it holds more than the limit of {MAX_ROWS:,} rows; set data.limit")


def check_row_size(row: Any) -> None:
    level = [row]
    characters = 0
    for _ in range(MAX_NESTING + 1):
        characters += sum(len(item) for item in level if isinstance(item, str))
        if characters > MAX_ROW_CHARS:
            raise too_long()
        holders = [item for item in level if isinstance(item, dict | list)]
        if not holders:
            return
        level = [inner for item in holders for inner in (item.values() if isinstance(item, dict) else item)]
    raise too_deep()


def too_long(line: int | None = None) -> Fault:
    return Fault(f"the row is longer than the limit of {MAX_ROW_CHARS:,} characters", line)


def too_deep(line: int | None = None) -> Fault:
    return Fault(f"the row nests deeper than the limit of {MAX_NESTING}", line)
