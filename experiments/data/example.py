"""From one row of any file or data set to its prompts."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ddtree.prompts import Prompt, joined_text

from . import limits
from .envelopes import find_prompt, is_completions_request
from .fault import Doubts, Fault
from .logged import (
    UNSUPPORTED,
    LoggedAnswer,
    RowSettings,
    given_settings,
    read_answer,
    read_settings,
)
from .messages import history_messages, read_messages, read_tools
from .others import SYSTEM_FIELDS, left_out_fields, split_fields
from .row import CONVERSATIONS, TOKEN_IDS, Row, plain_key, read_list
from .settings import DataSettings

NO_SETTINGS = RowSettings()
MESSAGES_AS_TEXT = re.compile(r"""\[\s*'?\{\s*["'](role|content|from)["']\s*:.*\]\s*""", re.DOTALL)
TURNS_AS_TEXT = re.compile(r"""\[(["']).*\1\]""", re.DOTALL)


@dataclass(frozen=True, slots=True)
class Example:
    source: str  # the data set's name, for splitting results
    prompt: Prompt
    later_turns: tuple[str, ...] = ()  # what the user says after each of the model's answers
    tools: Sequence[Mapping[str, Any]] | None = None
    origin: str = field(default="", compare=False)  # the file and line, for messages
    settings: RowSettings = NO_SETTINGS  # empty without data.row_settings
    answer: LoggedAnswer | None = None  # only with data.answers=logged
    fields: Mapping[str, str] = field(default_factory=dict)  # short values, for splitting results
    is_wrapped: bool = False  # The row held bare text, which data.chat made a message of.
    cut_turns: int = 0  # how many later turns data.turns left out


class RowReader:
    """Reads the rows of one file or set."""

    def __init__(self, source: str, data: DataSettings, doubts: Doubts) -> None:
        self.source = source
        self.data = data
        self.doubts = doubts
        self.unused_settings: set[str] = set()

    def read(self, place: str, value: Any) -> list[Example]:
        """A row holds one prompt, unless it is a completions request for several."""
        limits.check_row_size(value)
        row, name, is_request = find_prompt(value, self.data.field)
        prompt = _prompt_value(name, row.get(name))
        given = given_settings(row)
        settings = read_settings(given) if self.data.row_settings else NO_SETTINGS
        self.unused_settings |= {key for key in given if key in UNSUPPORTED or not self.data.row_settings}
        # Each form of prompt fills in the rest of this.
        base = Example(self.source, "", origin=f"{self.doubts.name}, {place}", settings=settings)

        if is_completions_request(row):
            examples = self._completions(row, name, prompt, base)
        elif _is_token_ids(prompt):
            examples = [self._finish(row, name, replace(base, prompt=prompt), None)]
        elif isinstance(prompt, list) and any(isinstance(item, dict) for item in prompt):
            examples = [self._conversation(row, name, read_messages(prompt), base)]
        else:
            examples = [self._text(row, name, prompt, base)]
            self._doubt_text(place, row, name, examples[0], is_request)
        for other in left_out_fields(row, name, examples[0].prompt, examples[0].tools, self.data.field):
            self.doubts.add(place, f"`{other}` is left out of the prompt, which is `{name}`")
        return examples

    def _completions(self, row: Row, name: str, prompt: Any, base: Example) -> list[Example]:
        """The server gave these to the model as they are, and took a list as several prompts."""
        prompts = prompt if isinstance(prompt, list) and not _is_token_ids(prompt) else [prompt]
        are_prompts = all(isinstance(item, str) or _is_token_ids(item) for item in prompts)
        if not (prompts and are_prompts and all(prompts)):
            raise Fault(f"`{name}` in a completions request must hold text or token ids, and not be empty")
        if len(prompts) > 1 and self.data.answers == "logged":
            raise Fault("data.answers=logged needs one prompt in each row, and this request has several")
        return [self._finish(row, name, replace(base, prompt=item), None) for item in prompts]

    def _text(self, row: Row, name: str, prompt: Any, base: Example) -> Example:
        text, *later = _turns(name, prompt)
        if plain_key(name) == "instruction" and (extra := _alpaca_input(row)):
            text = f"{text}\n\n{extra}"
        if not text.strip():
            raise Fault("the prompt is empty")
        kept = later if self.data.turns is None else later[: self.data.turns - 1]
        if kept and not self.data.chat:
            raise Fault("later turns need a chat template; set data.turns=1")
        if kept and self.data.answers == "logged":
            raise Fault("later turns have no logged answers; set data.turns=1")
        example = replace(base, later_turns=tuple(kept), cut_turns=len(later) - len(kept))
        if not self.data.chat:
            return self._finish(row, name, replace(example, prompt=text), None)
        history = row.get("history")
        earlier = history_messages(history) if _holds_a_list(history) else []
        messages = [*earlier, {"role": "user", "content": text}]
        return self._conversation(row, name, messages, replace(example, is_wrapped=True))

    def _conversation(self, row: Row, name: str, messages: list[dict[str, Any]], base: Example) -> Example:
        """The messages up to the one that the model should answer."""
        answer = None
        while messages and messages[-1]["role"] == "assistant" and not base.settings.ends_open:
            answer = messages.pop()
        if all(message["role"] in ("system", "developer", "assistant") for message in messages):
            raise Fault("the conversation has no user message to answer")
        if messages[-1]["role"] == "user" and not joined_text(messages[-1]["content"]).strip():
            raise Fault("the prompt is empty")
        if messages[0]["role"] not in ("system", "developer"):
            messages = _system_messages(row, name) + messages
        example = replace(base, prompt=messages, tools=read_tools(row.get("tools")))
        return self._finish(row, name, example, answer)

    def _finish(self, row: Row, name: str, example: Example, last_message: dict[str, Any] | None) -> Example:
        answer = read_answer(row, last_message) if self.data.answers == "logged" else None
        return replace(example, answer=answer, fields=split_fields(row, name))

    def _doubt_text(self, place: str, row: Row, name: str, example: Example, is_request: bool) -> None:
        prompt = row.get(name)
        if self.data.chat and plain_key(name) == "prompt" and (is_request or "model" in row.keys):
            cause = "this looks like a completions request, and gets the chat template"
            self.doubts.add(place, f"{cause}; data.chat=false passes it as it is")
        if name == "input" and "instruction" in row.keys and not self.data.field:
            self.doubts.add(place, "`instruction` has no value, so `input` alone is the prompt")
        if example.cut_turns and plain_key(name) != "turns" and not self.data.field:
            cause = f"the list in `{name}` is read as one conversation's turns, of which data.turns keeps"
            self.doubts.add(place, f"{cause} {self.data.turns}; separate prompts need a row each")
        if isinstance(prompt, str) and plain_key(name) != "turns" and TURNS_AS_TEXT.fullmatch(prompt):
            self.doubts.add(place, f"`{name}` looks like a list, and is read as text; turns go in `turns`")


