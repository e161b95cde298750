"""From an example to a request: its token ids, its own sampling settings and its logged answer."""

import re
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from ddtree.errors import DDTreeError
from ddtree.files import sha256_of
from ddtree.prompts import Message, check_ids, encode, joined_text, render
from ddtree.sampling import SamplingParams

from .example import Example
from .logged import LoggedAnswer

START_CHARS = 400
KEY_CHARS = 20
# What a template writes around a message is found by rendering this word as one.
PROBE = "Zyzzyva"


@dataclass(frozen=True)
class Request:
    source: str  # the data set's name
    ids: list[int]
    turn: int = 1
    sampling: Mapping[str, Any] = field(default_factory=dict)  # the row's own, with data.row_settings
    answer: list[int] | None = None  # the logged answer's tokens, with data.answers=logged
    fields: Mapping[str, str] = field(default_factory=dict)  # the row's short values, to split results by
    key: str = ""  # the same for one row and turn in any run, whatever its template and earlier answers
    start: str = ""  # how the user's last words begin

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

    def request(self, example: Example, turn: int = 1) -> Request:
        try:
            return self._request(example, self._prompt_ids(example, self.max_length), turn)
        except DDTreeError as error:
            place = example.origin if turn == 1 else f"{example.origin}, turn {turn}"
            raise DDTreeError(f"{place}: {error}") from None

    def request_within(self, example: Example, max_tokens: int) -> Request | None:
        """The request, or None if its prompt has more than `max_tokens`."""
        try:
            ids = self._prompt_ids(example, max_length=0)
            return self._request(example, ids, turn=1) if len(ids) <= max_tokens else None
        except DDTreeError as error:
            raise DDTreeError(f"{example.origin}: {error}") from None

    def warn_of_rendered_text(self, examples: Sequence[Example]) -> None:
        """Text that has been through the template once is about to go through it again."""
        texts = [(example, _last_words(example)) for example in examples if example.is_wrapped]
        if rendered := [example for example, text in texts if self._markers.search(text)]:
            more = f" and {len(rendered) - 1:,} more" if len(rendered) > 1 else ""
            cause = "the text holds the chat template's markers, and gets the template again"
            warnings.warn(
                f"{rendered[0].origin}{more}: {cause}; data.chat=false passes it as it is", stacklevel=1
            )

    def _request(self, example: Example, ids: list[int], turn: int) -> Request:
        check_ids(ids, self.vocab_size, self.max_length)
        sampling = example.settings.sampling
        if sampling:
            # A bad value is refused now, while its row is known.
            params = SamplingParams(**{"max_tokens": self.max_length, **sampling})
            tokens = [*(params.stop_token_ids or ()), *(params.logit_bias or ())]
            if tokens and max(tokens) >= self.vocab_size:
                raise DDTreeError(f"its settings name token {max(tokens)}, which the target doesn't have")
        answer = self._answer_ids(example, example.answer, len(ids)) if example.answer else None
        start = _last_words(example) or self._decode(ids[:START_CHARS])
        key = sha256_of([example.prompt, example.tools])[:KEY_CHARS]
        return Request(example.source, ids, turn, sampling, answer, example.fields, key, start[:START_CHARS])

    def _arguments(self, example: Example) -> dict[str, Any]:
        tools = {"tools": example.tools} if example.tools else {}
        return {**self.template_kwargs, **tools, **example.settings.encoding}

    def _prompt_ids(self, example: Example, max_length: int) -> list[int]:
        settings = example.settings
        kept = settings.kept_tokens
        ids = encode(example.prompt, self.tokenizer, 0 if kept else max_length, **self._arguments(example))
        if kept == -1:
            kept = self.max_length - 1
        if kept is None or len(ids) <= kept:
            return ids
        if settings.truncation_side == "right":
            return ids[:kept]
        # With no side named, vLLM leaves the cut to the tokenizer, which keeps the tokens that it put first.
        adds_tokens = settings.encoding.get("add_special_tokens", isinstance(example.prompt, str))
        by_tokenizer = self.tokenizer is not None and settings.truncation_side is None
        added = self.tokenizer.encode("") if adds_tokens and by_tokenizer else []
        front = len(added) if ids[: len(added)] == added and len(added) < kept else 0
        return ids[:front] + ids[front - kept :]

    def _answer_ids(self, example: Example, answer: LoggedAnswer, prompt_length: int) -> list[int]:
        if isinstance(answer.content, list):
            ids = answer.content
        elif self.tokenizer is None:
            raise DDTreeError("the target has no tokenizer, so a logged answer must be token ids")
        elif not joined_text(answer.content["content"]) and _is_plain(answer.content):
            ids = []
        elif (messages := _messages(example)) and not example.settings.ends_open:
            ids = self._turn_ids(messages, answer.content, answer.is_cut, self._arguments(example))
        elif _is_plain(answer.content):
            ids = self._tokenize(joined_text(answer.content["content"]))
        else:
            raise DDTreeError("an answer with reasoning or tool calls needs a prompt of whole messages")
        if not ids:
            raise DDTreeError("the logged answer is empty")
        if prompt_length + len(ids) > self.max_length:
            total = prompt_length + len(ids)
            raise DDTreeError(
                f"with its answer it has {total} tokens, and the target's context {self.max_length}"
            )
        check_ids(ids, self.vocab_size, self.max_length)
        return ids

    def _turn_ids(
        self, messages: list[Message], answer: Message, is_cut: bool, arguments: dict[str, Any]
    ) -> list[int]:
        """What the model wrote, which is what the template adds to the prompt when it is given the answer."""

        def render_with(message: Message) -> str:
            return render(
                [*messages, message], self.tokenizer, **arguments | {"add_generation_prompt": False}
            )

        prompt = render(messages, self.tokenizer, **arguments)
        whole = render_with(answer)
        ending = render_with({"role": "assistant", "content": PROBE}).partition(PROBE)[2]
        content = joined_text(answer["content"])
        if whole.startswith(prompt) and _holds_answer(whole[len(prompt) :], answer):
            written = whole[len(prompt) :]
        elif _is_plain(answer):
            written = content + ending  # Some templates open a past turn otherwise than a new one.
        else:
            raise DDTreeError(
                "the chat template can't write this answer after its prompt; "
                "set enable_thinking as it was on the server, or log the answer's token ids"
            )

        if not written.endswith(ending):
            return self._tokenize(written)  # A tool call may have an end of its own.
        # The model stops at the ending's first token, and the rest is the template's.
        end_token = self._tokenize(ending.strip())[:1]
        has_end = not is_cut and set(end_token) <= self._special_tokens.keys()
        return self._tokenize(written.removesuffix(ending)) + (end_token if has_end else [])

    def _tokenize(self, text: str) -> list[int]:
        return encode(text, self.tokenizer, self.max_length, add_special_tokens=False) if text else []

    def _decode(self, ids: list[int]) -> str:
        return str(self.tokenizer.decode(ids)) if self.tokenizer else " ".join(map(str, ids))

    @cached_property
    def _special_tokens(self) -> dict[int, str]:
        added = self.tokenizer.added_tokens_decoder
        return {token_id: token.content for token_id, token in added.items() if token.special}

    @cached_property
    def _markers(self) -> re.Pattern[str]:
        """It finds the template's special tokens anywhere in a text, and its generation prompt at the end."""
        try:
            frame = render([{"role": "user", "content": PROBE}], self.tokenizer, **self.template_kwargs)
        except DDTreeError:
            frame = ""  # The template needs more than a bare message.
        patterns = [re.escape(token) for token in self._special_tokens.values() if token in frame]
        if generation_prompt := frame.partition(PROBE)[2].rstrip():
            patterns.append(rf"{re.escape(generation_prompt)}\s*\Z")
        return re.compile("|".join(patterns) or r"(?!)")


