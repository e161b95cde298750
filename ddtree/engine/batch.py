"""A fixed number of request slots, and the round that advances them all."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..builders import Builder
from ..drafters import Drafter
from ..sampling import SamplingParams, Stages
from ..target import Target
from ..tree import History, Tree
from .accept import accept, accept_lazily
from .sampler import Sampler


@dataclass(frozen=True)
class Speculation:
    drafter: Drafter
    builder: Builder
    block_size: int


class Batch:
    """Every buffer is allocated once and updated in place, so that a CUDA graph can replay `round`."""

    def __init__(
        self, target: Target, speculation: Speculation | None, size: int, length: int, stages: Stages
    ) -> None:
        """Room for `size` requests of up to `length` tokens, prompt and output together."""
        self.target, self.speculation, self.size, self.length = target, speculation, size, length
        self.taps = speculation.drafter.taps if speculation else ()
        capacity, self.draft_state = length + 1, None
        if speculation:  # a finished request still writes a tree and a block past its end
            capacity += max(speculation.builder.budget, speculation.block_size)
            self.draft_state = speculation.drafter.new_state(size, capacity, speculation.block_size)
        self.cache = target.new_cache(size, capacity)
        self.sampler = Sampler(size, target.vocab_size, stages, target.device)
        with target.device:
            self.tokens = torch.zeros(size, capacity, dtype=torch.int64)
            self.logprobs = torch.zeros(size, capacity)
            self.position = torch.zeros(size, dtype=torch.int64)  # of the anchor
            self.remaining = torch.zeros(size, dtype=torch.int64)  # tokens; 0 in a finished or empty slot
            self.is_stop = torch.zeros(size, target.vocab_size, dtype=torch.bool)
            self.report = torch.zeros(3, size, dtype=torch.int64)  # of the last round; see `round`

    def admit(self, slot: int, prompt: list[int], params: SamplingParams, seed: int, chunk: int) -> None:
        """Prefill all but the prompt's last token. That is the first anchor, so rounds emit every token."""
        tokens = torch.tensor(prompt, device=self.target.device)
        cache = self.cache.slot(slot)
        cache.clear()
        if self.draft_state:
            self.draft_state.reset(slot)
        for start in range(0, len(prompt) - 1, chunk):
            part = tokens[None, start : min(start + chunk, len(prompt) - 1)]
            taps = self.target.prefill(part, cache, start, self.taps).taps
            if self.draft_state:
                self.draft_state.prefill(slot, start, part, taps)
        self.sampler.admit(slot, params, seed, tokens)
        self.tokens[slot, : len(prompt)] = tokens
        self.position[slot] = len(prompt) - 1
        self.remaining[slot] = min(params.max_tokens, self.target.max_length - len(prompt))
        stops = [*(params.stop_token_ids or ()), *(() if params.ignore_eos else self.target.stop_ids)]
        self.is_stop[slot] = False
        self.is_stop[slot, [i for i in stops if i < self.target.vocab_size]] = True

    def round(self, max_position: int) -> Tree:
        """Draft, build, verify, accept and commit. `max_position` bounds every slot's position.

        Leaves in `report`, per slot: tokens emitted, tokens remaining, and whether the draft was empty.
        """
        target, sampler = self.target, self.sampler
        history = History(
            self.tokens, self.position, max_position, sampler.seed, sampler.temperature[:, 0, 0]
        )
        tree, empty = self._draft(history)
        verified = target.verify(tree, self.cache, self.position, max_position, self.taps)
        walk = accept_lazily if tree.tokens.is_cpu and target.kernels.name != "triton" else accept
        path, count, tokens, logprobs = walk(target, verified, tree, sampler)

        steps = torch.arange(path.shape[1], device=path.device)
        count = count.minimum(self.remaining)
        stop = self.is_stop.gather(1, tokens) & (steps < count[:, None])
        count = count.minimum(torch.where(stop, steps + 1, len(steps)).amin(1))

        target.commit(verified, path, count, in_place=tree.max_depth == 0)
        if self.draft_state:
            taps = verified.taps[verified.step.nodes.requests, path]
            self.draft_state.commit(history, tree.tokens.gather(1, path), taps, count)
        sampler.record(tokens, steps < count[:, None])
        after = self.position[:, None] + 1 + steps
        self.tokens.scatter_(1, after, tokens)
        self.logprobs.scatter_(1, after, logprobs)
        self.position += count
        self.remaining.copy_(torch.where(stop.any(1), 0, self.remaining - count))
        self.report.copy_(torch.stack([count, self.remaining, empty.long()]))
        return tree

    def _draft(self, history: History) -> tuple[Tree, Tensor]:
        """The tree, and [B] whether the drafter offered nothing."""
        if self.speculation is None or self.draft_state is None:
            return Tree.chain(history.anchor[:, None]), torch.ones_like(history.position)
        builder = self.speculation.builder
        lattice = self.draft_state.draft(history, builder.width)
        return builder(lattice, history, self.target.kernels), lattice.logq[:, 0, 0, 0].isneginf()

    def output(self, slot: int, start: int, count: int) -> tuple[Tensor, Tensor]:
        """`count` tokens of a slot from position `start`, and their log-probabilities."""
        return self.tokens[slot, start : start + count], self.logprobs[slot, start : start + count]
