"""Rows from JSON text, as a stream: one a line, one after another, or in an array."""

import json
import re
from collections.abc import Iterator
from typing import IO, Any

from . import limits
from .fault import Fault
from .messages import is_message
from .text import too_long

GAP = re.compile(r"[\s,\ufeff]*")


def json_rows(text: IO[str]) -> Iterator[tuple[int, Any]]:
    """Each row, after the number of the line where it starts."""
    cursor = _Cursor(text)
    if cursor.peek() != "[" or cursor.array_is_a_row():
        while cursor.peek():
            yield cursor.line, cursor.value()
        return
    cursor.move(cursor.at + 1)
    while (char := cursor.peek()) != "]":
        if not char:
            raise Fault("the file ends before its array is closed", cursor.line)
        yield cursor.line, cursor.value()
    cursor.move(cursor.at + 1)
    if cursor.peek():
        raise Fault('more follows the array; if each list is a row, write {"turns": [...]}', cursor.line)


class _Cursor:
    """A window on the text that always holds a whole row, so `json` can parse it in place."""

    def __init__(self, text: IO[str]) -> None:
        self.text, self.window, self.at, self.line, self.ended = text, "", 0, 1, False
        self.decoder = json.JSONDecoder(object_pairs_hook=_unique)

    def move(self, to: int) -> None:
        self.line += self.window.count("\n", self.at, to)
        self.at = to

    def peek(self) -> str:
        """The first character of what comes next, or "" at the end."""
        while True:
            self.move(self._skip_gap(self.at))
            if self.ended or len(self.window) - self.at > limits.MAX_ROW_CHARS:
                return self.window[self.at : self.at + 1]
            more = self.text.read(limits.MAX_ROW_CHARS)
            self.window, self.at, self.ended = self.window[self.at :] + more, 0, not more

    def array_is_a_row(self) -> bool:
        """Token ids and messages are arrays too."""
        start = self._skip_gap(self.at + 1)
        if self.window[start : start + 1] in ("]", ""):
            return False
        first, _ = self._parse(start)
        return type(first) is int or is_message(first)

    def value(self) -> Any:
        value, end = self._parse(self.at)
        self.move(end)
        return value

    def _skip_gap(self, start: int) -> int:
        return gap.end() if (gap := GAP.match(self.window, start)) else start

    def _parse(self, start: int) -> tuple[Any, int]:
        line = self.line + self.window.count("\n", self.at, start)
        try:
            value, end = self.decoder.raw_decode(self.window, start)
        except json.JSONDecodeError as error:
            reached = len(self.window) if error.msg.startswith("Unterminated") else error.pos
            if reached - start > limits.MAX_ROW_CHARS:
                raise too_long(line) from None
            found = line + self.window.count("\n", start, error.pos)
            place = f"column {error.colno}" if found == line else f"line {found}"
            raise Fault(f"broken JSON: {error.msg.removesuffix(' at')} at {place}", line) from None
        except RecursionError:
            raise Fault(f"the row nests deeper than the limit of {limits.MAX_NESTING}", line) from None
        except ValueError as error:
            raise Fault(str(error), line) from None
        if end - start > limits.MAX_ROW_CHARS:
            raise too_long(line)
        return value, end


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    content = dict(pairs)
    if len(content) < len(pairs):
        for key, value in pairs:
            if value != content[key]:
                raise ValueError(f"`{key}` appears twice, with different values")
    return content
