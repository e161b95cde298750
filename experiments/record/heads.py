"""What a new head takes from an earlier one, and where it is saved. Its mark of traffic decides both."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import count
from pathlib import Path

from ddtree.builders.adaptive import HEAD_FILE, AdaptiveHead
from ddtree.builders.adaptive.privacy import MIN_CONVERSATIONS
from ddtree.builders.adaptive.table import CountedText, NGramTable
from ddtree.errors import DDTreeError
from ddtree.experiments.harness.store import read_record
from ddtree.files import have_same_tensors
from ddtree.hub import SHIPPED


def read_earlier_head(name: str | None, vocab_size: int) -> AdaptiveHead | None:
    """`fit.earlier_head`. It has a table, and says whether that is from traffic."""
    if name is None:
        return None
    file = Path(name).expanduser()
    head = AdaptiveHead.load(file, vocab_size)
    table = head.sources.table
    if table is None:
        raise DDTreeError(f"fit.earlier_head names {name}, which has no table")
    if head.from_traffic is not None:
        return head

    # Earlier releases marked no head, and kept every conversation's words in its table.
    run = read_record(file.parent)
    fit, data = (run.settings.get(section) or {} if run else {} for section in ("fit", "data"))
    if fit.get("recording") or data.get("answers") == "logged":
        raise DDTreeError(
            f"{name} was fitted on traffic by an earlier release, so its table can give back one person's "
            "words; fit it again from that traffic"
        )
    if SHIPPED.resolve() in file.resolve().parents or (fit and not fit.get("earlier_head")):
        return replace(head, from_traffic=False)
    print(
        f"{name} doesn't say what it was fitted on, so it is taken for a head from traffic, and only its "
        f"rows that {MIN_CONVERSATIONS} texts had are added."
    )
    sources = replace(head.sources, table=table.had_by(MIN_CONVERSATIONS))
    return replace(head, sources=sources, from_traffic=True)


def count_table(
    texts: Iterable[CountedText],
    conversations: Sequence[int] | None,
    earlier: AdaptiveHead | None,
    vocab_size: int,
    contexts: int,
) -> NGramTable:
    """As `NGramTable.count`, with the earlier head's counts. It is rounded, as a scorer must see it."""
    table = NGramTable.count(texts, vocab_size, contexts, conversations).rounded()
    if conversations is not None:
        print(
            f"The table has {len(table.keys) - 1:,} rows: what at least {MIN_CONVERSATIONS} of "
            f"{len(set(conversations)):,} conversations wrote."
        )
    if earlier and earlier.sources.table:
        return table.pooled(earlier.sources.table, vocab_size, contexts).rounded()
    return table


def save_head(head: AdaptiveHead, folder: Path, drafter: Path | None = None) -> Path:
    """Save it beside a `drafter` folder that has no head, unless it is from traffic, or else in `folder`.

    No head is replaced, since a server may be using it.
    """
    if drafter and drafter.is_dir() and not (drafter / HEAD_FILE).exists() and not head.from_traffic:
        folder = drafter
    first = (folder / HEAD_FILE).absolute()
    later = (first.with_stem(f"{first.stem}-{number}") for number in count(2))
    taken = []
    file = first
    while file.exists():
        taken.append(file)
        file = next(later)
    head.save(file)
    if same := next((other for other in taken if have_same_tensors(other, file)), None):
        file.unlink()  # The same fit was run again.
        return same
    if taken:
        print(f"{first} is another head, and stays as it is.")
    return file
