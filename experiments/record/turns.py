"""A run's requests. A later turn follows answers that are decoded once, so that all arms share them."""

import json
import sys
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from pathlib import Path
from typing import Any

from ddtree.errors import DDTreeError
from ddtree.experiments.data import DataSettings, Encoder, Example, Request, load_examples
from ddtree.experiments.harness.redact import redact
from ddtree.files import read_stored, sha256_of, write_stored
from ddtree.prompts import load_tokenizer
from ddtree.sampling import SamplingParams

from .backend import Backend, text_config, with_seed

ANSWER_FORMAT = 1
SHOWN_PROMPTS = 3
SHOWN_CHARS = 80
# A warning names repeated prompts once they are this share of all, since they inflate every count.
MANY_REPEATS = 0.1


@dataclass(frozen=True)
class SavedAnswer:
    text: str


def make_encoder(target: str, data: DataSettings) -> Encoder:
    """It reads the checkpoint's config and tokenizer, and no weights."""
    config = text_config(target)
    if missing := {"vocab_size", "max_position_embeddings"} - config.keys():
        raise DDTreeError(f"the config.json of {target} has no {min(missing)}")
    sizes = config["vocab_size"], config["max_position_embeddings"]
    return Encoder(load_tokenizer(target), data.chat_template_kwargs, *sizes)


@dataclass(frozen=True)
class Workload:
    examples: list[Example]
    known: list[list[Request]]  # for each example, the turns that need no decoding: the logged, or the first
    encoder: Encoder

    @classmethod
    def read(cls, target: str, data: DataSettings) -> "Workload":
        """Read the prompts, check them against the checkpoint `target`, and print what was read."""
        examples = load_examples(data)
        encoder = make_encoder(target, data)
        workload = cls(examples, [encoder.requests(example) for example in examples], encoder)
        encoder.warn_of_rendered_text(examples)
        announce(workload.first, cut_turns=sum(example.cut_turns for example in examples))
        return workload

    @property
    def first(self) -> list[Request]:
        return [request for requests in self.known for request in requests]

    @property
    def digest(self) -> str:
        """It changes with anything in the rows that changes the results."""
        content = []
        for example, requests in zip(self.examples, self.known, strict=True):
            for request in requests:
                # Stored runs hold this digest, so a request adds only what it has.
                logged = request.content[1:] if request.sampling or request.answer else []
                shared = [request.shared] if request.shared else []
                content.append([request.new_ids, example.later_turns, *logged, *shared])
        return sha256_of(content)

    def with_later_turns(
        self, backend: Callable[[], Backend], params: SamplingParams, folder: Path
    ) -> list[Request]:
        """Each example's turns in order. The answers between them are kept in `folder`."""
        conversations = [list(requests) for requests in self.known]
        histories: list[Any] = [example.prompt for example in self.examples]
        for turn in range(1, 1 + max(len(example.later_turns) for example in self.examples)):
            going_on = [n for n, example in enumerate(self.examples) if len(example.later_turns) >= turn]
            files = {n: folder / f"{n:06d}-{turn}.json" for n in going_on}
            if unanswered := [n for n in going_on if not files[n].exists()]:
                print(f"answering turn {turn} of {len(unanswered)} conversations by plain decoding")
                asked = [conversations[n][-1] for n in unanswered]
                drawn = [with_seed(request.params(params)) for request in asked]
                for index, _, text in backend().continuations([request.ids for request in asked], drawn):
                    write_stored(files[unanswered[index]], SavedAnswer(text), ANSWER_FORMAT)
            for n in going_on:
                example, answer = self.examples[n], read_stored(files[n], SavedAnswer, ANSWER_FORMAT).text
                question = {"role": "user", "content": example.later_turns[turn - 1]}
                histories[n] = [*histories[n], {"role": "assistant", "content": answer}, question]
                origin = f"{example.origin}, turn {turn + 1}"
                (request,) = self.encoder.requests(replace(example, prompt=histories[n], origin=origin))
                key = f"{conversations[n][0].key}-{turn + 1}"
                conversations[n].append(replace(request, turn=turn + 1, key=key))
        return [request for conversation in conversations for request in conversation]


def resampling_units(requests: Sequence[Request]) -> list[int]:
    """For each request, from 0. Only the turns of a logged conversation share one."""
    return [begun - 1 for begun in accumulate(int(request.earlier is None) for request in requests)]


def announce(requests: Sequence[Request], cut_turns: int = 0) -> None:
    """Print how many prompts there are and how the first ones start, so that a misread file is seen."""
    sources = Counter(request.source for request in requests)
    names = [f"{name} ({number:,})" if len(sources) > 1 else name for name, number in sources.items()]
    summary = f"prompts: {len(requests):,} from {', '.join(names)}"
    if cut_turns:
        which = "earlier" if requests[0].answer else "later"
        summary += f"; data.turns leaves out {cut_turns:,} {which} turn{'s' * (cut_turns > 1)}"
    openings = [request for request in requests if request.earlier is None]
    starts = [f"         {_quoted(request.start)}" for request in openings[:SHOWN_PROMPTS]]
    if dialects := dict.fromkeys(request.dialect for request in requests if request.dialect):
        starts.append(f"dialect: {', '.join(dialects)}")
    # A prompt may hold characters that the terminal's encoding lacks.
    encoding = sys.stdout.encoding or "utf-8"
    print("\n".join([redact(summary), *starts]).encode(encoding, "backslashreplace").decode(encoding))
    _warn_of_repeats(openings)


def _warn_of_repeats(requests: Sequence[Request]) -> None:
    copies = Counter((tuple(request.ids), tuple(request.answer or ())) for request in requests)
    repeats = len(requests) - len(copies)
    if repeats >= max(2, MANY_REPEATS * len(requests)):
        (ids, _), most = copies.most_common(1)[0]
        start = next(request.start for request in requests if tuple(request.ids) == ids)
        warnings.warn(
            f"only {len(copies):,} of the {len(requests):,} prompts differ, and each copy is counted; "
            f"{most:,} are identical and start {_quoted(start)}",
            stacklevel=1,
        )


def _quoted(start: str) -> str:
    return json.dumps(redact(start)[:SHOWN_CHARS], ensure_ascii=False)
