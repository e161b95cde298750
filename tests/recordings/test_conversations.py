"""Which requests belong together, going by their tokens."""

import random
from itertools import chain

import pytest

from ddtree.recordings.conversations import conversations

END, USER, ASSISTANT, EMPTY_THOUGHT = [1], [2, 3], [1, 2, 4], [5, 6, 7, 8]


def words(rng, count):
    return [rng.randrange(10, 50_000) for _ in range(count)]


def chat(rng, system, habit):
    """Five turns as (tokens, prompt length). `habit` is how the client builds its prompts."""
    history = []
    for _ in range(5):
        history.append([*USER, *words(rng, 20)])
        clock = words(rng, 3) if habit == "tells the time" else []
        kept = history[-3:] if habit == "drops early turns" else history
        prompt = [*clock, *system, *chain(*kept), *ASSISTANT, *EMPTY_THOUGHT]
        reply = words(rng, 3 if habit == "short replies" else 40)
        for _ in range(2 if habit == "retries" else 1):
            yield [*prompt, *words(rng, 30), *reply, *END], len(prompt)  # The reasoning is never sent back.
        history.append([*ASSISTANT, *reply, *END])


@pytest.mark.parametrize("habit", ["short replies", "retries", "tells the time", "drops early turns"])
def test_turns_go_together_and_a_system_prompt_joins_nobody(habit):
    rng = random.Random(0)
    system = words(rng, 500)
    requests = [(number, text) for number in range(6) for text in chat(rng, system, habit)]
    rng.shuffle(requests)
    groups = conversations(requests, lambda request: request[1])
    assert sorted(sorted({requests[index][0] for index in group}) for group in groups) == [
        [n] for n in range(6)
    ]


def test_an_answer_that_ends_with_shared_text_joins_nobody():
    rng = random.Random(0)
    system, farewell = words(rng, 100), words(rng, 40)
    answers = [system[:50], farewell, farewell, words(rng, 40)]
    prompts = [system + words(rng, 9) for _ in range(3)] + [system + farewell]
    texts = [(prompt + answer + END, len(prompt)) for prompt, answer in zip(prompts, answers, strict=True)]
    assert conversations(texts, lambda text: text) == [[0], [1], [2], [3]]
    assert conversations(texts, lambda text: text, ["a", None, None, "a"]) == [[0, 3], [1], [2]]
