"""From the prompts' counts to shares with intervals. docs/formats.md explains the fields."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from ..acceptance import given_shares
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
    gains: list[tuple[Size, Estimate]] = field(default_factory=list)  # of the usual sizes over this tree

    @property
    def drafted(self) -> list[Depth]:
        """The depths inside the drafter's block."""
        return [row for row in self.depths if row.recall]


class _Part(dict[str, np.ndarray]):
    """Some part of each prompt. By a field of `Counts`, it gives the total as [1 + DRAWS, ...]."""

    def __init__(self, bootstrap: Bootstrap, counts: Sequence[Counts | None]) -> None:
        self.counts = {index: each for index, each in enumerate(counts) if each}  # Not all have the part.
        self.bootstrap = bootstrap

    def __missing__(self, name: str) -> np.ndarray:
        values = {index: np.array(getattr(each, name)) for index, each in self.counts.items()}
        # Past the block, a prompt's counts end with its deepest round.
        shape = np.max([value.shape for value in values.values()], 0)
        padded = np.zeros((self.bootstrap.weights.shape[1], *shape))
        for index, value in values.items():
            padded[index, ...][tuple(map(slice, value.shape))] = value
        return self.setdefault(name, self.bootstrap.totals(padded))

    @property
    def reached(self) -> np.ndarray:
        """[1 + DRAWS, 1 + depths]: the rounds, and then those that accepted each depth."""
        return np.column_stack([self["rounds"], self["accepted"]])


def summarise(tallies: Sequence[Tally], window: int, conversations: Sequence[int] = ()) -> Diagnosis:
    """`window` is what `tally` was given."""
    bootstrap = Bootstrap(len(tallies), conversations)
    total = _Part(bootstrap, tallies)
    splits = _splits(bootstrap, tallies, window)
    widths = recall_widths(2 ** (len(tallies[0].recalled) - 1))
    ceilings = ratio(total["tokens"][:, None], total["ceiling_rounds"])
    past_window = context_names(window)[2:] if window else []
    return Diagnosis(
        **vars(_overview(total)),
        depths=[_depth(total, column, widths) for column in range(total["accepted"].shape[1])],
        stops=dict(zip(CAUSES, total["stops"][0].astype(int).tolist(), strict=True)),
        calibration=_calibration(total["bins"]),
        ceilings=dict(zip(["tree", *map(str, widths)], map(Estimate.of, ceilings.T), strict=True)),
        splits={kind: {x: _overview(part) for x, part in parts.items()} for kind, parts in splits.items()},
        past_window=_contrast(splits["context"], past_window),
        in_reasoning=_contrast(splits["phase"], ["reasoning"]),
        trend=FirstChoices(total["first_right"], total["first_tried"], bootstrap.units).trend(),
        priced_as=tallies[0].priced_as,
        gains=_gains(bootstrap, tallies),
    )


def _gains(bootstrap: Bootstrap, tallies: Sequence[Tally]) -> list[tuple[Size, Estimate]]:
    if not all(each.other_rounds for each in tallies):
        return []
    counts = np.array([[each.rounds, *dict(each.other_rounds).values()] for each in tallies])
    rounds = bootstrap.totals(counts)
    sizes = dict(tallies[0].other_rounds)
    return [(size, Estimate.of(rounds[:, 0] / rounds[:, column])) for column, size in enumerate(sizes, 1)]


def _splits(bootstrap: Bootstrap, tallies: Sequence[Tally], window: int) -> dict[str, dict[str, _Part]]:
    """The kinds that every prompt has. One that an earlier version counted has fewer."""
    splits = {}
    for kind in tallies[0].splits:
        if all(kind in each.splits for each in tallies):
            labels = list(dict.fromkeys(label for each in tallies for label in each.splits[kind]))
            if kind == "context":
                labels.sort(key=context_names(window).index)
            splits[kind] = {
                x: _Part(bootstrap, [each.splits[kind].get(x) for each in tallies]) for x in labels
            }
    return splits


def _overview(part: _Part) -> Overview:
    return Overview(
        prompts=len(part.counts),
        rounds=int(part["rounds"][0]),
        tokens=int(part["tokens"][0]),
        accept_length=Estimate.of(ratio(part["tokens"], part["rounds"])),
        first_choice=Estimate.share(*_first_choices([part])),
        by_depth=given_shares(part.reached),
    )


def _first_choices(parts: Sequence[_Part]) -> tuple[np.ndarray, np.ndarray]:
    """Those that were right and those that were tried, over all depths, each [1 + DRAWS]."""
    right = np.sum([part["first_right"].sum(1) for part in parts], 0)
    tried = np.sum([part["first_tried"].sum(1) for part in parts], 0)
    return right, tried


def _contrast(parts: dict[str, _Part], labels: Sequence[str]) -> Contrast | None:
    here = [part for label, part in parts.items() if label in labels]
    elsewhere = [part for label, part in parts.items() if label not in labels]
    if not (here and elsewhere):
        return None
    counts = [_first_choices(side) for side in (here, elsewhere)]
    depths = np.arange(here[0]["first_tried"].shape[1]) + 1
    runs = [(ratio(*side)[:, None] ** depths).sum(1) for side in counts]
    return Contrast(
        here=Estimate.share(*counts[0]),
        elsewhere=Estimate.share(*counts[1]),
        kept=Estimate.of(ratio(*runs)),
        rounds=min(int(sum(part["rounds"][0] for part in side)) for side in (here, elsewhere)),
    )


def _calibration(bins: np.ndarray) -> list[CalibrationBin]:
    """From the totals [1 + DRAWS, 3, BINS]."""
    return [
        CalibrationBin(int(count[0]), round(float(stated[0] / count[0]), 4), Estimate.share(right, count))
        for count, stated, right in bins.transpose(2, 1, 0)
        if count[0]
    ]


def _depth(total: _Part, column: int, widths: Sequence[int]) -> Depth:
    tried = total.reached[:, :-1]
    accepted = total["accepted"]

    def here(name: str) -> np.ndarray:
        return total[name][..., column]

    def fall(right: np.ndarray, tries: np.ndarray) -> Estimate:
        """The share right here, over the share at all depths before."""
        before = ratio(right[:, :column].sum(1), tries[:, :column].sum(1))
        return Estimate.of(ratio(ratio(right[:, column], tries[:, column]), before))

    # The rate is over all depths, since a tree is widest at the first and that rate would flatter the guide.
    overall_rate = accepted[0].sum() / tried[0].sum()
    row = Depth(
        depth=column + 1,
        tried=int(tried[0, column]),
        accepted=int(accepted[0, column]),
        given=Estimate.share(accepted[:, column], tried[:, column]),
        fall=fall(accepted, tried),
        reach=Estimate.share(accepted[:, column], total["rounds"]),
        constant=round(float(overall_rate ** (column + 1)), 4),
    )
    if column >= total["seen"].shape[1]:
        return row
    recalled = here("recalled").T
    return replace(
        row,
        first_tried=int(here("first_tried")[0]),
        seen=int(here("seen")[0]),
        ceiling=Estimate.share(here("ceiling_accepted"), total["ceiling_rounds"][:, 0]),
        offered=Estimate.share(here("offered"), tried[:, column]),
        lost=Estimate.of(ratio(total["lost"][:, column:].sum(1), total["tokens"])),
        first_choice=Estimate.share(here("first_right"), here("first_tried")),
        first_choice_fall=fall(total["first_right"], total["first_tried"]),
        stated=Estimate.of(ratio(here("stated"), here("seen"))),
        recall={str(k): Estimate.share(hits, here("seen")) for k, hits in zip(widths, recalled, strict=True)},
    )
