"""Rows from Parquet, as pandas and `datasets` save it."""

import json
from collections.abc import Iterator
from itertools import count
from typing import IO, Any

import pyarrow
from pyarrow import parquet

from . import limits
from .fault import Fault

BATCH_ROWS = 16  # A batch is decoded before its size can be checked.


def parquet_rows(stream: IO[bytes], limit: int | None) -> Iterator[tuple[str, Any]]:
    """Each row, after its place in the file."""
    try:
        table = parquet.ParquetFile(stream)
        limits.check_row_count(table.metadata.num_rows, limit)
        groups = (table.metadata.row_group(index) for index in range(table.num_row_groups))
        limits.check_file_size(sum(group.total_byte_size for group in groups))
        numbers = count(1)
        size = 0
        for batch in table.iter_batches(BATCH_ROWS, use_threads=False):
            size += batch.nbytes  # The metadata counts a repeated value once.
            limits.check_file_size(size)
            for row, number in zip(batch.to_pylist(), numbers, strict=False):
                if any(value is not None for value in row.values()):
                    columns = {field.name: _restore(row[field.name], field.type) for field in batch.schema}
                    yield f"row {number}", columns
    except (pyarrow.ArrowException, json.JSONDecodeError, UnicodeDecodeError) as error:
        raise Fault(f"broken Parquet: {error}") from None


def _restore(value: Any, kind: pyarrow.DataType) -> Any:
    """A value as it was before it was saved.

    Parquet gives every object the keys of all the others, as nulls. `datasets` avoids that by saving JSON.
    """
    if value is None:
        return None
    if getattr(kind, "extension_name", None) == "arrow.json":
        return json.loads(value)
    if pyarrow.types.is_struct(kind):
        filled = (field for field in kind if value[field.name] is not None)
        return {field.name: _restore(value[field.name], field.type) for field in filled}
    if pyarrow.types.is_map(kind):
        return {str(key): _restore(item, kind.item_type) for key, item in value}
    if isinstance(value, list) and pyarrow.types.is_nested(kind):
        return [_restore(item, kind.value_type) for item in value]
    return value
