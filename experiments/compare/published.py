"""Accept lengths that others have published, printed beside ours and never mixed with them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from tabulate import tabulate

from ddtree.errors import DDTreeError

PUBLISHED_FORMAT = 1


@dataclass(frozen=True)
class Published:
    source: str  # who published them, and under which conditions
    lengths: Mapping[tuple[str, int], Mapping[str, float]]  # by tree and block size, then by data set


_CARD_SETS = ("gsm8k", "math500", "aime25", "humaneval", "mbpp", "mtbench")
_PAPER_SETS = ("gsm8k", "math500", "humaneval", "mtbench")
PUBLISHED = {
    "qwen35_2b": Published(
        "the model card of taobao-mnn/Qwen3.5-2B-Dflash, for Qwen/Qwen3.5-2B, greedy, 2,048 tokens",
        {
            ("chain", 8): dict(zip(_CARD_SETS, (4.707, 5.152, 4.956, 4.609, 4.507, 2.861), strict=True)),
            ("chain", 16): dict(zip(_CARD_SETS, (5.574, 6.383, 5.932, 5.415, 5.301, 3.185), strict=True)),
        },
    ),
    "qwen3_8b": Published(
        "the DDTree paper (arXiv 2604.12989), for Qwen/Qwen3-8B with z-lab/Qwen3-8B-DFlash-b16, greedy, "
        "its tree at its best budget. On math500 that is 512, and at 256 it gets 10.43",
        {
            ("chain", 16): dict(zip(_PAPER_SETS, (6.57, 7.79, 6.61, 4.28), strict=True)),
            ("ddtree", 16): dict(zip(_PAPER_SETS, (9.54, 10.73, 9.67, 6.58), strict=True)),
        },
    ),
}


def find_published(name: str | None) -> Published | None:
    if name is not None and name not in PUBLISHED:
        raise DDTreeError(f"unknown published figures {name!r}; choose from {', '.join(PUBLISHED)}, or null")
    return None if name is None else PUBLISHED[name]


@dataclass(frozen=True)
class ComparedRow:
    set: str
    tree: str
    block: int
    our_budget: int
    measured_length: float | None
    published_length: float | None
    measured_rate: float | None
    published_rate: float | None


@dataclass(frozen=True)
class Comparison:
    source: str
    rows: list[ComparedRow]


def beside_published(
    published: Published, measure: Callable[[str, int], tuple[int, Mapping[str, float]]]
) -> Comparison:
    """`measure(tree, block size)` gives the budget that it ran with, and its accept length by data set."""
    rows = []
    for (tree, block), theirs in published.lengths.items():
        budget, ours = measure(tree, block)
        for name in dict.fromkeys([*theirs, *ours]):
            lengths = ours.get(name), theirs.get(name)
            rates = _rate(lengths[0], block), _rate(lengths[1], block)
            rows.append(ComparedRow(name, tree, block, budget, *lengths, *rates))
    return Comparison(published.source, rows)


def _rate(length: float | None, block: int) -> float | None:
    return None if length is None else (length - 1) / (block - 1)


def published_table(comparison: Comparison) -> str:
    rows = [vars(row) for row in comparison.rows]
    headers = {key: key.replace("_", "\n") for key in rows[0]}
    return (
        f"{tabulate(rows, headers, floatfmt='.3f', missingval='-')}\n"
        f"Measured: this run. Published: {comparison.source}.\n"
        "The rate is (length - 1) / (block - 1)."
    )
