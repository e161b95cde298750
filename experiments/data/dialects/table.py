"""Plain tables: a text or a list of turns, with Alpaca's `input` and `history`."""

import re
from collections.abc import Iterator
from typing import Any

from ..envelopes import Entry
from ..faults import Fault
from ..row import Row, objects_in, plain_key, read_list
from ..settings import DataSettings
from .conversation import Reading, read_messages, read_tools

TURNS_AS_TEXT = re.compile(r"""\[(["']).*\1\]""", re.DOTALL)


def read(entry: Entry, data: DataSettings) -> Reading:
    text, *later = turns = (entry.prompt or [""]) if isinstance(entry.prompt, list) else [entry.prompt]
    if not all(isinstance(turn, str) for turn in turns):
        kinds = " and ".join(sorted({type(turn).__name__ for turn in turns}))
        raise Fault(f"`{entry.field}` must hold text, a list of turns, messages or token ids, not {kinds}")
    if plain_key(entry.field) == "instruction" and (extra := _alpaca_input(entry)):
        text = f"{text}\n\n{extra}"
    if not all(turn.strip() for turn in (text, *later)):
        raise Fault("a later turn is empty" if text.strip() else "the prompt is empty")
    if later and data.turns != 1 and (not data.chat or data.answers == "logged"):
        cause = "have no logged answers" if data.chat else "need a chat template"
        raise Fault(f"later turns {cause}; set data.turns=1")
    doubts = list(_doubts(entry, data, len(turns)))
    if not data.chat:
        return Reading("table", [text], later_turns=later, doubts=doubts)
    messages = [*_history(entry.get("history")), {"role": "user", "content": text}]
    return Reading("table", [messages], read_tools(entry), later_turns=later, doubts=doubts)


def _alpaca_input(row: Row) -> str:
    instances = objects_in(row.get("instances"))  # Self-Instruct's form
    holder = Row(instances[0]) if instances else row
    values = (holder.get(name) for name in ("input", "context"))
    return next((str(value) for value in values if value not in (None, "", [], {})), "")


def _history(cell: Any) -> list[dict[str, Any]]:
    """From a list of [question, answer] pairs, or of messages."""
    items = read_list("history", cell) if isinstance(cell, list) or str(cell).startswith("[") else []
    if items == objects_in(items):
        return read_messages(items)
    if not all(isinstance(pair, list) and list(map(type, pair)) == [str, str] for pair in items):
        raise Fault("`history` must be a list of [question, answer] pairs")
    said = (zip(("user", "assistant"), pair, strict=True) for pair in items)
    return [{"role": role, "content": text} for pair in said for role, text in pair]


def _doubts(entry: Entry, data: DataSettings, turns: int) -> Iterator[str]:
    name = plain_key(entry.field)
    if data.chat and name == "prompt" and entry.is_request:
        yield "this may be a completions request, and gets the template; data.chat=false passes it as it is"
    if name == "input" and "instruction" in entry.keys and not data.field:
        yield "`instruction` has no value, so `input` alone is the prompt"
    if name != "turns" and turns > (data.turns or turns) and not data.field:
        cause = f"the list in `{name}` is read as one conversation's turns, of which data.turns keeps"
        yield f"{cause} {data.turns}; separate prompts need a row each"
    if name != "turns" and isinstance(entry.prompt, str) and TURNS_AS_TEXT.fullmatch(entry.prompt):
        yield f"`{name}` looks like a list, and is read as text; turns go in `turns`"
