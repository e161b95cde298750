"""What a dialect is, and what it makes of a row."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..envelopes import Entry
from ..settings import DataSettings


@dataclass(frozen=True)
class Reading:
    prompts: list[Any]  # each text, token ids or chat messages; only a completions request has several
    tools: list[dict[str, Any]] | None = None
    settings: Mapping[str, tuple[str, Any]] = field(default_factory=dict)  # by key: vLLM's name, its value
    later_turns: Sequence[str] = ()  # what the user says after each of the model's answers
    answers: Sequence[range] = ()  # the parts of a prompt of token ids that the model wrote
    doubts: Sequence[str] = ()


@dataclass(frozen=True)
class Dialect:
    name: str
    matches: Callable[[Entry], bool]  # for a row that names no endpoint
    read: Callable[[Entry, DataSettings], Reading]
    keys: Sequence[str] = ()  # those that `read` uses, or that change nothing
    renamed: Mapping[str, str] = field(default_factory=dict)  # settings, with vLLM's names for them
