"""From the prompts' counts to shares with intervals. docs/formats.md explains the fields."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache

import numpy as np

from ..acceptance import AcceptCurve
from ..prices import Size
from ..statistics import Bootstrap, CountedShare, Estimate, ratio
from .tally import CAUSES, Counts, Tally, context_names, recall_widths
from .trend import FirstChoices, Trend


@dataclass(frozen=True)
class Overview:
    prompts: int
    rounds: int
    tokens: int
    accept_length: Estimate
    first_choice: Estimate  # how often it is right, given that the earlier ones were, over all depths
    by_depth: list[CountedShare]  # the tree's acceptance, given the depth before


@dataclass(frozen=True)
class Depth:
    depth: int
    tried: int
    accepted: int
    given: Estimate
    fall: Estimate
    reach: Estimate
    constant: float
    # The rest is of the drafter, and so is empty past the end of its block.
    first_tried: int = 0
    seen: int = 0
    ceiling: Estimate = field(default_factory=Estimate)
    offered: Estimate = field(default_factory=Estimate)
    lost: Estimate = field(default_factory=Estimate)
    first_choice: Estimate = field(default_factory=Estimate)
    first_choice_fall: Estimate = field(default_factory=Estimate)
    stated: Estimate = field(default_factory=Estimate)
    recall: dict[str, Estimate] = field(default_factory=dict)  # by width


@dataclass(frozen=True)
class CalibrationBin:
    count: int
    stated: float
    right: Estimate


@dataclass(frozen=True)
class Contrast:
    """The first choice in one part of the texts against the rest."""

    here: Estimate
    elsewhere: Estimate
    kept: Estimate  # the length of its runs here, over that elsewhere
    rounds: int  # of the smaller part


@dataclass(frozen=True)
class Diagnosis(Overview):
    depths: list[Depth]
    stops: dict[str, list[int]]  # by cause and depth
    calibration: list[CalibrationBin]
    ceilings: dict[str, Estimate]  # a perfect selector's accept length, by width
    splits: dict[str, dict[str, Overview]]  # by kind and label
    past_window: Contrast | None
    in_reasoning: Contrast | None
    trend: Trend | None = None  # Results of version 0.1.0 have none.
    priced_as: Size | None = None
    gains: list[tuple[Size, Estimate]] = field(
        default_factory=list
    )  # the usual sizes' accept length over this

    @property
    def drafted(self) -> list[Depth]:
        """The depths inside the drafter's block."""
        return [row for row in self.depths if row.recall]

    @property
    def acceptance(self) -> AcceptCurve:
        """The tree's, in the form that is drawn beside other trees'."""
        return AcceptCurve(
            rounds=self.rounds,
            tokens=self.tokens,
            accept_length=self.tokens / self.rounds,
            survival=[row.reach.value for row in self.depths],
            accept_length_interval=self.accept_length,
            survival_intervals=[row.reach for row in self.depths],
            given=self.by_depth,
        )


class _Part:
    """Some part of each prompt, or None where a prompt has no such part."""

    def __init__(self, bootstrap: Bootstrap, counts: Sequence[Counts | None]) -> None:
        self.prompts = sum(own is not None for own in counts)
        self._bootstrap = bootstrap
        self._counts = counts
        self.total: Callable[[str], np.ndarray] = cache(self._total)

    def _total(self, name: str) -> np.ndarray:
        """A field of the counts, summed over the prompts as [1 + DRAWS, ...]."""
        nothing = np.zeros_like(next(getattr(own, name) for own in self._counts if own))
        values = [getattr(own, name) if own else nothing for own in self._counts]
        return self._bootstrap.totals(np.array(values))


def summarise(tallies: Sequence[Tally], window: int, conversations: Sequence[int] = ()) -> Diagnosis:
    """`window` is what `tally` was given."""
    bootstrap = Bootstrap(len(tallies), conversations)
    whole = _Part(bootstrap, tallies)
    total = whole.total
    splits = _splits(bootstrap, tallies, window)
    widths = recall_widths(2 ** (len(tallies[0].recalled) - 1))
    ceilings = ratio(total("tokens")[:, None], total("ceiling_rounds"))
    past_window = context_names(window)[2:] if window else []
    return Diagnosis(
        **vars(_overview(whole)),
        depths=[_depth(whole, place, widths) for place in range(len(tallies[0].tried))],
        stops=dict(zip(CAUSES, total("stops")[0].astype(int).tolist(), strict=True)),
        calibration=_calibration(total("bins")),
        ceilings={str(name): Estimate.of(ceilings[:, place]) for place, name in enumerate(["tree", *widths])},
        splits={kind: {x: _overview(part) for x, part in parts.items()} for kind, parts in splits.items()},
        past_window=_contrast(splits["context"], past_window),
        in_reasoning=_contrast(splits["phase"], ["reasoning"]),
        trend=FirstChoices(total("first_right"), total("first_tried"), len(tallies)).trend(),
        priced_as=tallies[0].priced_as,
        gains=_gains(bootstrap, tallies),
    )