def _messages(example: Example) -> list[Message]:
    """The prompt's messages, or none if it is text or token ids."""
    if isinstance(example.prompt, str):
        return []
    return [item for item in example.prompt if isinstance(item, Mapping)]


def _last_words(example: Example) -> str:
    if isinstance(example.prompt, str):
        return example.prompt
    asked = [message for message in _messages(example) if message["role"] == "user"]
    return joined_text(asked[-1]["content"]) if asked else ""


def _reasoning(answer: Message) -> str:
    return str(answer.get("reasoning") or answer.get("reasoning_content") or "")


def _is_plain(answer: Message) -> bool:
    return not _reasoning(answer) and not answer.get("tool_calls") and not answer.get("function_call")


def _holds_answer(written: str, answer: Message) -> bool:
    """Templates may change the spaces in an answer, but some also drop its reasoning or its calls."""
    content = joined_text(answer["content"]).strip().removeprefix("<think>")  # The prompt may end with it.
    functions = [call.get("function", call) for call in answer.get("tool_calls", ())]
    names = [str(function.get("name")) for function in functions if isinstance(function, Mapping)]
    squeezed = "".join(written.split())
    has_texts = all("".join(text.split()) in squeezed for text in (content, _reasoning(answer), *names))
    return has_texts and not answer.get("function_call")
