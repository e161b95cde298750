"""From one row of any file or data set to its prompts, with what the model wrote told from what it read."""

import hashlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from ddtree.files import sha256_of
from ddtree.prompts import Prompt, joined_text

from . import keys
from .answers import REPLIES, LoggedAnswer, answer_field, is_cut, logged_answer
from .dialects import read_dialect
from .dialects.conversation import INSTEAD_OF_CONTENT, read_messages
from .envelopes import Entry, open_row
from .faults import Doubts, Fault, LeftOut, check_row_size
from .keys import SWITCHES, SYSTEM_FIELDS, RowSettings
from .row import objects_in
from .settings import DataSettings

# Evaluations keep the model's text under these names, beside the right answer.
GENERATED = ("generated_text", "generation", "model_output", "model_response", "prediction", "responses")


@dataclass(frozen=True, slots=True)
class Example:
    source: str  # the data set's name, for splitting results
    prompt: Prompt
    later_turns: tuple[str, ...]  # what the user says after each of the model's answers
    tools: Sequence[Mapping[str, Any]] | None
    origin: str = field(compare=False)  # the file and line, for messages
    dialect: str
    settings: RowSettings  # empty without data.row_settings
    fields: Mapping[str, str]  # short values, for splitting results
    cut_turns: int  # how many turns data.turns left out
    is_salted: bool  # Its client asked that no one else's requests share its cache.
    conversation: str = ""  # a digest, which the rows of one conversation share
    # With data.answers=logged, each by the messages or tokens before it. The last follows the whole prompt.
    answers: Mapping[int, LoggedAnswer] = field(default_factory=dict)


@dataclass
class RowReader:
    """Reads the rows of one file or set."""

    source: str
    data: DataSettings
    doubts: Doubts
    unused_keys: dict[str, set[str]]  # by cause; all files share one warning
    answered: set[bytes] = field(default_factory=set)  # digests of the prompts that requests have answered
    quoted: set[bytes] = field(default_factory=set)  # of those whose answers were scored as a row's history

    def read(self, line: str, value: Any) -> list[Example]:
        """A row holds one prompt, unless it is a completions request for several."""
        check_row_size(value)
        entry = open_row(value, self.data.field)
        reading = read_dialect(entry, self.data)
        given, unread = keys.sort_keys(entry, reading)
        # A logged answer goes on from where its prompt ended, so the switches that say where always count.
        always = SWITCHES[:2] if self.data.answers == "logged" else ()
        used = {key: pair for key, pair in given.items() if self.data.row_settings or pair[0] in always}
        self.unused_keys["data.row_settings=true uses a row's own settings"] |= given.keys() - used.keys()
        self.unused_keys["ddtree has no such settings"].update(unread)

        prompts = [_with_system(prompt, entry) for prompt in reading.prompts]
        for name in keys.left_out_fields(entry, reading, prompts[0], bool(self.data.field)):
            self.doubts.add(line, f"`{name}` is left out of the prompt, which is `{entry.field}`")
        for cause in reading.doubts:
            self.doubts.add(line, cause)
        later = reading.later_turns[: self.data.turns and self.data.turns - 1]
        base = Example(
            self.source,
            prompts[0],
            tuple(later),
            reading.tools,
            origin=f"{self.doubts.name}, {line}",
            dialect=reading.dialect,
            settings=keys.read_settings(dict(used.values())) if used else RowSettings(),
            fields=keys.labels_of(entry),
            cut_turns=len(reading.later_turns) - len(later),
            is_salted=keys.has_salt(entry.values),
        )
        return [self._split(line, entry, base, prompt, reading.answers) for prompt in prompts]

    def _split(self, line: str, entry: Entry, base: Example, text: Any, spans: Sequence[range]) -> Example:
        """The example whose messages or tokens are `text`, of which the model wrote the `spans`."""
        answers = {span.start: LoggedAnswer(text[span.start : span.stop]) for span in spans}
        end = max(answers, default=len(text))  # of the last prompt
        name = None if answers else answer_field(entry)  # of the field that answers it
        if objects_in(text):
            answers = _assistant_turns(text, self.data.turns == 1 or self.data.answers != "logged")
            if text[-1]["role"] == "assistant" and (base.settings.ends_open or _is_prefill(entry, text[-1])):
                answers = dict(list(answers.items())[:-1]) if name else {}
            elif text[-1]["role"] == "assistant":
                end, name = max(answers), name if str(name).endswith("token_ids") else None
            elif text[-1]["role"] == "tool" and name == "answer":
                name = None  # An agent's task has a right answer, which is not its next step.
        conversation = _conversation(entry, text[: min(answers, default=len(text))])
        if self.data.answers != "logged":
            return replace(base, prompt=_asked(text[:end]), conversation=conversation)

        if name:
            answers[end] = logged_answer(entry, name)
            for other in entry.filled(GENERATED) if name == "answer" else ():
                self.doubts.add(line, f"`answer` is scored, and not `{other}`; call the model's `response`")
        elif not answers:
            wanted = "an assistant's message, or a `response`, `completion`, `output` or `answer`"
            raise Fault(f"data.answers=logged needs an answer in each row ({wanted}), not {entry.listing()}")
        elif is_cut(entry.values, is_task=True):
            answers[max(answers)] = replace(answers[max(answers)], is_cut=True)
        if entry.is_request and objects_in(text):
            answers = {start: answers[start] for start in self._new_turns(text, list(answers), bool(name))}
        starts = list(answers)[-(self.data.turns or 0) :]
        kept = {start: answers[start] for start in starts if _says_something(answers[start].content)}
        if not kept:
            raise LeftOut("the logged answer is empty")
        if len(kept) < len(starts):
            self.doubts.add(line, "a turn is left out, since its logged answer is empty")
        base = replace(base, conversation=conversation, cut_turns=base.cut_turns + len(answers) - len(starts))
        return replace(base, prompt=_asked(text[: max(kept)]), answers=kept)

    def _new_turns(self, messages: list[Any], starts: list[int], has_reply: bool) -> list[int]:
        """Each request of a log repeats the turns of those before it, which must not count again.

        Rows with no reply of their own may be a set's unrelated conversations, so there a turn is repeated
        only if an earlier row ended with it, answer and all.
        """
        digests = [b""]  # of the first 0, 1, 2, ... messages
        for message in messages:
            said = [message["role"], joined_text(message["content"]), message.get("tool_calls")]
            digests.append(hashlib.sha256(digests[-1] + repr(said).encode()).digest())
        digests = digests if has_reply else digests[1:]
        if digests[starts[-1]] in self.quoted:
            self.quoted.remove(digests[starts[-1]])  # A retry has another answer.
            raise LeftOut("its answer was scored with a row above; put the oldest requests first")
        new = [start for start in starts[:-1] if digests[start] not in self.answered] + starts[-1:]
        self.quoted.update(digests[start] for start in new[-(self.data.turns or 0) : -1])
        self.answered.update(digests[start] for start in (new if has_reply else new[-1:]))
        return new


