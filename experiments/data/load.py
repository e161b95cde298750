"""From the `data` settings to examples."""

import heapq
import random
import re
import warnings
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from ddtree.errors import DDTreeError
from ddtree.hub import SHIPPED

from . import limits
from .example import Example, RowReader
from .fault import Doubts, Fault, LeftOut
from .rows import read_rows
from .sets import SETS, set_rows
from .settings import DataSettings

SPLIT_NAME = re.compile(r"(test|train|val|valid|validation|dev|eval|data|questions?)(-\d+-of-\d+.*)?", re.I)


@dataclass(frozen=True)
class Source:
    """One file or set."""

    name: str  # results are split by it
    location: str  # errors name it
    data: DataSettings
    rows: Callable[[Doubts], Iterator[tuple[str, Any]]]


def load_examples(data: DataSettings) -> list[Example]:
    """The prompts that the settings name. `limit` and `shuffle` apply to each file or set."""
    examples = []
    unused_settings: set[str] = set()
    unread_keys: set[str] = set()
    for source in _sources(data):
        reader = RowReader(source.name, source.data, Doubts(source.location))
        examples += (sample := _sample(_examples(source, reader), data))
        reader.doubts.warn()
        if not sample:
            raise DDTreeError(f"{source.location} holds no prompts that can be used")
        unread_keys |= reader.unread_keys
        unused_settings |= reader.unused_settings
    unused = {"data.row_settings=true uses a row's own": unused_settings, "ddtree has no such": unread_keys}
    lists = {why: ", ".join(sorted(keys)) for why, keys in unused.items() if keys}
    if lists:
        causes = (f"the rows' {keys} are not used; {why} settings" for why, keys in lists.items())
        warnings.warn("; and ".join(causes), stacklevel=1)
    return examples


def _sources(data: DataSettings) -> list[Source]:
    if data.files or not data.set_names:
        files = data.files or [SHIPPED / "prompts.jsonl"]
        names = _source_names(files) if data.files else ["builtin"]
        return [
            Source(name, str(file), data, partial(read_rows, file, data))
            for name, file in zip(names, files, strict=True)
        ]
    if unknown := [name for name in data.set_names if name not in SETS]:
        raise DDTreeError(f"unknown data set {unknown[0]!r}; choose from {', '.join(SETS)}, or set data.path")
    if data.answers == "logged":
        raise DDTreeError("data.sets hold no answers of the target's; data.answers=logged needs data.path")
    return [_set_source(name, data) for name in data.set_names]


def _set_source(name: str, data: DataSettings) -> Source:
    with_field = data.model_copy(update={"field": SETS[name].field})
    return Source(name, name, with_field, lambda _: set_rows(name))


def _examples(source: Source, reader: RowReader) -> Iterator[Example]:
    """Faults get their file and place here."""
    try:
        for count, (line, row) in enumerate(source.rows(reader.doubts), 1):
            limits.check_row_count(count, source.data.limit)
            try:
                yield from reader.read(line, row)
            except LeftOut as cause:
                reader.doubts.add(line, f"the row is left out, since {cause}")
            except DDTreeError as error:
                raise DDTreeError(f"{source.location}, {line}: {error}") from None
    except Fault as fault:
        where = f", line {fault.line}" if fault.line else ""
        raise DDTreeError(f"{source.location}{where}: {fault}") from None
    except (OSError, EOFError, zlib.error) as error:
        raise DDTreeError(f"{source.location}: can't read it: {error}") from None


def _sample(examples: Iterator[Example], data: DataSettings) -> list[Example]:
    """With a seed, each example draws a lot and the lowest win, so a higher limit only adds to a sample."""
    if data.shuffle is None:
        return list(islice(examples, data.limit))
    draw = random.Random(data.shuffle).random  # Python keeps this sequence the same in every version.
    return heapq.nsmallest(data.limit or limits.MAX_ROWS + 1, examples, key=lambda _: draw())


def _source_names(files: list[Path]) -> list[str]:
    """A file's name, or its folder's if the name is only a split's. Both, where two would share one."""
    parts = [(file.absolute().parent.name, file.name.split(".")[0] or file.name) for file in files]
    names = [folder if folder and SPLIT_NAME.fullmatch(stem) else stem for folder, stem in parts]
    return [
        name if names.count(name) == 1 else "/".join(both) for name, both in zip(names, parts, strict=True)
    ]
