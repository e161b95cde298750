"""What recording asks of the models, and the standalone engine's answers. vLLM can give them too."""

import secrets
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from ddtree.drafters import Drafter
from ddtree.drafters.block import BlockDrafter
from ddtree.drafters.recording import candidates_along, joined_on_cpu
from ddtree.engine import Engine
from ddtree.recordings.facts import DrafterFacts
from ddtree.sampling import SamplingParams
from ddtree.target import Target
from ddtree.training.answers import Answer, score
from ddtree.tree import Lattice

CHUNK = 256  # tokens in one pass of the target
KEPT_TAPS = 2048  # The target reads a longer text again for each block size, so that memory stays flat.


class Continued(NamedTuple):
    token_ids: list[int]
    text: str


def with_seed(params: SamplingParams) -> SamplingParams:
    return replace(params, seed=secrets.randbits(63)) if params.seed is None else params


class Backend(Protocol):
    def facts(self, block_size: int | None) -> DrafterFacts:
        """None is the drafter's own block size."""

    def takes_shortlist(self) -> bool: ...

    def continuations(
        self, prompts: Sequence[list[int]], params: Sequence[SamplingParams]
    ) -> Iterator[tuple[int, Continued]]:
        """Each prompt's index and its plainly decoded output, as it ends. Every request has a seed."""

    def candidates(
        self, tokens: Tensor, first: int, widths: Mapping[int, int]
    ) -> Iterator[tuple[int, Lattice]]:
        """For each block size, the lattices at the positions of tokens [S] from `first`, on the host."""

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
    ) -> Iterator[tuple[int, Continued]]:
        engine = Engine(self.target, self.tokenizer, batch_size=self.batch_size, cuda_graphs=self.cuda_graphs)
        for index, output in engine.as_completed(prompts, params):
            yield index, Continued(output.token_ids, output.text)

    @torch.inference_mode()
    def candidates(
        self, tokens: Tensor, first: int, widths: Mapping[int, int]
    ) -> Iterator[tuple[int, Lattice]]:
        """Each block size is its own pass of the drafter."""
        drafter = self.drafter
        assert drafter is not None
        tokens = tokens.to(self.target.device)
        is_short = len(tokens) <= KEPT_TAPS
        kept = list(self._taps(tokens, drafter.taps)) if is_short else []
        for size, width in widths.items():
            taps = kept if is_short else self._taps(tokens, drafter.taps)
            yield size, joined_on_cpu(candidates_along(drafter, tokens, taps, first, size, width))

    def score(self, prompt: list[int], output: list[int]) -> Answer:
        return score(self.target, prompt, output, self.scored_taps)

    def _taps(self, tokens: Tensor, layers: tuple[int, ...]) -> Iterator[Tensor]:
        """The output of the target's `layers` along tokens [S], in chunks [n, width] made on demand."""
        if layers:
            cache = self.target.new_cache(1, len(tokens))
            for start in range(0, len(tokens), CHUNK):
                yield self.target.prefill(tokens[None, start : start + CHUNK], cache, start, layers).taps[0]
