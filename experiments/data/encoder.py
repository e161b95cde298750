"""From an example to its requests: their token ids, their own sampling settings and their logged answers."""

import re
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from typing import Any

from ddtree.errors import DDTreeError
from ddtree.prompts import check_ids, encode, joined_text, render
from ddtree.prompts.turns import PROBE, Transcriber, TurnPrompt, is_plain, shared_length, special_tokens
from ddtree.recordings.stored import digest
from ddtree.sampling import SamplingParams

from .answers import LoggedAnswer
from .example import Example
from .row import objects_in

START_CHARS = 400


@dataclass(frozen=True)
class Request:
    source: str  # the data set's name
    new_ids: list[int]  # its prompt, after the `shared` tokens
    turn: int = 1
    sampling: Mapping[str, Any] = field(default_factory=dict)  # the row's own, with data.row_settings
    answer: list[int] | None = None  # the logged answer's tokens, with data.answers=logged
    fields: Mapping[str, str] = field(default_factory=dict)  # the row's short values, to split results by
    key: str = ""  # the same for one row and turn in any run, whatever its template and earlier answers
    start: str = ""  # how the user's last words begin
    dialect: str = ""
    conversation: str = ""  # as in `Example`
    # A logged conversation's prompt starts with `shared` tokens of the turn before: its prompt and answer.
    earlier: "Request | None" = field(default=None, repr=False, compare=False)
    shared: int = 0

    @property
    def turns(self) -> list["Request"]:
        """Its logged conversation so far, with itself last."""
        turns = [self]
        while turns[-1].earlier:
            turns.append(turns[-1].earlier)
        return turns[::-1]

    @property
    def ids(self) -> list[int]:
        """The whole prompt."""
        ids: list[int] = []
        for turn in self.turns:
            ids[turn.shared :] = turn.new_ids if turn is self else turn.new_ids + (turn.answer or [])
        return ids

    @property
    def content(self) -> list[Any]:
        """What decides its results, in the form that stored runs hold a digest of."""
        is_bare = not (self.sampling or self.answer)
        return self.new_ids if is_bare else [self.new_ids, dict(self.sampling), self.answer]

    @cached_property
    def logged_digest(self) -> str:
        """What the recording of its prompt and logged answer is named by."""
        return digest([self.ids, "logged", self.answer])

    def params(self, run: SamplingParams) -> SamplingParams:
        """The run's settings, with the row's own in their place."""
        return replace(run, **self.sampling) if self.sampling else run


