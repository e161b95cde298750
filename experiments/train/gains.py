"""The chain's accept length before and after training, as it is printed and saved."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ddtree.analysis.acceptance import AcceptCurve, Histogram, paired_gain
from ddtree.analysis.report.tables import Table
from ddtree.analysis.statistics import Estimate
from ddtree.files import write_stored

GAINS_FILE = "accept_length.json"
GAINS_FORMAT = 1
HELD_OUT = "held out"
FEWEST_PROMPTS = 5  # Resampling fewer gives an interval that is far too narrow.


@dataclass(frozen=True)
class TrainingGain:
    """On one set of prompts. A new drafter has only an `after`."""

    prompts: int
    before: AcceptCurve | None
    after: AcceptCurve
    gain: Estimate | None  # after over before, paired by prompt

    @classmethod
    def of(
        cls, after: Sequence[Histogram], before: Sequence[Histogram] | None = None, *, depth: int
    ) -> "TrainingGain":
        if before is None:
            return cls(len(after), None, AcceptCurve.of(after, depth), None)
        gain = paired_gain(after, before)
        return cls(len(after), AcceptCurve.of(before, depth), AcceptCurve.of(after, depth), gain)

    @property
    def verdict(self) -> str | None:
        if self.gain is None:
            return None
        if self.prompts < FEWEST_PROMPTS:
            return "too few prompts to tell"
        if self.gain.low > 1:
            return "better"
        return "worse" if self.gain.high < 1 else "not clearly better"


@dataclass(frozen=True)
class Gains:
    sets: dict[str, TrainingGain]  # by HELD_OUT, or by the file of `train.test_sources`


def report_gains(sets: Mapping[str, TrainingGain], folder: Path) -> None:
    write_stored(folder / GAINS_FILE, Gains(dict(sets)), GAINS_FORMAT)
    print(
        "\nThe chain's accept length on prompts that it never learnt from, with 95% intervals over prompts:"
    )
    print(Table([_row(name, gain) for name, gain in sets.items()]).text())
    name, first = next(iter(sets.items()))
    print(f"The share of rounds that are accepted to each depth ({name}):")
    print(Table(_depth_rows(first)).text())
    print(f"Saved {folder / GAINS_FILE}.")
    if HELD_OUT in sets and sets[HELD_OUT].verdict not in (None, "better"):
        print(
            "The new drafter isn't clearly better than train.init on the held-out prompts. "
            "Train on more of them, or at a lower train.learning_rate, before you serve it."
        )


def _row(name: str, gain: TrainingGain) -> dict[str, object]:
    row: dict[str, object] = {"set": name, "prompts": gain.prompts, "tokens": gain.after.tokens}
    if gain.before is None:
        return row | {"accept length": gain.after.accept_length_interval}
    return row | {
        "before": gain.before.accept_length_interval,
        "after": gain.after.accept_length_interval,
        "gain": gain.gain,
        "verdict": gain.verdict,
    }


def _depth_rows(gain: TrainingGain) -> list[dict[str, str]]:
    sides = {"before": gain.before, "after": gain.after}
    return [
        {"depth": name} | {str(depth): f"{share:.0%}" for depth, share in enumerate(side.survival, 1)}
        for name, side in sides.items()
        if side
    ]
