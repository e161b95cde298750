"""From examples to requests. A later turn follows answers that are decoded once, so all arms share them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import count
from pathlib import Path
from typing import Any

from omegaconf import DictConfig

from ddtree.engine import Engine
from ddtree.engine.preflight import read_target
from ddtree.errors import DDTreeError
from ddtree.experiments.data import Example
from ddtree.files import check_format, write_json
from ddtree.hub import read_json
from ddtree.prompts import check_ids, encode, load_tokenizer
from ddtree.sampling import SamplingParams

ANSWER_FORMAT = 1


@dataclass(frozen=True)
class Request:
    source: str  # the data set's name
    ids: list[int]
    turn: int = 1
    sampling: Mapping[str, Any] = field(default_factory=dict)  # the row's own, with data.row_settings
    answer: list[int] | None = None  # the logged answer's tokens, with data.answers=logged
    fields: Mapping[str, str] = field(default_factory=dict)  # the row's short values, to split results by

    def params(self, run: SamplingParams) -> SamplingParams:
        """The run's settings, with the row's own in their place."""
        return replace(run, **self.sampling) if self.sampling else run


@dataclass(frozen=True)
class Encoder:
    """Makes token ids and checks them against the target, before its weights are fetched."""

    tokenizer: Any
    template_kwargs: dict[str, Any]
    vocab_size: int
    max_length: int

    @classmethod
    def load(cls, cfg: DictConfig) -> "Encoder":
        _, raw = read_target(cfg.target.path)
        text = raw.get("text_config") or raw
        if missing := {"vocab_size", "max_position_embeddings"} - text.keys():
            raise DDTreeError(f"the config.json of {cfg.target.path} has no {min(missing)}")
        kwargs = dict(cfg.data.chat_template_kwargs)
        return cls(
            load_tokenizer(cfg.target.path), kwargs, text["vocab_size"], text["max_position_embeddings"]
        )

    def request(self, example: Example, turn: int = 1) -> Request:
        tools = {"tools": example.tools} if example.tools else {}
        try:
            ids = encode(example.prompt, self.tokenizer, self.max_length, **(self.template_kwargs | tools))
            check_ids(ids, self.vocab_size, self.max_length)
        except DDTreeError as error:
            raise DDTreeError(f"{example.origin}{f', turn {turn}' * (turn > 1)}: {error}") from None
        return Request(example.source, ids, turn)


def with_later_turns(
    examples: Sequence[Example],
    first: Sequence[Request],
    encoder: Encoder,
    make_engine: Callable[[], Engine],
    params: SamplingParams,
    folder: Path,
) -> list[Request]:
    """Each example's turns in order, from its `first`. The answers between them are kept in `folder`."""
    examples, requests = list(examples), [[request] for request in first]
    for turn in count(1):
        files = {i: folder / f"{i:06d}-{turn}.json" for i, e in enumerate(examples) if e.later_turns}
        if not files:
            break
        if todo := [i for i, file in files.items() if not file.exists()]:
            print(f"answering turn {turn} of {len(todo)} conversations by plain decoding")
            for place, output in make_engine().as_completed([requests[i][-1].ids for i in todo], params):
                write_json(files[todo[place]], {"format": ANSWER_FORMAT, "text": output.text})
        for i, file in files.items():
            saved = read_json(file)
            check_format(file, saved.get("format"), ANSWER_FORMAT)
            examples[i] = _after(examples[i], saved["text"])
            requests[i].append(encoder.request(examples[i], turn + 1))
    return [request for turns in requests for request in turns]


def _after(example: Example, answer: str) -> Example:
    history: list[Any] = list(example.prompt)
    history += [{"role": "assistant", "content": answer}, {"role": "user", "content": example.later_turns[0]}]
    return replace(example, prompt=history, later_turns=example.later_turns[1:])
