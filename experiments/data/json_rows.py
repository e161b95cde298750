"""The top-level values of a JSON file: one a line, one after another, or a single document."""

import json
import re
from collections.abc import Iterator
from typing import IO, Any

from . import limits
from .fault import Fault

# Files that were joined or edited by hand have commas and byte-order marks around their rows.
COMMA_AT_THE_END = re.compile(r",\s*\]\s*\Z")
VALUE_START = re.compile(r"[^\s,\ufeff]")


def json_values(text: IO[str]) -> Iterator[tuple[int, Any]]:
    """Each value, after the number of the line where it starts. JSON Lines are read a line at a time."""
    after_a_value = False
    for number, line in enumerate(iter(lambda: text.readline(limits.MAX_ROW_CHARS + 1), ""), 1):
        if after_a_value and len(line) > limits.MAX_ROW_CHARS:
            raise limits.too_long(number)
        try:
            values = list(_parse(line, number))
        except Fault:
            # The value may go on in the next lines. If it is broken, this finds the same fault.
            yield from _parse(COMMA_AT_THE_END.sub("]", line + text.read()), number)
            return
        after_a_value = after_a_value or bool(values)
        yield from values


def _parse(document: str, first_line: int) -> Iterator[tuple[int, Any]]:
    line = first_line
    start = end = 0
    while found := VALUE_START.search(document, end):
        line += document.count("\n", start, found.start())
        start = found.start()
        try:
            value, end = DECODER.raw_decode(document, start)
        except json.JSONDecodeError as error:
            fault_line = first_line + error.lineno - 1
            place = f"column {error.colno}" if fault_line == line else f"line {fault_line}"
            raise Fault(f"broken JSON: {error.msg.removesuffix(' at')} at {place}", line) from None
        except RecursionError:
            raise limits.too_deep(line) from None
        except ValueError as error:
            raise Fault(str(error), line) from None
        yield line, value


def _object_with_unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    content = dict(pairs)
    if len(content) < len(pairs):
        for key, value in pairs:
            if value != content[key]:
                raise ValueError(f"`{key}` appears twice, with different values")
    return content


DECODER = json.JSONDecoder(object_pairs_hook=_object_with_unique_keys)
