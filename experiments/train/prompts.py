"""The texts of a run: the requests that it learns from and is measured on, and their answers."""

import random
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from ddtree.analysis.api import load_recording
from ddtree.errors import DDTreeError
from ddtree.experiments.data import Request
from ddtree.experiments.record.answers import SHARD_PROMPTS, answer_requests, collect_answers
from ddtree.experiments.record.backend import EngineBackend
from ddtree.experiments.record.mix import WeightedSource, conversations, mix_digest, mix_prompts
from ddtree.experiments.record.models import vocab_size
from ddtree.recordings.served import ServedRecording
from ddtree.space import disk_shortage, file_bytes
from ddtree.training.answers import Answer

from .settings import TrainSection, TrainSettings

HELD_OUT_SHARE = 0.2
MOST_HELD_OUT = 128
HELD_TOKENS = 65536  # in a shard, and in a batch that the target answers, unless one text has more


@dataclass(frozen=True)
class Prompts:
    requests: list[Request]  # of the sources or the recording
    held_out: list[int]  # indices into `requests`
    trained: list[int]  # the other indices
    tests: dict[str, list[Request]]  # by the file of `train.test_sources`

    @classmethod
    def read(cls, settings: TrainSettings) -> "Prompts":
        train = settings.train
        if train.recording is None:
            requests = mix_prompts(train, "train", settings)
        else:
            requests = _recorded_requests(Path(train.recording).expanduser(), settings)

        held_out = _hold_out(requests, train)
        trained = sorted(set(range(len(requests))) - set(held_out))
        learnt = [requests[index] for index in trained]
        tests = {path: _test_requests(path, learnt, settings) for path in train.test_sources}
        return cls(requests, held_out, trained, tests)

    @property
    def digest(self) -> str:
        return mix_digest([*self.requests, *(request for test in self.tests.values() for request in test)])


def _recorded_requests(folder: Path, settings: TrainSettings) -> list[Request]:
    """A random sample of a server's requests, each with its answer. None of their text is printed."""
    train = settings.train
    recording = load_recording(folder)
    if not isinstance(recording, ServedRecording):
        raise DDTreeError(f"{folder} is a sweep's; train.recording takes a server's")
    # One model may go by several names, so only another vocabulary is refused.
    served, target = recording.server.target, settings.target.path
    if recording.server.vocab_size != vocab_size(settings):
        raise DDTreeError(
            f"the recording is of {served}, whose vocabulary is not that of {target}; set target.path"
        )
    if Path(served).name != Path(target).name:
        warnings.warn(f"the recording is of {served}, and target.path is {target}", stacklevel=1)

    limit = train.max_prompt_tokens
    usable = [logged for logged in recording.requests if logged.opening.prompt_length <= limit]
    if not usable:
        raise DDTreeError(
            f"{folder} holds no prompt of at most {limit} tokens; raise train.max_prompt_tokens"
        )
    random.Random(train.seed).shuffle(usable)
    requests = []
    for logged in usable[: train.prompts]:
        tokens, length = logged.tokens().tolist(), logged.opening.prompt_length
        requests.append(Request("recording", tokens[:length], answer=tokens[length:]))
    print(f"prompts: {len(requests):,} of the {len(recording):,} requests in {folder}")
    if too_long := len(recording) - len(usable):
        print(f"         {too_long:,} are left out, being longer than train.max_prompt_tokens")
    if cut := sum(len(request.answer or ()) > train.max_tokens for request in requests):
        print(f"         {cut:,} answers are cut to train.max_tokens={train.max_tokens}")
    return requests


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
    return sorted(index for group in random.Random(train.seed).sample(groups, count) for index in group)


def _test_requests(path: str, learnt: Sequence[Request], settings: TrainSettings) -> list[Request]:
    train = settings.train
    mix = train.model_copy(
        update={"sources": [WeightedSource(path=path, weight=1)], "prompts": train.test_prompts}
    )
    # `data.answers=logged` is for the log. A test set's own answers are people's, not the target's.
    unanswered = settings.changed(data={"answers": "generated"})
    requests = mix_prompts(mix, "train", unanswered, key="test_sources")
    # The test's requests come first, so a higher index is one that is learnt from.
    groups = conversations([*requests, *learnt])
    unseen = sorted(index for group in groups if max(group) < len(requests) for index in group)
    if not unseen:
        raise DDTreeError(f"train.test_sources names {path}, but the run trains on all of those prompts")
    if seen := len(requests) - len(unseen):
        print(f"         {seen:,} of them are not measured on, since the run trains on them")
    return [requests[index] for index in unseen]


def collect(
    backend: EngineBackend, requests: Sequence[Request], train: TrainSection, folder: Path
) -> list[Answer]:
    """Each request's answer, after the last `train.context_tokens` of its prompt.

    The target reads each whole prompt, so its taps and predictions are exact. Memory doesn't grow with the
    answers' number or length.
    """
    context = train.context_tokens
    prompt_lengths = [len(request.ids[-(context or 0) :]) for request in requests]
    if context and (cut := sum(len(request.ids) > context for request in requests)):
        print(
            f"context: {cut:,} prompts are trained on by their last {context:,} tokens (train.context_tokens)"
        )
    given_lengths = [min(len(request.answer or ()), train.max_tokens) for request in requests]
    token_bytes = len(backend.scored_taps) * backend.target.hidden_size * torch.bfloat16.itemsize
    needed = (sum(prompt_lengths) + sum(given_lengths)) * token_bytes - file_bytes(folder, "*.safetensors")
    if shortage := disk_shortage(folder.parent, needed):
        raise DDTreeError(f"the target's taps need {shortage}; lower train.prompts or train.context_tokens")

    def answer(shard: Sequence[Request]) -> Iterator[Answer]:
        longest = max(len(request.ids) for request in shard) + train.max_tokens
        batched = replace(backend, batch_size=_held(longest, train.generation_batch))
        return (whole.ending(context) for whole in answer_requests(batched, shard, train.max_tokens))

    longest_kept = max(prompt_lengths) + (max(given_lengths) or train.max_tokens)
    shard_size = _held(longest_kept, SHARD_PROMPTS) if context else SHARD_PROMPTS
    return collect_answers(answer, requests, folder, shard_size)


def _held(length: int, most: int) -> int:
    """How many texts of this length to hold at once."""
    return min(max(HELD_TOKENS // length, 1), most)
