"""Rows from Parquet, as pandas and `datasets` save it."""

import json
from collections.abc import Iterator
from typing import IO, Any

import pyarrow
from pyarrow import parquet

from .faults import Fault, check_file_size, check_row_count

BATCH_ROWS = 16  # A batch is decoded before its size can be checked.


def parquet_rows(stream: IO[bytes], limit: int | None) -> Iterator[tuple[str, Any]]:
    """Each row, after its number."""
    read = size = 0
    try:
        table = parquet.ParquetFile(stream)
        check_row_count(table.metadata.num_rows, limit)
        check_file_size(sum(table.metadata.row_group(n).total_byte_size for n in range(table.num_row_groups)))
        for batch in table.iter_batches(BATCH_ROWS, use_threads=False):
            check_file_size(size := size + batch.nbytes)  # The metadata counts a repeated value once.
            for number, row in enumerate(batch.to_pylist(), read + 1):
                if any(value is not None for value in row.values()):
                    yield f"row {number}", {c.name: _restore(row[c.name], c.type) for c in batch.schema}
            read += len(batch)
    except (pyarrow.ArrowException, json.JSONDecodeError, UnicodeDecodeError) as error:
        raise Fault(f"broken Parquet: {error}") from None


def _restore(value: Any, kind: pyarrow.DataType) -> Any:
    """A value as it was saved. Parquet pads objects with nulls, which `datasets` avoids by saving JSON."""
    if value is None:
        return None
    if getattr(kind, "extension_name", None) == "arrow.json":
        return json.loads(value)
    if pyarrow.types.is_struct(kind):
        return {key.name: _restore(value[key.name], key.type) for key in kind if value[key.name] is not None}
    if pyarrow.types.is_map(kind):
        return {str(key): _restore(item, kind.item_type) for key, item in value}
    return [_restore(item, kind.value_type) for item in value] if pyarrow.types.is_nested(kind) else value
