"""The chain's accept length before and after training, on answers that it never learnt from."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from tqdm import tqdm

from ddtree.analysis.acceptance import AcceptCurve, Histogram, histogram, paired_gain
from ddtree.analysis.replay import replay
from ddtree.analysis.report.tables import Table
from ddtree.analysis.statistics import Estimate
from ddtree.builders import TreeSpec
from ddtree.drafters.block import BlockDrafter
from ddtree.drafters.recording import Turn, candidates_by_turn
from ddtree.experiments.data import Request
from ddtree.experiments.record.mix import conversations
from ddtree.files import write_stored
from ddtree.recordings import Trace
from ddtree.target import Target
from ddtree.training.answers import Answer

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


@torch.inference_mode()
def chain_histograms(
    target: Target, drafter: BlockDrafter, requests: Sequence[Request], answers: Sequence[Answer]
) -> list[Histogram]:
    """The rounds of each conversation, as live decoding would run them after the whole of each prompt."""
    chain = TreeSpec("chain").builder(drafter.depth(drafter.block_size))

    def emitted(prompt: list[int], answer: Answer) -> list[int]:
        tokens = torch.tensor(prompt + answer.tokens[answer.first_anchor + 1 :].tolist())
        turn = Turn(tokens[:-1], len(prompt) - 1, {drafter.block_size: 1})
        (lattices,) = candidates_by_turn(target, drafter, [turn])
        trace = Trace("", tokens, len(prompt), seed=0, temperature=0.0, lattice=lattices[drafter.block_size])
        return list(replay(trace, [chain])[0].emitted)

    return [
        histogram([length for index in group for length in emitted(requests[index].ids, answers[index])])
        for group in tqdm(conversations(requests), desc="measuring", unit="prompt")
    ]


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
