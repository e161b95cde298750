"""Telling from token ids alone which requests belong to one conversation.

A request goes with another if its prompt repeats or continues the other's, as retries and later turns do, or
if it quotes the end of the other's answer. The second holds where the first doesn't: when the system prompt
tells the time, or early turns are dropped. Requests that share only a system prompt stay apart.

Texts are compared by 64-bit hashes, so that only one is in memory at a time.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple, TypeVar

import numpy as np

Item = TypeVar("Item")

# A template may end a prompt with this many tokens, such as an empty thought, that later turns leave out.
PASSING_TOKENS = 4
QUOTED_TOKENS = 32  # a power of two
FACTOR = 0x9E3779B97F4A7C15  # odd, so that no power of it is 0 in 64 bits


class _Marks(NamedTuple):
    """What later requests may repeat of one request."""

    prompt: int
    lasting_prompt: int  # without the passing tokens
    prompt_ending: bytes  # those, and the token before them
    answer_ending: int | None


def conversations(
    requests: Sequence[Item],
    text_of: Callable[[Item], tuple[Any, int]],
    names: Iterable[Hashable | None] = (),
) -> list[list[int]]:
    """The requests' indices by conversation, each in rising order.

    `text_of` gives a request's tokens, with its answer if it has one, and its prompt's length. `names` has
    what a log calls each request's conversation, where it says.
    """
    from networkx.utils import UnionFind  # slow to import

    def text_at(index: int) -> tuple[np.ndarray, int]:
        tokens, prompt_length = text_of(requests[index])
        return np.asarray(tokens).astype(np.uint64) + np.uint64(1), prompt_length  # A 0 would add nothing.

    first_named: dict[Hashable, int] = {}
    named = [(index, first_named.setdefault(name, index)) for index, name in enumerate(names) if name]
    groups = UnionFind(range(len(requests)))
    for pair in chain(named, _links(len(requests), text_at)):
        groups.union(*pair)
    return sorted(map(sorted, groups.to_sets()))


def _links(count: int, text_at: Callable[[int], tuple[np.ndarray, int]]) -> Iterator[tuple[int, int]]:
    """Pairs of requests that belong together."""
    marks = [_marks(*text_at(index)) for index in range(count)]
    # An ending that different prompts share is a template's.
    shared = Counter({each.prompt: each.prompt_ending for each in marks}.values())
    openings = [each.lasting_prompt if shared[each.prompt_ending] > 1 else each.prompt for each in marks]
    opener = {opening: index for index, opening in enumerate(openings)}
    # An ending that several answers share is a habit of the model's, and says nothing.
    habits = Counter(each.answer_ending for each in marks)
    endings = [each.answer_ending if habits[each.answer_ending] == 1 else None for each in marks]
    author = {ending: index for index, ending in enumerate(endings) if ending is not None}

    quoters = defaultdict(list)
    for index in range(count):
        tokens, prompt_length = text_at(index)
        prompt = tokens[:prompt_length]
        yield from ((index, opener[each]) for each in opener.keys() & _prefix_hashes(prompt).tolist())
        for ending in author.keys() & _window_hashes(prompt).tolist():
            quoters[author[ending]].append(index)
    for quoted, indices in quoters.items():
        if quoted not in indices:  # Otherwise it only copied its own prompt, which others may share.
            yield from ((index, quoted) for index in indices)


def _marks(tokens: np.ndarray, prompt_length: int) -> _Marks:
    prompt = tokens[:prompt_length]
    prefixes = _prefix_hashes(prompt)
    lasting = prefixes[-1 - PASSING_TOKENS] if prompt_length > PASSING_TOKENS else prefixes[-1]
    answer = tokens[prompt_length:-1]  # A template may write another token in place of the last.
    ending = _window_hashes(answer[-QUOTED_TOKENS:]).tolist()
    prompt_ending = prompt[-1 - PASSING_TOKENS :].tobytes()
    return _Marks(int(prefixes[-1]), int(lasting), prompt_ending, ending[0] if ending else None)


def _prefix_hashes(tokens: np.ndarray) -> np.ndarray:
    """[S]: of the tokens up to each one."""
    powers = np.full(len(tokens), FACTOR, np.uint64).cumprod()
    return (tokens * powers).cumsum()


def _window_hashes(tokens: np.ndarray) -> np.ndarray:
    """Of every QUOTED_TOKENS tokens in a row. Each pass joins two runs into one of twice the length."""
    hashes = tokens
    length = 1
    while length < QUOTED_TOKENS:
        hashes = hashes[:-length] * np.uint64(pow(FACTOR, length, 2**64)) + hashes[length:]
        length *= 2
    return hashes
