"""Accept lengths that others have published, printed beside ours and never mixed with them."""

from collections.abc import Mapping
from dataclasses import dataclass

from tabulate import tabulate

from ddtree.files import write_json

from .arms import Arms
from .summary import by_source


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


def write_beside(published: Published, run: Arms) -> str:
    """Writes published.json, and returns its table."""
    rows = []
    for (tree, block), theirs in published.lengths.items():
        outcome = run.outcomes([tree], block)[tree]
        ours = {name: totals.accept_length for name, totals in by_source(outcome.rows, 0).items()}
        for name in dict.fromkeys([*theirs, *ours]):
            lengths = {"measured": ours.get(name), "published": theirs.get(name)}
            rows.append(
                {"set": name, "tree": tree, "block": block, "our_budget": outcome.budget}
                | {f"{side}_length": length for side, length in lengths.items()}
                | {f"{side}_rate": length and (length - 1) / (block - 1) for side, length in lengths.items()}
            )
    write_json(run.folder / "published.json", {"format": 1, "source": published.source, "rows": rows})
    headers = {key: key.replace("_", "\n") for key in rows[0]}
    return (
        f"{tabulate(rows, headers, floatfmt='.3f', missingval='-')}\n"
        f"Measured: this run. Published: {published.source}.\nThe rate is (length - 1) / (block - 1)."
    )
