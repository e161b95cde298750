"""From the `data` settings to examples."""

import heapq
import random
import re
import warnings
import zlib
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from ddtree.errors import DDTreeError
from ddtree.hub import SHIPPED

from .dialects import read_dialect
from .envelopes import open_row
from .example import Example, RowReader
from .faults import MAX_ROWS, Doubts, Fault, LeftOut, check_row_count
from .files import read_rows
from .sets import SETS, set_rows
from .settings import DataSettings

SPLIT_NAME = re.compile(r"(test|train|val|valid|validation|dev|eval|data|questions?)(-\d+-of-\d+.*)?", re.I)


def load_examples(data: DataSettings) -> list[Example]:
    """The prompts that the settings name. `limit` and `shuffle` apply to each file or set."""
    examples = []
    unused_keys: dict[str, set[str]] = defaultdict(set)
    for name, file in _sources(data):
        settings = data if file else data.model_copy(update={"field": SETS[name].field})
        reader = RowReader(name, settings, Doubts(str(file or name)), unused_keys)
        examples += (sample := _sample(_examples(reader, file), data))
        reader.doubts.warn()
        if not sample:
            raise DDTreeError(f"{file or name} holds no prompts that can be used")
    named = {cause: ", ".join(sorted(keys)) for cause, keys in unused_keys.items() if keys}
    if causes := [f"the rows' {keys} are not used; {cause}" for cause, keys in named.items()]:
        warnings.warn("; and ".join(causes), stacklevel=1)
    return examples


def is_request_log(file: Path, data: DataSettings) -> bool:
    """Whether its first row is a request to a server. What is wrong with a file is said when it is loaded."""
    with warnings.catch_warnings(), suppress(DDTreeError, OSError, EOFError, zlib.error, StopIteration):
        warnings.simplefilter("ignore")
        _, row = next(read_rows(file, data.model_copy(update={"limit": 1}), Doubts(str(file))))
        entry = open_row(row, data.field)
        with suppress(LeftOut):  # Only requests are left out.
            return entry.is_request or read_dialect(entry, data).is_api
        return True
    return False


def _sources(data: DataSettings) -> list[tuple[str, Path | None]]:
    """Each file or set, after the name that results are split by."""
    if data.files:
        # A file that is only called after its split takes its folder's name, or both if two would share it.
        parts = [(file.absolute().parent.name, file.name.split(".")[0] or file.name) for file in data.files]
        names = [folder if folder and SPLIT_NAME.fullmatch(stem) else stem for folder, stem in parts]
        each = zip(names, parts, data.files, strict=True)
        return [(name if names.count(name) == 1 else "/".join(both), file) for name, both, file in each]
    if unknown := [name for name in data.set_names if name not in SETS]:
        raise DDTreeError(f"unknown data set {unknown[0]!r}; choose from {', '.join(SETS)}, or set data.path")
    if data.set_names and data.answers == "logged":
        raise DDTreeError("data.sets hold no answers of the target's; data.answers=logged needs data.path")
    return [(name, None) for name in data.set_names] or [("builtin", SHIPPED / "prompts.jsonl")]


def _examples(reader: RowReader, file: Path | None) -> Iterator[Example]:
    """Faults get their file and line here."""
    name = reader.doubts.name
    rows = read_rows(file, reader.data, reader.doubts) if file else set_rows(name)
    try:
        for count, (line, row) in enumerate(rows, 1):
            check_row_count(count, reader.data.limit)
            try:
                yield from reader.read(line, row)
            except LeftOut as cause:
                reader.doubts.add(line, f"the row is left out, since {cause}")
            except DDTreeError as error:
                raise DDTreeError(f"{name}, {line}: {error}") from None
    except Fault as fault:
        where = f", line {fault.line}" if fault.line else ""
        raise DDTreeError(f"{name}{where}: {fault}") from None
    except (OSError, EOFError, zlib.error) as error:
        raise DDTreeError(f"{name}: can't read it: {error}") from None


def _sample(examples: Iterator[Example], data: DataSettings) -> list[Example]:
    """With a seed, each example draws a lot and the lowest win, so a higher limit only adds to a sample."""
    if data.shuffle is None:
        return list(islice(examples, data.limit))
    draw = random.Random(data.shuffle).random  # Python keeps this sequence the same in every version.
    return heapq.nsmallest(data.limit or MAX_ROWS + 1, examples, key=lambda _: draw())
