"""What recording asks of the models, and the standalone engine's answers. vLLM can give them too."""

import secrets
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import torch

from ddtree.drafters import Drafter
from ddtree.drafters.block import BlockDrafter
from ddtree.drafters.recording import Turn, candidates_by_turn
from ddtree.engine import Engine
from ddtree.hub import CONFIG_FILES, locate, read_json
from ddtree.recordings.facts import DrafterFacts
from ddtree.sampling import SamplingParams
from ddtree.target import Target
from ddtree.training.answers import Answer, score
from ddtree.tree import Lattice


def text_config(checkpoint: str) -> dict[str, Any]:
    """The language model's part of a config.json. No weights are fetched."""
    config = read_json(locate(checkpoint, CONFIG_FILES) / "config.json")
    return dict(config.get("text_config") or config)


def with_seed(params: SamplingParams) -> SamplingParams:
    return replace(params, seed=secrets.randbits(63)) if params.seed is None else params


class Backend(Protocol):
    def facts(self, block_size: int | None) -> DrafterFacts:
        """None is the drafter's own block size."""

    def takes_shortlist(self) -> bool: ...

    def continuations(
        self, prompts: Sequence[list[int]], params: Sequence[SamplingParams]
    ) -> Iterator[tuple[int, list[int], str]]:
        """Each prompt's index with its plainly decoded tokens and text, as it ends. All need a seed."""

    def candidates(self, turns: Sequence[Turn]) -> Iterator[dict[int, Lattice]]:
        """For each turn of one conversation, its lattices by block size, on the host."""

    def score(self, prompt: list[int], output: list[int]) -> Answer:
        """The text, with the target's top predictions along its output."""


@dataclass(frozen=True)
class EngineBackend:
    target: Target
    drafter: Drafter | None
    tokenizer: Any = None
    batch_size: int = 32
    cuda_graphs: bool = True
    scored_taps: tuple[int, ...] = ()  # the layers whose output `score` keeps

    def facts(self, block_size: int | None) -> DrafterFacts:
        assert self.drafter is not None
        return DrafterFacts.of(self.drafter, block_size)

    def takes_shortlist(self) -> bool:
        return isinstance(self.drafter, BlockDrafter) and self.drafter.takes_shortlist

    def continuations(
        self, prompts: Sequence[list[int]], params: Sequence[SamplingParams]
    ) -> Iterator[tuple[int, list[int], str]]:
        engine = Engine(self.target, self.tokenizer, batch_size=self.batch_size, cuda_graphs=self.cuda_graphs)
        for index, output in engine.as_completed(prompts, params):
            yield index, output.token_ids, output.text

    @torch.inference_mode()
    def candidates(self, turns: Sequence[Turn]) -> Iterator[dict[int, Lattice]]:
        assert self.drafter is not None
        yield from candidates_by_turn(self.target, self.drafter, turns)

    def score(self, prompt: list[int], output: list[int]) -> Answer:
        return score(self.target, prompt, output, self.scored_taps)
