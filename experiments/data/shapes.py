"""From a JSON file's top-level values to its rows: arrays, wrapping objects, and the layouts of pandas."""

from collections.abc import Iterator, Sequence
from itertools import chain, islice
from typing import Any

from . import limits
from .envelopes import ENVELOPES
from .fault import Doubts, Fault
from .keys import RENDERING, SAMPLING
from .row import CONVERSATIONS, PROMPT_FIELDS, TOKEN_IDS, WRAPPERS, Row, is_message, plain_key
from .settings import DataSettings

SHARED_FIELDS = ("system", "system_prompt", "instructions", "context", "tools", *SAMPLING, *RENDERING)


def json_rows(
    values: Iterator[tuple[int, Any]], data: DataSettings, doubts: Doubts
) -> Iterator[tuple[str, Any]]:
    """Each row, after its place in the file. Only a file's sole value can be a whole table."""
    field = data.field
    first_two = list(islice(values, 2))
    if not first_two:
        return
    line, first = first_two[0]
    is_alone = len(first_two) == 1
    if isinstance(first, list) and not _is_one_prompt(first):
        if not is_alone:
            raise Fault(
                'more follows the array; if each list is a row, write {"turns": [...]}', first_two[1][0]
            )
        limits.check_row_count(len(first), data.limit)
        for number, item in enumerate(first, 1):
            yield from _unwrap(f"item {number}", item, field, doubts)
        return
    if is_alone and isinstance(first, dict):
        if (records := _pandas_records(Row(first), field)) is not None:
            yield from ((f"row {number}", record) for number, record in enumerate(records, 1))
            return
        _refuse_row_or_wrapper(Row(first), field, line)
    for line, value in chain(first_two, values):
        yield from _unwrap(f"line {line}", value, field, doubts)


def _is_one_prompt(array: list[Any]) -> bool:
    """Token ids and messages are arrays too."""
    return bool(array) and (type(array[0]) is int or is_message(array[0]))


def _wanted(field: str | None) -> Sequence[str]:
    return [plain_key(field), plain_key(field).partition(".")[0]] if field else PROMPT_FIELDS


def _wrapped_lists(row: Row) -> list[str]:
    return [name for name in WRAPPERS if name in row.keys and isinstance(row.get(name), list)]


def _refuse_row_or_wrapper(row: Row, field: str | None, line: int) -> None:
    """A row's `data` or `examples` is often no prompt, but its `prompts` or `questions` surely are."""
    lists = [name for name in _wrapped_lists(row) if name in ("prompts", "questions") and row.get(name)]
    if not field and lists and row.has_prompt_field():
        both = f"both `{row.prompt_field()}` and a list of `{lists[0]}`"
        raise Fault(f"the file has {both}; choose one with data.field", line)


def _unwrap(place: str, value: Any, field: str | None, doubts: Doubts) -> Iterator[tuple[str, Any]]:
    if not isinstance(value, dict):
        yield place, value
        return
    row = Row(value)
    lists = _wrapped_lists(row)
    if field and _holds_rows(field, row.get(field)):
        wrapper = field
    elif len(lists) == 1 and row.keys.keys().isdisjoint(_wanted(field)):
        wrapper = lists[0]
    else:
        yield place, value
        return
    for name in row.filled((*SHARED_FIELDS, *PROMPT_FIELDS)):
        if name != plain_key(wrapper):
            doubts.add(place, f"`{name}` beside `{wrapper}` is left out; put it in each row")
    for number, item in enumerate(row.get(wrapper), 1):
        yield f"{place}, item {number} of `{wrapper}`", {field: item} if wrapper == field else item


def _holds_rows(field: str, value: Any) -> bool:
    """Whether data.field names a list of rows, and not one prompt's turns, messages or tokens."""
    if plain_key(field) in CONVERSATIONS or not isinstance(value, list) or not value or _is_one_prompt(value):
        return False
    return plain_key(field) in WRAPPERS or (isinstance(value[0], dict) and Row(value[0]).has_prompt_field())


def _pandas_records(table: Row, field: str | None) -> list[Any] | None:
    """The rows of a table that `to_json` or `to_dict` saved whole. None if it is not one."""
    names = table.values.get("columns")
    rows = table.values.get("data")
    if isinstance(names, list) and isinstance(rows, list) and all(isinstance(row, list) for row in rows):
        if any(len(row) != len(names) for row in rows):
            raise Fault(f"`columns` has {len(names)} names, and a row of `data` has another length")
        return [dict(zip(map(str, names), row, strict=True)) for row in rows]
    if not table.values or table.filled(ENVELOPES):
        return None
    if columns := [name for name in _wanted(field) if name in table.keys]:
        return None if "." in (field or "") else _rows_by_column(table, columns[0])
    return _rows_by_index(table.values, field)


def _rows_by_index(table: dict[str, Any], field: str | None) -> list[Any] | None:
    """From {"0": row, "1": row}. A single object under another name is not taken for a table."""
    rows = list(table.values())
    have_prompts = all(isinstance(row, dict) and Row(row).keys.keys() & _wanted(field) for row in rows)
    is_table = all(label.isdigit() for label in table) or (have_prompts and len(rows) > 1)
    return rows if is_table else None


def _rows_by_column(table: Row, prompt_column: str) -> list[Any] | None:
    """From {"prompt": {"0": "A"}, "id": {"0": 1}} or {"prompt": ["A"], "id": [1]}."""
    columns = list(table.values.values())
    if all(isinstance(column, dict) for column in columns):
        labels = columns[0].keys()
        is_index = len(columns) > 1 or all(label.isdigit() for label in labels)
        if is_index and all(column.keys() == labels for column in columns):
            return [{name: column[label] for name, column in table.values.items()} for label in labels]
    is_even = all(isinstance(column, list) and len(column) == len(columns[0]) for column in columns)
    if is_even and _is_column(prompt_column, table):
        return [dict(zip(table.values, row, strict=True)) for row in zip(*columns, strict=True)]
    return None


def _is_column(name: str, table: Row) -> bool:
    """Whether a list holds a prompt for each row, and not the turns, messages or tokens of one."""
    column = table.get(name)
    if not column or _is_one_prompt(column):
        return False
    if isinstance(column[0], list):
        return True
    return len(table.values) > 1 and name not in ("turns", *CONVERSATIONS, *TOKEN_IDS, *WRAPPERS)