@dataclass(frozen=True)
class Encoder:
    """Makes token ids and checks them against the target, before its weights are fetched."""

    tokenizer: Any
    template_kwargs: Mapping[str, Any]
    vocab_size: int
    max_length: int

    def requests(self, example: Example, max_prompt: int | None = None) -> list[Request]:
        """One for each logged turn, or else one. They stop at a prompt of more than `max_prompt` tokens."""
        requests: list[Request] = []
        try:
            # A bad setting is refused now, while its row is known.
            params = SamplingParams(**{"max_tokens": self.max_length, **example.settings.sampling})
            highest = max([0, *(params.stop_token_ids or ()), *(params.logit_bias or ())])
            if highest >= self.vocab_size:
                raise DDTreeError(f"its settings name token {highest}, which the target doesn't have")
            key = digest([example.prompt, example.tools])
            answers: list[LoggedAnswer | None] = [*example.answers.values()] or [None]
            for prompt, logged in zip(self._prompts(example, max_prompt), answers, strict=False):
                length = prompt.kept + len(prompt.added)
                if max_prompt and length > max_prompt:
                    break
                answer = self._answer_ids(example, prompt, logged) if logged else []
                if requests and length + len(answer) > self.max_length:
                    cause = f"turns from {len(requests) + 1} on are left out, being past the target's context"
                    warnings.warn(f"{example.origin}: {cause}", stacklevel=1)
                    break
                earlier = requests[-1] if requests else None
                requests.append(self._request(example, key, prompt, answer, earlier))
        except DDTreeError as error:
            turn = f", turn {len(requests) + 1}" if requests else ""
            raise DDTreeError(f"{example.origin}{turn}: {error}") from None
        return requests

    def warn_of_rendered_text(self, examples: Sequence[Example]) -> None:
        """Text that has been through the template once is about to go through it again."""
        wrapped = [each for each in examples if each.dialect == "table" and objects_in(each.prompt)]
        if rendered := [each for each in wrapped if self._markers.search(_last_words(each.prompt))]:
            more = f" and {len(rendered) - 1:,} more" if len(rendered) > 1 else ""
            cause = "the text holds the chat template's markers; data.chat=false passes it as it is"
            warnings.warn(f"{rendered[0].origin}{more}: {cause}", stacklevel=1)

    def _request(
        self, example: Example, key: str, prompt: TurnPrompt, answer: list[int], earlier: Request | None
    ) -> Request:
        if prompt.added or not earlier:
            check_ids(prompt.added, self.vocab_size, self.max_length)
        if (total := prompt.kept + len(prompt.added) + len(answer)) > self.max_length:
            raise DDTreeError(f"with its answer it has {total} tokens; the context has {self.max_length}")
        repeated = 0  # of the earlier answer's tokens
        if earlier and prompt.kept == earlier.shared + len(earlier.new_ids):
            repeated = shared_length(earlier.answer, prompt.added)
        ids = prompt.added[:START_CHARS]
        start = _last_words(prompt.context or example.prompt)
        start = start or (self.tokenizer.decode(ids) if self.tokenizer else " ".join(map(str, ids)))
        return Request(
            example.source,
            prompt.added[repeated:],
            turn=earlier.turn + 1 if earlier else 1,
            sampling=example.settings.sampling,
            answer=answer or None,
            fields=example.fields,
            key=f"{key}-{earlier.turn + 1}" if earlier else key,
            start=start[:START_CHARS],
            dialect=example.dialect,
            conversation=example.conversation,
            earlier=earlier,
            shared=prompt.kept + repeated,
        )

    def _transcriber(self, example: Example) -> Transcriber:
        arguments = {**self.template_kwargs, "tools": example.tools, **example.settings.encoding}
        if example.dialect == "responses":
            arguments["add_special_tokens"] = True  # as vLLM does at this endpoint, even after the template
        return Transcriber(self.tokenizer, arguments | {"dialect": example.dialect}, self.max_length)

    def _prompts(self, example: Example, max_prompt: int | None) -> list[TurnPrompt]:
        whole: Any = example.prompt
        ends = list(example.answers) or [len(whole)]
        messages = objects_in(whole)
        if len(ends) > 1 and not messages:
            return [TurnPrompt(a, whole[a:b], []) for a, b in pairwise([0, *ends])]
        if len(ends) > 1 and not example.settings.kept_tokens and not example.settings.ends_open:
            return self._transcriber(example).prompts(whole, ends)
        limit = 0 if max_prompt else self.max_length
        return [TurnPrompt(0, self._prompt_ids(example, whole[:end], limit), messages[:end]) for end in ends]

    def _prompt_ids(self, example: Example, prompt: Any, max_length: int) -> list[int]:
        settings = example.settings
        kept = self.max_length - 1 if settings.kept_tokens == -1 else settings.kept_tokens
        arguments = self._transcriber(example).arguments
        ids = encode(prompt, self.tokenizer, 0 if kept else max_length, **arguments)
        if kept is None or len(ids) <= kept or settings.truncation_side == "right":
            return ids[:kept]
        # vLLM keeps the tokens that the tokenizer put first.
        adds_tokens = settings.encoding.get("add_special_tokens", isinstance(prompt, str))
        added = self.tokenizer.encode("") if adds_tokens and self.tokenizer is not None else []
        front = len(added) if ids[: len(added)] == added and len(added) < kept else 0
        return ids[:front] + ids[front - kept :]

    def _answer_ids(self, example: Example, prompt: TurnPrompt, answer: LoggedAnswer) -> list[int]:
        transcriber = self._transcriber(example)
        is_open = example.settings.ends_open and len(prompt.context) == len(example.prompt)
        if isinstance(answer.content, list):
            ids = answer.content
        elif self.tokenizer is None:
            raise DDTreeError("the target has no tokenizer, so a logged answer must be token ids")
        elif prompt.context and not is_open:
            ids = transcriber.answer(prompt.context, answer.content, answer.is_cut)
        elif is_plain(answer.content):
            ids = transcriber.tokenize(joined_text(answer.content["content"]))
        else:
            raise DDTreeError("an answer with reasoning or tool calls needs a prompt of whole messages")
        if not ids:
            raise DDTreeError("the logged answer is empty")
        check_ids(ids, self.vocab_size, len(ids) + 1)
        return ids

    @cached_property
    def _markers(self) -> re.Pattern[str]:
        """It finds the template's special tokens anywhere in a text, and its generation prompt at the end."""
        try:
            frame = render([{"role": "user", "content": PROBE}], self.tokenizer, **self.template_kwargs)
        except DDTreeError:
            frame = ""  # The template needs more than a bare message.
        patterns = [re.escape(token) for token in special_tokens(self.tokenizer).values() if token in frame]
        if generation_prompt := frame.partition(PROBE)[2].rstrip():
            patterns.append(rf"{re.escape(generation_prompt)}\s*\Z")
        return re.compile("|".join(patterns) or r"(?!)")


def _last_words(prompt: Any) -> str:
    asked = [message["content"] for message in objects_in(prompt) if message["role"] == "user"]
    return prompt if isinstance(prompt, str) else joined_text(asked[-1] if asked else None)
