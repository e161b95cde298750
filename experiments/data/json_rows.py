"""Rows from JSON: one a line, in an array, in a wrapping object, or in a layout of pandas."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any

from .envelopes import ENVELOPES
from .faults import TOO_DEEP, Doubts, Fault, check_row_count, check_row_length
from .keys import RENDERING, SAMPLING
from .row import CONVERSATIONS, PROMPT_FIELDS, TOKEN_IDS, WRAPPERS, Row, is_message, plain_key
from .settings import DataSettings

# Files that were joined or edited by hand have commas and byte-order marks around their rows.
COMMA_AT_THE_END = re.compile(r",\s*\]\s*\Z")
VALUE_START = re.compile(r"[^\s,\ufeff]")
SHARED_FIELDS = ("system", "system_prompt", "instructions", "context", "tools", *SAMPLING, *RENDERING)


def json_rows(lines: Iterator[str], data: DataSettings, doubts: Doubts) -> Iterator[tuple[str, Any]]:
    """Each row, after where it is in the file. Only a file's sole value can be a whole table."""
    values = _values(lines)
    first_two = list(islice(values, 2))
    rows = ((f"line {line}", value) for line, value in chain(first_two, values))
    match first_two:
        case [(_, list(array)), (line, _)] if not _is_one_prompt(array):
            raise Fault('more follows the array; if each list is a row, write {"turns": [...]}', line)
        case [(_, list(array))] if not _is_one_prompt(array):
            check_row_count(len(array), data.limit)
            rows = ((f"item {number}", item) for number, item in enumerate(array, 1))
        case [(_, dict(table))] if (records := _records(Row(table), data.field)) is not None:
            rows = ((f"row {number}", record) for number, record in enumerate(records, 1))
    for where, value in rows:
        yield from _unwrapped(where, value, data.field, doubts)


def _values(lines: Iterator[str]) -> Iterator[tuple[int, Any]]:
    """Each top-level value, after the line where it starts. JSON Lines are read a line at a time."""
    values: list[tuple[int, Any]] = []
    for number, line in enumerate(lines, 1):
        if values:  # Only the first can be a whole document.
            check_row_length(len(line), number)
        try:
            values = list(_parse(line, number))
        except Fault:  # The value may go on in the next lines. If it is broken, this finds the same fault.
            yield from _parse(COMMA_AT_THE_END.sub("]", line + "".join(lines)), number)
            return
        yield from values


def _parse(document: str, first_line: int) -> Iterator[tuple[int, Any]]:
    line, start, end = first_line, 0, 0
    while match := VALUE_START.search(document, end):
        line += document.count("\n", start, match.start())
        start = match.start()
        try:
            value, end = DECODER.raw_decode(document, start)
        except json.JSONDecodeError as error:
            fault_line = first_line + error.lineno - 1
            where = f"column {error.colno}" if fault_line == line else f"line {fault_line}"
            raise Fault(f"broken JSON: {error.msg.removesuffix(' at')} at {where}", line) from None
        except (RecursionError, ValueError) as error:
            raise Fault(str(error) if isinstance(error, ValueError) else TOO_DEEP, line) from None
        yield line, value


def _with_unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    content = dict(pairs)
    for key, value in pairs if len(content) < len(pairs) else ():
        if value != content[key]:
            raise ValueError(f"`{key}` appears twice, with different values")
    return content


DECODER = json.JSONDecoder(object_pairs_hook=_with_unique_keys)


def _is_one_prompt(array: list[Any]) -> bool:
    """Token ids and messages are arrays too."""
    return bool(array) and (type(array[0]) is int or is_message(array[0]))


def _wanted(field: str | None) -> Sequence[str]:
    return [plain_key(field), plain_key(field).partition(".")[0]] if field else PROMPT_FIELDS


def _unwrapped(where: str, value: Any, field: str | None, doubts: Doubts) -> Iterable[tuple[str, Any]]:
    """The rows in an object such as {"data": [...]}, or else the value itself."""
    row = Row(value if isinstance(value, dict) else {})
    lists = [name for name in WRAPPERS if name in row.keys and isinstance(row.get(name), list)]
    if field and _holds_rows(field, row.get(field)):
        wrapper, items = field, [{field: item} for item in row.get(field)]
    elif len(lists) == 1 and row.keys.keys().isdisjoint(_wanted(field)):
        wrapper, items = lists[0], row.get(lists[0])
    else:
        return [(where, value)]
    for name in row.filled((*SHARED_FIELDS, *PROMPT_FIELDS)):
        if name != plain_key(wrapper):
            doubts.add(where, f"`{name}` beside `{wrapper}` is left out; put it in each row")
    return ((f"{where}, item {number} of `{wrapper}`", item) for number, item in enumerate(items, 1))


def _holds_rows(field: str, value: Any) -> bool:
    """Whether data.field names a list of rows, and not one prompt's turns, messages or tokens."""
    if plain_key(field) in CONVERSATIONS or not isinstance(value, list) or not value or _is_one_prompt(value):
        return False
    return plain_key(field) in WRAPPERS or (isinstance(value[0], dict) and Row(value[0]).has_prompt_field())


def _records(table: Row, field: str | None) -> list[Any] | None:
    """The rows of a table that pandas saved whole, or of columns as lists. None if it is not one."""
    parts = list(table.values.values())
    column = next((name for name in _wanted(field) if name in table.keys), None)
    match table.values:
        case {"columns": list(names), "data": list(rows)} if all(isinstance(row, list) for row in rows):
            if any(len(row) != len(names) for row in rows):
                raise Fault(f"`columns` has {len(names)} names, and a row of `data` has another length")
            return [dict(zip(map(str, names), row, strict=True)) for row in rows]
    if not parts or table.filled(ENVELOPES) or (column and "." in (field or "")):
        return None
    if column is None:  # {"0": row, "1": row}. A single object under another name is no table.
        have_prompts = all(isinstance(row, dict) and Row(row).keys.keys() & _wanted(field) for row in parts)
        return parts if all(map(str.isdigit, table.values)) or (have_prompts and len(parts) > 1) else None
    if all(isinstance(part, dict) and part.keys() == parts[0].keys() for part in parts):
        records = [{name: part[label] for name, part in table.values.items()} for label in parts[0]]
        return records if len(parts) > 1 or all(map(str.isdigit, parts[0])) else None
    if all(isinstance(part, list) and len(part) == len(parts[0]) for part in parts):
        cells = table.get(column)
        is_column = len(parts) > 1 and column not in ("turns", *CONVERSATIONS, *TOKEN_IDS, *WRAPPERS)
        if cells and not _is_one_prompt(cells) and (is_column or isinstance(cells[0], list)):
            return [dict(zip(table.values, row, strict=True)) for row in zip(*parts, strict=True)]
    # A row's `data` or `examples` is often no prompt, but its `prompts` or `questions` surely are.
    for name in () if field else table.filled(("prompts", "questions")):
        if isinstance(table.get(name), list):
            raise Fault(f"the file has both `{column}` and a list of `{name}`; choose one with data.field", 1)
    return None