def _gains(bootstrap: Bootstrap, tallies: Sequence[Tally]) -> list[tuple[Size, Estimate]]:
    if not all(each.other_rounds for each in tallies):
        return []
    rounds = bootstrap.totals(
        np.array([[each.rounds, *dict(each.other_rounds).values()] for each in tallies])
    )
    sizes = dict(tallies[0].other_rounds)
    return [(size, Estimate.of(rounds[:, 0] / rounds[:, column])) for column, size in enumerate(sizes, 1)]


def _splits(bootstrap: Bootstrap, tallies: Sequence[Tally], window: int) -> dict[str, dict[str, _Part]]:
    """The kinds that every prompt has. One that an earlier version counted has fewer."""
    splits = {}
    for kind in tallies[0].splits:
        if all(kind in own.splits for own in tallies):
            labels = list(dict.fromkeys(label for own in tallies for label in own.splits[kind]))
            if kind == "context":
                labels.sort(key=context_names(window).index)
            splits[kind] = {x: _Part(bootstrap, [own.splits[kind].get(x) for own in tallies]) for x in labels}
    return splits


def _overview(part: _Part) -> Overview:
    accepted = part.total("accepted").T
    tried = part.total("tried").T
    return Overview(
        prompts=part.prompts,
        rounds=int(part.total("rounds")[0]),
        tokens=int(part.total("tokens")[0]),
        accept_length=Estimate.of(ratio(part.total("tokens"), part.total("rounds"))),
        first_choice=Estimate.share(*_first_choices([part])),
        by_depth=[
            CountedShare.from_share(Estimate.share(hits, tries), tries[0])
            for hits, tries in zip(accepted, tried, strict=True)
        ],
    )


def _first_choices(parts: Sequence[_Part]) -> tuple[np.ndarray, np.ndarray]:
    """Those that were right and those that were tried, over all depths, each [1 + DRAWS]."""
    right = np.sum([part.total("first_right").sum(1) for part in parts], 0)
    tried = np.sum([part.total("first_tried").sum(1) for part in parts], 0)
    return right, tried


def _contrast(parts: dict[str, _Part], labels: Sequence[str]) -> Contrast | None:
    here = [part for label, part in parts.items() if label in labels]
    elsewhere = [part for label, part in parts.items() if label not in labels]
    if not (here and elsewhere):
        return None
    counts = [_first_choices(side) for side in (here, elsewhere)]
    depths = np.arange(here[0].total("first_tried").shape[1]) + 1
    runs = [(ratio(*side)[:, None] ** depths).sum(1) for side in counts]
    return Contrast(
        here=Estimate.share(*counts[0]),
        elsewhere=Estimate.share(*counts[1]),
        kept=Estimate.of(ratio(*runs)),
        rounds=min(int(sum(part.total("rounds")[0] for part in side)) for side in (here, elsewhere)),
    )


def _calibration(bins: np.ndarray) -> list[CalibrationBin]:
    """From the totals [1 + DRAWS, 3, BINS]."""
    return [
        CalibrationBin(int(count[0]), round(float(stated[0] / count[0]), 4), Estimate.share(right, count))
        for count, stated, right in bins.transpose(2, 1, 0)
        if count[0]
    ]


def _depth(whole: _Part, place: int, widths: Sequence[int]) -> Depth:
    total = whole.total

    def here(name: str) -> np.ndarray:
        return total(name)[..., place]

    def fall(right: str, tried: str) -> Estimate:
        """The share right here, over the share at all depths before."""
        before = ratio(total(right)[:, :place].sum(1), total(tried)[:, :place].sum(1))
        return Estimate.of(ratio(ratio(here(right), here(tried)), before))

    # The rate is over all depths, since a tree is widest at the first and that rate would flatter the guide.
    overall_rate = total("accepted")[0].sum() / max(total("tried")[0].sum(), 1)
    row = Depth(
        depth=place + 1,
        tried=int(here("tried")[0]),
        accepted=int(here("accepted")[0]),
        given=Estimate.share(here("accepted"), here("tried")),
        fall=fall("accepted", "tried"),
        reach=Estimate.share(here("accepted"), total("rounds")),
        constant=round(float(overall_rate ** (place + 1)), 4),
    )
    if place >= total("seen").shape[1]:
        return row
    recalled = here("recalled").T
    return replace(
        row,
        first_tried=int(here("first_tried")[0]),
        seen=int(here("seen")[0]),
        ceiling=Estimate.share(here("ceiling_accepted"), total("ceiling_rounds")[:, 0]),
        offered=Estimate.share(here("offered"), here("tried")),
        lost=Estimate.of(ratio(total("lost")[:, place:].sum(1), total("tokens"))),
        first_choice=Estimate.share(here("first_right"), here("first_tried")),
        first_choice_fall=fall("first_right", "first_tried"),
        stated=Estimate.of(ratio(here("stated"), here("seen"))),
        recall={str(k): Estimate.share(hits, here("seen")) for k, hits in zip(widths, recalled, strict=True)},
    )
