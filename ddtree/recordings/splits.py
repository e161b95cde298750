"""What results are split by: reasoning and tool calls within a text, and the fields of the prompts' rows."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ddtree.errors import DDTreeError

REASONING_MARKERS = ("<think>", "</think>")
TOOL_CALL_MARKERS = ("<tool_call>", "</tool_call>")
MARKERS = REASONING_MARKERS + TOOL_CALL_MARKERS
BUILT_IN_SPLITS = ("data set", "context", "phase", "content")
FEW_VALUES = 12  # A field with more is split by only on request.
# Reports get sent to others, so unless `split_by` names a field, it must be one of these.
CATEGORIES = {
    *("category", "subcategory", "subject", "topic", "domain", "task", "task_type", "type", "kind", "label"),
    *("source", "dataset", "subset", "split", "level", "difficulty", "language", "lang", "model"),
}
# An e-mail or network address, a host, a path, a key or a long number, even under such a name
IDENTIFYING = re.compile(r"@|:.*:|://|^[/~]|\d+\.\d+\.\d+|\.[a-z]{2,}\b|[0-9a-f]{8}|\d{5}|[^\W_]{24}", re.I)
FREE_TEXT = re.compile(r"(\S+\s+){4}|\d{3}[- ]\d{4}")  # five words or more, or a telephone number
NO_VALUE = "(none)"
Pair = tuple[int, int]  # the ids of an opening and a closing token


@dataclass(frozen=True)
class Markers:
    """None where the vocabulary has no such tokens."""

    reasoning: Pair | None = None
    tool_call: Pair | None = None

    @classmethod
    def of(cls, tokenizer: Any) -> "Markers":
        return cls.in_vocabulary(tokenizer.get_vocab() if tokenizer else {})

    @classmethod
    def in_vocabulary(cls, vocabulary: Mapping[str, int]) -> "Markers":
        def pair(opening: str, closing: str) -> Pair | None:
            if opening in vocabulary and closing in vocabulary:
                return vocabulary[opening], vocabulary[closing]
            return None

        return cls(pair(*REASONING_MARKERS), pair(*TOOL_CALL_MARKERS))

    def label(self, tokens: Sequence[int], prompt_length: int) -> dict[str, np.ndarray]:
        """For each kind of split, the label [A] of what follows each anchor. A prompt may open a span."""
        anchors = slice(prompt_length - 1, -1)
        labels = {"phase": np.where(_inside(tokens, self.reasoning)[anchors], "reasoning", "answer")}
        if self.tool_call:
            labels["content"] = np.where(_inside(tokens, self.tool_call)[anchors], "tool call", "prose")
        return labels


def _inside(tokens: Sequence[int], pair: Pair | None) -> np.ndarray:
    """[S]: whether the last marker up to each token is the opening one."""
    if pair is None:
        return np.zeros(len(tokens), bool)
    ids = np.asarray(tokens)
    positions = np.arange(len(tokens))
    opened, closed = (np.maximum.accumulate(np.where(ids == marker, positions, -1)) for marker in pair)
    return opened > closed


def field_labels(rows: Sequence[Mapping[str, str]], names: Sequence[str] | None) -> list[dict[str, str]]:
    """Each row's label for each field in `names`. None takes the known categories that have a few values."""
    present = list(dict.fromkeys(name for row in rows for name in row))
    if names is None:
        names = [name for name in present if _is_category(name, [row.get(name) for row in rows])]
    wanted = [name.lower() for name in names]  # as the rows' own names are
    if missing := [name for name in wanted if name not in present]:
        known = f"they have {', '.join(present)}" if present else "they have none"
        raise DDTreeError(f"split_by: no row of the prompts has a short field {missing[0]!r}; {known}")
    return [{name: row.get(name, NO_VALUE) for name in wanted} for row in rows]


def _is_category(name: str, labels: Sequence[str | None]) -> bool:
    values = set(labels)
    are_few = 1 < len(values) <= min(FEW_VALUES, len(labels) - 1)
    is_known = name.rpartition(".")[2] in CATEGORIES
    is_personal = any(IDENTIFYING.search(value) or FREE_TEXT.search(value) for value in values if value)
    return is_known and are_few and not is_personal


def split_name(field: str) -> str:
    return f"field {field}" if field in BUILT_IN_SPLITS else field