def _prompt_value(name: str, value: Any) -> Any:
    """A table's cell holds a list as text."""
    is_list = plain_key(name) in (*CONVERSATIONS, *TOKEN_IDS, "turns")
    if isinstance(value, str) and (is_list or MESSAGES_AS_TEXT.fullmatch(value)):
        return read_list(name, value)
    return value


def _holds_a_list(value: Any) -> bool:
    return isinstance(value, list) or (isinstance(value, str) and value.startswith("["))


def _is_token_ids(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(type(item) is int for item in value)


def _turns(name: str, value: Any) -> list[str]:
    turns = (value or [""]) if isinstance(value, list) else [value]
    if not all(isinstance(turn, str) for turn in turns):
        kinds = " and ".join(sorted({type(turn).__name__ for turn in turns}))
        raise Fault(f"`{name}` must hold text, a list of turns, messages or token ids, not {kinds}")
    if not all(turn.strip() for turn in turns[1:]):
        raise Fault("a later turn is empty")
    return turns


def _alpaca_input(row: Row) -> str:
    instances = row.get("instances")  # Self-Instruct's form
    holder = row
    if isinstance(instances, list) and instances and isinstance(instances[0], dict):
        holder = Row(instances[0])
    for name in ("input", "context"):
        value = holder.get(name)
        if value not in (None, "", [], {}):
            return str(value)
    return ""


def _system_messages(row: Row, name: str) -> list[dict[str, Any]]:
    # `instructions` is the system message only in a request to the Responses API, whose prompt is `input`.
    is_responses_request = plain_key(name) == "input" and "model" in row.keys
    for key in (*SYSTEM_FIELDS, "instructions") if is_responses_request else SYSTEM_FIELDS:
        if system := row.get(key):
            content = system.get("parts", system) if isinstance(system, dict) else system
            return read_messages([{"role": "system", "content": content}])
    return []
