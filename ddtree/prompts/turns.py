"""The tokens of a logged conversation: what the model was given at each turn, and what it wrote."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ..errors import DDTreeError
from .messages import Message, joined_text
from .template import render
from .tokens import encode

# What a template writes around a message is found by rendering this word as one.
PROBE = "Zyzzyva"
UNSURE_TOKENS = 8  # A text that is cut inside a word or a marker may start with so many other tokens.


@dataclass(frozen=True)
class TurnPrompt:
    kept: int  # tokens from the start of the previous turn's prompt
    added: list[int]  # the tokens after those
    context: Sequence[Message]  # enough of its messages for the template to write the answer


@dataclass(frozen=True)
class Transcriber:
    """A tokenizer, with the arguments that one conversation gives its template."""

    tokenizer: Any
    arguments: Mapping[str, Any]
    max_length: int

    def prompts(self, messages: list[Message], ends: Sequence[int], splice: bool = True) -> list[TurnPrompt]:
        """Those of messages[:end] for each end, up to the first that fills the context.

        Rendering each whole would take time in the square of their number, so a turn's change is found from
        the opening messages and the last few. A template may do anything, so turns 1, 2, 4, ... and the last
        are checked against the whole, and after one mismatch all are rendered whole.
        """
        prompts: list[TurnPrompt] = []
        ids: list[int] = []
        for turn, end in enumerate(ends, 1):
            prompt = self._spliced(messages, ends[turn - 2], end, ids) if splice and turn > 1 else None
            is_full = prompt is not None and prompt.kept + len(prompt.added) >= self.max_length
            if prompt is None or is_full or turn == len(ends) or turn.bit_count() == 1:
                whole = encode(messages[:end], self.tokenizer, **self.arguments)
                if prompt and ids[: prompt.kept] + prompt.added != whole:
                    return self.prompts(messages, ends, splice=False)
                kept = shared_length(ids, whole)
                prompt = prompt or TurnPrompt(kept, whole[kept:], messages[:end])
            ids[prompt.kept :] = prompt.added
            prompts.append(prompt)
            if len(ids) >= self.max_length:
                break
        return prompts

    def _spliced(self, messages: list[Message], before: int, end: int, ids: list[int]) -> TurnPrompt | None:
        """From the `ids` of messages[:before] to those of messages[:end]. None if the last few don't tell."""
        roles = [message["role"] for message in messages[:end]]
        if "user" not in roles[:before] or "assistant" not in roles[roles.index("user") : before]:
            return None
        opening = messages[: roles.index("assistant", roles.index("user"))]
        # When the user speaks again, templates drop the reasoning of all turns since they last spoke.
        changed = _last(roles, "user", before) if "user" in roles[before:] else before
        start = _last(roles, "assistant", changed)
        if start <= len(opening):
            return None

        context = opening + messages[start:end]
        old_text, new_text = self._render(opening + messages[start:before]), self._render(context)
        cut = shared_length(self._render(opening), old_text)
        old, new = self.tokenize(old_text[cut:]), self.tokenize(new_text[cut:])
        same = shared_length(old, new)
        confirmed = shared_length(old[::-1], ids[: -len(old) - 1 : -1])  # of the last tokens of `old`
        if new_text[:cut] != old_text[:cut] or len(old) - confirmed > min(same - 1, UNSURE_TOKENS):
            return None
        return TurnPrompt(len(ids) - (len(old) - same), new[same:], context)

    def answer(self, messages: Sequence[Message], answer: Message, is_cut: bool) -> list[int]:
        """What the model wrote, which is what the template adds to the prompt when it is given the answer."""
        answer = {"reasoning": answer.get("thinking"), **answer}  # as Ollama calls it
        prompt = self._render(messages)
        whole = self._render([*messages, answer], add_generation_prompt=False)
        probe = {"role": "assistant", "content": PROBE}
        ending = self._render([*messages, probe], add_generation_prompt=False).partition(PROBE)[2]
        content = joined_text(answer["content"] or answer.get("refusal"))
        if whole.startswith(prompt) and _holds_answer(whole[len(prompt) :], answer):
            written = whole[len(prompt) :]
        elif is_plain(answer):
            written = content + ending  # Some templates open a past turn otherwise than a new one.
        else:
            raise DDTreeError(
                "the chat template can't write this answer after its prompt; "
                "set enable_thinking as it was on the server, or log the answer's token ids"
            )

        thought = _reasoning(answer).strip()
        if thought and thought in written and not content and not answer.get("tool_calls"):
            return self.tokenize(written[: written.index(thought) + len(thought)])  # cut in mid-thought
        if not written.endswith(ending):
            return self.tokenize(written)  # A tool call may have an end of its own.
        # The model stops at the ending's first token, and the rest is the template's.
        end_token = self.tokenize(ending.strip())[:1]
        has_end = not is_cut and set(end_token) <= special_tokens(self.tokenizer).keys()
        return self.tokenize(written.removesuffix(ending)) + (end_token if has_end else [])

    def tokenize(self, text: str) -> list[int]:
        return encode(text, self.tokenizer, self.max_length, add_special_tokens=False) if text else []

    def _render(self, messages: Sequence[Message], **changes: Any) -> str:
        arguments = {name: value for name, value in self.arguments.items() if name != "add_special_tokens"}
        return render(messages, self.tokenizer, **arguments | changes)


def shared_length(first: Any, second: Any) -> int:
    """Of the start that two texts, or two lists of tokens, have in common."""
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(first), len(second)))


def special_tokens(tokenizer: Any) -> dict[int, str]:
    return {n: token.content for n, token in tokenizer.added_tokens_decoder.items() if token.special}


def is_plain(answer: Message) -> bool:
    return not _reasoning(answer) and not answer.get("tool_calls") and not answer.get("function_call")


def _last(roles: list[str], role: str, before: int) -> int:
    return next((index for index in reversed(range(before)) if roles[index] == role), 0)


def _reasoning(answer: Message) -> str:
    return str(answer.get("reasoning") or answer.get("reasoning_content") or "")


def _holds_answer(written: str, answer: Message) -> bool:
    """Templates may change the spaces in an answer, but some also drop its reasoning or its calls."""
    content = joined_text(answer["content"]).strip().removeprefix("<think>")  # The prompt may end with it.
    functions = [call.get("function", call) for call in answer.get("tool_calls", ())]
    names = [str(function.get("name")) for function in functions if isinstance(function, Mapping)]
    squeezed = "".join(written.split())
    has_texts = all("".join(text.split()) in squeezed for text in (content, _reasoning(answer), *names))
    return has_texts and not answer.get("function_call")
