"""How the readers refuse a file, and how they warn of one."""

import warnings
from collections import Counter

from ddtree.errors import DDTreeError


class Fault(DDTreeError):
    """What is wrong with a file or a row. `load` adds the file's name, and the row's place if it has none."""

    def __init__(self, cause: str, line: int | None = None) -> None:
        super().__init__(cause)
        self.line = line


class LeftOut(Exception):
    """Why a sound row can't be used. The run goes on without it, and a warning names it."""


class Doubts:
    """What may be wrong with one file. Each cause becomes one warning, however many rows have it."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._first_places: dict[str, str] = {}
        self._counts: Counter[str] = Counter()

    def add(self, place: str, cause: str) -> None:
        self._first_places.setdefault(cause, place)
        self._counts[cause] += 1

    def warn(self) -> None:
        for cause, place in self._first_places.items():
            others = self._counts[cause] - 1
            more = f" and {others:,} more" if others else ""
            warnings.warn(f"{self.name}, {place}{more}: {cause}", stacklevel=1)
