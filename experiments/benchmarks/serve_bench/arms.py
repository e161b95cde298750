"""What both benchmarks do with their arms: name them, run them in turn, and report them."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, TypeVar

from ddtree.analysis.report.tables import Table
from ddtree.errors import DDTreeError
from ddtree.experiments.harness.store import environment
from ddtree.files import write_json, write_text

from .server import hardware, vllm_version
from .settings import ArmsSection

FORMAT = 1
Result = TypeVar("Result")


@dataclass
class Runs(Generic[Result]):
    results: dict[tuple[str, int], list[Result]]  # one for each repeat, by arm and concurrency
    failures: dict[str, str] = field(default_factory=dict)  # the cause, by arm


def split_arm(arm: str, others: str) -> tuple[str, int]:
    """A name such as dflash-15. `others` are the names that the caller also takes."""
    if not (named := re.fullmatch(r"(\w+)-([1-9]\d*)", arm)):
        raise DDTreeError(f"unknown arm {arm!r}: use {others}, or METHOD-TOKENS such as dflash-15")
    return named[1], int(named[2])


def engine_flags(section: ArmsSection, defaults: Mapping[str, int], reserved: Sequence[str]) -> list[str]:
    """The user's arguments for vLLM, after the `defaults` that they don't set."""
    given = {word.partition("=")[0].replace("_", "-") for word in section.words}
    if taken := sorted(given.intersection(reserved)):
        raise DDTreeError(f"args may not hold {taken[0]}, which the benchmark sets")
    return [*(f"{flag}={value}" for flag, value in defaults.items() if flag not in given), *section.words]


def schedule(arms: Sequence[str], repeats: int) -> list[tuple[int, str]]:
    """Each repeat runs every arm, starting one further on, so that drift favours none."""
    return [(r, arms[(r + i) % len(arms)]) for r in range(repeats) for i in range(len(arms))]


def run_in_turn(
    arms: Sequence[str],
    section: ArmsSection,
    folder: Path,
    measure: Callable[[str, dict[int, Path]], None],
    read: Callable[[Path], Result],
) -> Runs[Result]:
    """`measure` gets an arm, and the files that it must still write by concurrency."""
    runs: Runs[Result] = Runs({(arm, level): [] for level in section.concurrency for arm in arms})
    for repeat, arm in schedule(arms, section.repeats):
        files = {level: folder / "results" / arm / f"{repeat}-{level}.json" for level in section.concurrency}
        missing = {level: file for level, file in files.items() if not file.exists()}
        if missing and arm not in runs.failures:
            print(f"repeat {repeat + 1} of {section.repeats}: {arm}")
            try:
                measure(arm, missing)
            except DDTreeError as error:  # such as MTP on a checkpoint without its weights
                runs.failures[arm] = str(error)
                print(f"{arm} failed: {error}")
        for level, file in files.items():
            if file.exists():
                runs.results[arm, level].append(read(file))
    return runs


def report(file: Path, rows: list[dict[str, Any]], failures: dict[str, str], url: str | None = None) -> None:
    """Write `file` and a CSV file beside it, and print the table. `url` is a server that ran elsewhere."""
    machine = f"not known for {url}; the client had {hardware()}" if url else hardware()
    versions = environment() | {"vllm": vllm_version()}
    about = {"hardware": machine, "versions": versions, "failures": failures}
    write_json(file, {"format": FORMAT, **about, "rows": rows})
    if not rows:
        raise DDTreeError(f"nothing was measured: {next(iter(failures.values()))}")
    table = Table(rows)
    write_text(file.with_suffix(".csv"), table.csv())
    print(f"\nMedians, with the lowest and highest run. Hardware: {machine}. vLLM {versions['vllm']}.")
    print(table.text(), *(f"{arm} failed: {cause}" for arm, cause in failures.items()), sep="\n")
    print(f"Results are in {file.parent}")