def _with_system(prompt: Any, entry: Entry) -> Any:
    if objects_in(prompt) and prompt[0]["role"] not in ("system", "developer"):
        for system in map(entry.get, entry.filled(SYSTEM_FIELDS)):
            if isinstance(system, dict):  # Any other object, such as one on the machine, is no message.
                system = system.get("parts") or system.get("text") or system.get("content")
            if system and isinstance(system, str | list):
                return read_messages([{"role": "system", "content": system}]) + prompt
    return prompt


def _assistant_turns(messages: list[dict[str, Any]], runs_as_one: bool) -> dict[int, LoggedAnswer]:
    """Those that answer something, by index. With `runs_as_one`, only the first of several in a row."""
    roles = [message["role"] for message in messages]
    asking = [index for index, role in enumerate(roles) if role not in ("system", "developer", "assistant")]
    if not asking:
        raise Fault("the conversation has no user message to answer")
    starts = [i for i in range(asking[0], len(roles)) if roles[i] == "assistant"]
    return {i: LoggedAnswer(messages[i]) for i in starts if not (runs_as_one and roles[i - 1] == roles[i])}


def _is_prefill(entry: Entry, last: dict[str, Any]) -> bool:
    """Whether the assistant's last message was sent to the server, and isn't a copy of the reply."""
    name = answer_field(entry)
    if name not in REPLIES or not (entry.enveloped or entry.get(name)):
        return False
    with suppress(LeftOut, Fault):
        if isinstance(reply := logged_answer(entry, name).content, dict):
            return joined_text(reply["content"]).strip() not in joined_text(last["content"])
    return True


def _says_something(said: Any) -> bool:
    return isinstance(said, list) or any([joined_text(said["content"]), *map(said.get, INSTEAD_OF_CONTENT)])


def _asked(prompt: Any) -> Any:
    if objects_in(prompt) and prompt[-1]["role"] == "user" and not joined_text(prompt[-1]["content"]).strip():
        raise Fault("the prompt is empty")
    return prompt


def _conversation(entry: Entry, opening: Any) -> str:
    """A digest of the row's session, or else of what comes before its first answer."""
    names = entry.filled(("conversation_id", "session_id", "sessionid"))
    if objects_in(opening):  # Clients move their marks for caching from message to message.
        opening = [joined_text(message["content"]) for message in opening if message["role"] == "user"]
    return sha256_of(str(entry.get(names[0])) if names else opening)[:20]
