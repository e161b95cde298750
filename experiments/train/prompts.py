"""The requests of a run: those that it learns from, and those that it is measured on."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ddtree.errors import DDTreeError
from ddtree.experiments.data import Request
from ddtree.experiments.record.mix import WeightedSource, conversations, mix_digest, mix_prompts

from .recorded import recorded_requests
from .settings import TrainSection, TrainSettings

HELD_OUT_SHARE = 0.2
MOST_HELD_OUT = 128


@dataclass(frozen=True)
class Prompts:
    requests: list[Request]  # of the sources or the recording
    held_out: list[int]  # places in `requests`
    trained: list[int]  # the other places
    tests: dict[str, list[Request]]  # by the file of `train.test_sources`

    @classmethod
    def read(cls, settings: TrainSettings) -> "Prompts":
        train = settings.train
        if train.recording is None:
            requests = mix_prompts(train, "train", settings)
        else:
            requests = recorded_requests(Path(train.recording).expanduser(), settings)
            if cut := sum(len(request.answer or ()) > train.max_tokens for request in requests):
                print(f"         {cut:,} answers are cut to train.max_tokens={train.max_tokens}")

        held_out = _hold_out(requests, train)
        trained = sorted(set(range(len(requests))) - set(held_out))
        learnt = [requests[place] for place in trained]
        tests = {path: _test_requests(path, learnt, settings) for path in train.test_sources}
        return cls(requests, held_out, trained, tests)

    @property
    def digest(self) -> str:
        return mix_digest([*self.requests, *(request for test in self.tests.values() for request in test)])


def _hold_out(requests: Sequence[Request], train: TrainSection) -> list[int]:
    """Whole conversations, since later turns quote earlier ones, and would flatter the gain."""
    if not train.held_out:
        return []
    groups = conversations(requests)
    count = (
        min(int(HELD_OUT_SHARE * len(groups)), MOST_HELD_OUT) if train.held_out == "auto" else train.held_out
    )
    if count >= len(groups):
        raise DDTreeError(
            f"train.held_out={count} leaves none of the {len(groups)} different prompts to learn"
        )
    if count:
        print(f"         {count:,} of the {len(groups):,} different prompts are held out")
    else:
        print(f"         {len(groups)} different prompts are too few to hold any out and measure on")
    return sorted(place for group in random.Random(train.seed).sample(groups, count) for place in group)


def _test_requests(path: str, learnt: Sequence[Request], settings: TrainSettings) -> list[Request]:
    train = settings.train
    mix = train.model_copy(
        update={"sources": [WeightedSource(path=path, weight=1)], "prompts": train.test_prompts}
    )
    # `data.answers=logged` is for the log. A test set's own answers are people's, not the target's.
    unanswered = settings.changed(data={"answers": "generated"})
    requests = mix_prompts(mix, "train", unanswered, key="test_sources")
    # The test's requests come first, so a higher place is one that is learnt from.
    groups = conversations([*requests, *learnt])
    unseen = sorted(place for group in groups if max(group) < len(requests) for place in group)
    if not unseen:
        raise DDTreeError(f"train.test_sources names {path}, but the run trains on all of those prompts")
    if seen := len(requests) - len(unseen):
        print(f"         {seen:,} of them are not measured on, since the run trains on them")
    return [requests[place] for place in unseen]
