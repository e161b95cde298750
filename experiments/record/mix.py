"""The prompts that a drafter or an adaptive head learns from, mixed from several files."""

import random
from collections.abc import Sequence

from pydantic import Field

from ddtree.errors import DDTreeError
from ddtree.experiments.data import Example, Request, load_examples
from ddtree.experiments.harness.schema import Count, Section
from ddtree.experiments.harness.settings import Settings
from ddtree.files import sha256_of
from ddtree.recordings.conversations import conversations as group_conversations

from .turns import announce, make_encoder


class WeightedSource(Section):
    path: str
    weight: float = Field(gt=0)


class PromptMix(Section):
    """The keys that `train` and `fit` share."""

    sources: list[WeightedSource]
    prompts: Count
    max_prompt_tokens: Count
    max_tokens: Count
    seed: int
    salted: bool = False  # whether to learn from requests that had a `cache_salt`


def mix_prompts(mix: PromptMix, group: str, settings: Settings, key: str = "sources") -> list[Request]:
    """Shuffle each source, and interleave them in proportion to their weights for as long as each lasts.

    `group` is the key of `mix`, and `key` the one in it that named the sources, for messages.
    """
    if not mix.sources:
        raise DDTreeError(f"name the prompts to learn from: '{group}.sources=[{{path:FILE,weight:1}}]'")
    queue = []
    for source in mix.sources:
        examples = load_examples(settings.data.for_file(source.path))
        random.Random(mix.seed).shuffle(examples)
        queue += [((rank + 0.5) / source.weight, example) for rank, example in enumerate(examples)]
    queue.sort(key=lambda entry: entry[0])
    # A request with a salt has asked to share nothing with others, and all share a head or a drafter.
    if not mix.salted and (salted := sum(example.is_salted for _, example in queue)):
        queue = [(rank, example) for rank, example in queue if not example.is_salted]
        rule = f"have a cache_salt, and are left out unless {group}.salted=true"
        if not queue:
            raise DDTreeError(f"all rows of {group}.{key} {rule}")
        print(f"private: {salted:,} rows of {group}.{key} {rule}")

    encoder = make_encoder(settings.target.checkpoint, settings.data)
    requests: list[Request] = []
    taken: list[Example] = []
    too_long = 0
    for _, example in queue:
        taken.append(example)
        requests += (fitting := encoder.requests(example, mix.max_prompt_tokens))
        too_long += max(len(example.answers), 1) - len(fitting)
        if len(requests) >= mix.prompts:
            break
    del requests[mix.prompts :]
    if not requests:
        raise DDTreeError(f"{group}.{key} hold no prompt of at most {mix.max_prompt_tokens} tokens")

    encoder.warn_of_rendered_text(taken)
    announce(requests, cut_turns=sum(example.cut_turns for example in taken if example.answers))
    if cut := sum(len(request.answer or ()) > mix.max_tokens for request in requests):
        print(f"         {cut:,} answers are cut to {group}.max_tokens={mix.max_tokens}")
    if too_long:
        print(f"         {too_long:,} more are left out, being longer than {group}.max_prompt_tokens")
    return requests


def conversations(requests: Sequence[Request]) -> list[list[int]]:
    """The requests' indices by conversation, in the order of their prompts, which no shuffle changes."""

    def text_of(request: Request) -> tuple[list[int], int]:
        return request.ids + (request.answer or []), request.shared + len(request.new_ids)

    groups = group_conversations(requests, text_of, [request.conversation for request in requests])
    return sorted(groups, key=lambda group: requests[group[0]].ids)


def conversation_numbers(requests: Sequence[Request]) -> list[int]:
    """For each request, a number that its conversation alone has."""
    numbers = {index: number for number, group in enumerate(conversations(requests)) for index in group}
    return [numbers[index] for index in range(len(requests))]


def mix_digest(requests: Sequence[Request]) -> str:
    return sha256_of([request.content for request in requests])
