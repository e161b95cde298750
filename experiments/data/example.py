"""From one row of any file or data set to its prompts."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from ddtree.files import sha256_of
from ddtree.prompts import Prompt, joined_text

from . import limits
from .answers import REPLIES, LoggedAnswer, answer_field, ended_early, logged_answer
from .dialects import dialect_of
from .dialects.conversation import read_messages
from .envelopes import Entry, objects_in, open_row
from .fault import Doubts, Fault, LeftOut
from .keys import SWITCHES, RowSettings, read_settings, sort_keys
from .others import SYSTEM_FIELDS, left_out_fields, split_fields
from .row import Row
from .settings import DataSettings

NO_SETTINGS = RowSettings()
Turn = tuple[int, LoggedAnswer]  # how many of the prompt's messages or tokens come before an answer


@dataclass(frozen=True, slots=True)
class Example:
    source: str  # the data set's name, for splitting results
    prompt: Prompt
    later_turns: tuple[str, ...] = ()  # what the user says after each of the model's answers
    tools: Sequence[Mapping[str, Any]] | None = None
    origin: str = field(default="", compare=False)  # the file and line, for messages
    dialect: str = "table"
    settings: RowSettings = NO_SETTINGS  # empty without data.row_settings
    logged_turns: Sequence[Turn] = ()  # with data.answers=logged; the last follows the whole prompt
    fields: Mapping[str, str] = field(default_factory=dict)  # short values, for splitting results
    cut_turns: int = 0  # how many turns data.turns left out
    conversation: str = ""  # a digest, which the rows of one conversation share
    cache_salt: str | None = None  # Its client asked that no one else's requests share its cache.


class RowReader:
    """Reads the rows of one file or set."""

    def __init__(self, source: str, data: DataSettings, doubts: Doubts) -> None:
        self.source = source
        self.data = data
        self.doubts = doubts
        self.unused_settings: set[str] = set()  # which data.row_settings would use
        self.unread_keys: set[str] = set()
        self._answered: set[bytes] = set()  # digests of the prompts that logged requests have answered

    def read(self, line: str, value: Any) -> list[Example]:
        """A row holds one prompt, unless it is a completions request for several."""
        limits.check_row_size(value)
        entry = open_row(value, self.data.field)
        dialect = dialect_of(entry)
        reading = dialect.read(entry, self.data)
        given, unread = sort_keys(entry, dialect)
        given |= reading.settings
        self.unread_keys.update(unread)
        # A logged answer goes on from where its prompt ended, so the switches that say where always count.
        always = SWITCHES[:2] if self.data.answers == "logged" else ()
        used = {key: pair for key, pair in given.items() if self.data.row_settings or pair[0] in always}
        self.unused_settings |= given.keys() - used.keys()

        later = reading.later_turns[: self.data.turns and self.data.turns - 1]
        base = Example(
            self.source,
            prompt="",
            later_turns=tuple(later),
            tools=reading.tools,
            origin=f"{self.doubts.name}, {line}",
            dialect=dialect.name,
            settings=read_settings(dict(used.values())) if used else NO_SETTINGS,
            fields=split_fields(entry.row, entry.field),
            cut_turns=len(reading.later_turns) - len(later),
            cache_salt=_cache_salt(entry.row),
        )
        prompts = [
            _with_system(prompt, entry) if objects_in(prompt) else prompt for prompt in reading.prompts
        ]
        others = left_out_fields(entry.row, entry.field, prompts[0], reading.tools, self.data.field)
        lost = [f"`{other}` is left out of the prompt, which is `{entry.field}`" for other in others]
        if dialect.name == "anthropic":  # Its system message was read, though not word for word.
            lost = [cause for other, cause in zip(others, lost, strict=True) if other != "system"]
        for cause in (*reading.doubts, *lost):
            self.doubts.add(line, cause)
        return [self._split(line, entry, base, prompt, reading.answers) for prompt in prompts]

    def _split(self, line: str, entry: Entry, base: Example, text: Any, spans: Sequence[range]) -> Example:
        """The example, with what the model wrote told from what it was given."""
        turns: list[Turn] = [(span.start, LoggedAnswer(text[span.start : span.stop])) for span in spans]
        end = turns[-1][0] if turns else len(text)
        name = None if turns else answer_field(entry.row)
        if objects_in(text):
            turns = _assistant_turns(text, runs_as_one=self.data.turns == 1 or self.data.answers != "logged")
            if text[-1]["role"] == "assistant" and (base.settings.ends_open or _is_prefill(entry, text[-1])):
                turns = turns[:-1] if name else []
            elif text[-1]["role"] == "assistant":
                end, name = turns[-1][0], name if name and name.endswith("token_ids") else None
                turns = turns[:-1] if name else turns
            elif text[-1]["role"] == "tool" and name == "answer":
                name = None  # An agent's task has a right answer, which is not its next step.
        base = replace(base, prompt=text[:end], conversation=_conversation(entry.row, text, turns))
        if self.data.answers != "logged":
            _check_asked(base.prompt)
            return base

        if name:
            turns = [*self._not_yet_answered(entry, text, turns), (end, logged_answer(entry, name))]
        elif not turns:
            raise Fault(
                "data.answers=logged needs an answer in each row: a message from the assistant, "
                f"or a `response`, `completion`, `output` or `answer`; this row has {entry.row.listing()}"
            )
        elif ended_early(entry.row):
            turns[-1] = turns[-1][0], replace(turns[-1][1], is_cut=True)
        kept = [turn for turn in turns[-(self.data.turns or 0) :] if _says_something(turn[1])]
        if not kept:
            raise LeftOut("the logged answer is empty")
        if len(kept) < len(turns[-(self.data.turns or 0) :]):
            self.doubts.add(line, "a turn is left out, since its logged answer is empty")
        _check_asked(text[: kept[-1][0]])
        cut_turns = base.cut_turns + len(turns[: -(self.data.turns or 0)])
        return replace(base, prompt=text[: kept[-1][0]], logged_turns=kept, cut_turns=cut_turns)

    def _not_yet_answered(self, entry: Entry, messages: Any, turns: list[Turn]) -> list[Turn]:
        """Each request of a log repeats the turns of those before it, which must not count again."""
        if not (entry.is_request and objects_in(messages)):
            return turns
        running = hashlib.sha256()
        digests = [running.digest()]  # of the first 0, 1, 2, ... messages
        for message in messages:
            running.update(json.dumps([message["role"], joined_text(message["content"])]).encode())
            digests.append(running.digest())
        new = [turn for turn in turns if digests[turn[0]] not in self._answered]
        self._answered.update([digests[-1], *(digests[start] for start, _ in new)])
        return new


def _with_system(messages: list[dict[str, Any]], entry: Entry) -> list[dict[str, Any]]:
    if messages[0]["role"] not in ("system", "developer"):
        for name in SYSTEM_FIELDS:
            system = entry.row.get(name)
            if isinstance(system, dict):  # Any other object, such as one on the machine, is no message.
                system = system.get("parts") or system.get("text") or system.get("content")
            if system and isinstance(system, str | list):
                return read_messages([{"role": "system", "content": system}]) + messages
    return messages


def _assistant_turns(messages: list[dict[str, Any]], runs_as_one: bool) -> list[Turn]:
    """Those that answer something. With `runs_as_one`, only the first of several in a row."""
    roles = [message["role"] for message in messages]
    asked = next(
        (i for i, role in enumerate(roles) if role not in ("system", "developer", "assistant")), None
    )
    if asked is None:
        raise Fault("the conversation has no user message to answer")
    starts = [i for i in range(asked, len(roles)) if roles[i] == "assistant"]
    return [(i, LoggedAnswer(messages[i])) for i in starts if not (runs_as_one and roles[i - 1] == roles[i])]


def _is_prefill(entry: Entry, last: dict[str, Any]) -> bool:
    """Whether the assistant's last message was sent to the server, and isn't a copy of the reply."""
    name = answer_field(entry.row)
    if name not in REPLIES or not (entry.request or entry.row.get(name)):
        return False
    with suppress(LeftOut, Fault):
        if isinstance(reply := logged_answer(entry, name).content, dict):
            return joined_text(reply["content"]).strip() not in joined_text(last["content"])
    return True


def _says_something(answer: LoggedAnswer) -> bool:
    said = answer.content
    if isinstance(said, list):
        return True
    others = ("reasoning", "reasoning_content", "tool_calls", "function_call", "refusal")
    return bool(joined_text(said["content"])) or any(said.get(key) for key in others)


def _check_asked(prompt: Any) -> None:
    if objects_in(prompt) and prompt[-1]["role"] == "user" and not joined_text(prompt[-1]["content"]).strip():
        raise Fault("the prompt is empty")


def _conversation(row: Row, text: Any, turns: Sequence[Turn]) -> str:
    """A digest of the row's session, or else of what comes before its first answer."""
    names = row.filled(("conversation_id", "session_id"))
    opening = text[: turns[0][0]] if turns else text
    if objects_in(opening):  # Clients move their marks for caching from message to message.
        opening = [joined_text(message["content"]) for message in opening if message["role"] == "user"]
    return sha256_of(str(row.get(names[0])) if names else opening)[:20]


def _cache_salt(row: Row) -> str | None:
    salt = row.get("cache_salt") or row.get("extra_body.cache_salt")
    return str(salt) if salt else None
