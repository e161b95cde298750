"""A fixed number of request slots, and the round that advances them all."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F

from ..builders import Builder, raise_if_refused
from ..drafters import Drafter
from ..drafters.base import DraftState
from ..graphs import can_capture, capture
from ..sampling import SamplingParams, Stages
from ..target import Target, Verified
from ..target.sampler import Sampler
from ..tree import History, Lattice, Tree, stop_row
from .accept import Accepted, accept, accept_lazily
from .room import Extent, Room

LIMIT_STEP = 256  # Limits are rounded up, so that similar calls can share a batch.


@dataclass(frozen=True)
class Speculation:
    drafter: Drafter
    builder: Builder
    block_size: int

    @property
    def scratch(self) -> int:
        """Places past the anchor that a round may write. A language model's draft takes two blocks."""
        return max(self.builder.budget, 2 * self.block_size + 1)


@dataclass(frozen=True)
class Round:
    """A round's results, on the device. Each replay of a CUDA graph writes to the same tensors."""

    lattice: Lattice | None  # None in plain decoding
    tree: Tree
    accepted: Accepted


@dataclass(frozen=True)
class RoundReport:
    """What a round gave one request, on the host. The request may end before the last of these tokens."""

    token_ids: list[int]
    logprobs: list[float]
    top_logprobs: list[dict[int, float]]  # per token, best first; empty if no request asked for them
    drafted_nothing: bool


class Batch:
    """Buffers are updated in place, so that a CUDA graph can replay `round` until the cache has to grow.

    The device doesn't know where a request ends. It commits whole paths, and the host cuts the last one.
    """

    def __init__(
        self,
        target: Target,
        speculation: Speculation | None,
        size: int,
        length: int | Sequence[int],
        stages: Stages,
        *,
        limit: int | None = None,
        cuda_graphs: bool = False,
    ) -> None:
        """Room for `size` requests of `length` tokens, or of a length each. They may grow to `limit`."""
        lengths = [length] * size if isinstance(length, int) else length
        self.target = target
        self.speculation = speculation
        self.size = size
        self.limit = -(-(limit or max(lengths)) // LIMIT_STEP) * LIMIT_STEP
        self.cuda_graphs = cuda_graphs and can_capture(target.device)
        self.taps = speculation.drafter.taps if speculation else ()
        self.room = Room(lengths, 1 + (speculation.scratch if speculation else 0), target.device)
        self.cache = target.new_paged_cache(self.room.pages)
        self.draft_state = self._new_draft_state(speculation) if speculation else None
        self.sampler = Sampler(size, target.vocab_size, stages, target.device)
        with target.device:
            self.tokens = torch.zeros(size, self.room.pages.capacity, dtype=torch.int64)
            self.position = torch.zeros(size, dtype=torch.int64)  # of the anchor
            self.stop_tokens = torch.tensor([stop_row(())] * size)
            self.running = torch.zeros(size, dtype=torch.bool)
        self.last_round: Round | None = None
        self._replay: Callable[[], object] | None = None
        self._layout = self.room.pages.layout

    def _new_draft_state(self, speculation: Speculation) -> DraftState:
        """A drafter that can't share the pages gets room for the longest that any request may become."""
        drafter = speculation.drafter
        if new_paged_state := getattr(drafter, "new_paged_state", None):
            state: DraftState = new_paged_state(self.room.pages, speculation.block_size)
            return state
        return drafter.new_state(self.size, self.limit + self.room.scratch, speculation.block_size)

    def serves(self, lengths: Sequence[int], limit: int, stages: Stages) -> bool:
        """Whether it is as good as a new batch with these arguments."""
        same_kind = len(lengths) == self.size and stages == self.sampler.stages
        return same_kind and limit <= self.limit and self.room.fits(lengths)

    def history(self, max_position: int) -> History:
        sampler = self.sampler
        drawing = sampler.seed, sampler.temperature, self.stop_tokens
        return History(self.tokens, self.position, max_position, *drawing)

    def round(self, max_position: int) -> Round:
        """Draft, build, verify, accept and commit. `max_position` bounds every slot's position."""
        target = self.target
        history = self.history(max_position)
        if self.speculation and self.draft_state:
            builder = self.speculation.builder
            lattice = self.draft_state.draft(history, builder.width)
            tree = builder(lattice, history, target.kernels)
        else:
            lattice = None
            tree = Tree.chain(history.anchor[:, None])
        verified = target.verify(tree, self.cache, self.position, max_position, self.taps)
        is_lazy = tree.tokens.is_cpu and target.kernels.name != "triton"
        accepted = (accept_lazily if is_lazy else accept)(target, verified, tree, self.sampler)
        self._commit(history, tree, verified, accepted)
        self.last_round = Round(lattice, tree, accepted)
        return self.last_round

    def _commit(self, history: History, tree: Tree, verified: Verified, accepted: Accepted) -> None:
        path = accepted.path
        count = accepted.length * self.running
        self.target.commit(verified, path, count, in_place=tree.max_depth == 0)
        if self.draft_state:
            taps = verified.taps[verified.step.nodes.requests, path]
            self.draft_state.commit(history, tree.tokens.gather(1, path), taps, count)
        steps = torch.arange(1, path.shape[1] + 1, device=path.device)
        self.sampler.record(accepted.tokens, steps <= count[:, None])
        self.tokens.scatter_(1, self.position[:, None] + steps, accepted.tokens)
        self.position += count

    def step(self) -> dict[int, RoundReport]:
        """Run a round, and wait for it. Returns a report for each slot that holds a request."""
        self.room.prepare_round()
        self._follow_pool()
        extents = {slot: extent for slot, extent in enumerate(self.room.extents) if extent}
        if self.cuda_graphs:
            self._replay = self._replay or self._capture()
            self._replay()
        else:
            self.round(max(extent.current for extent in extents.values()) - 1)
        reports = self.read_reports()
        for slot, extent in extents.items():
            extent.current += len(reports[slot].token_ids)
        return {slot: reports[slot] for slot in extents}

    def read_reports(self) -> list[RoundReport]:
        """The last round's report for every slot. This is where the host waits for the device."""
        assert self.last_round is not None
        lattice, accepted = self.last_round.lattice, self.last_round.accepted
        lengths = accepted.length.tolist()
        raise_if_refused(self.speculation.builder if self.speculation else None)
        tokens = accepted.tokens.tolist()
        logprobs = accepted.logprobs.tolist()
        best_logq = [-torch.inf] * self.size if lattice is None else lattice.logq[:, 0, 0, 0].tolist()
        return [
            RoundReport(
                token_ids=tokens[slot][:length],
                logprobs=logprobs[slot][:length],
                top_logprobs=_top_logprobs(accepted, slot, length),
                drafted_nothing=best_logq[slot] == -torch.inf,
            )
            for slot, length in enumerate(lengths)
        ]

    def _capture(self) -> Callable[[], object]:
        """Capturing runs trial rounds. With no slot running, they commit nothing."""
        running = self.running.clone()
        self.running.zero_()
        max_position = min(self.room.pages.capacity - self.room.scratch, self.limit)
        replay = capture(partial(self.round, max_position), self.target.device)
        self.running.copy_(running)
        return replay

    def _follow_pool(self) -> None:
        """After the pool has grown, widen the token buffer and drop the graph, whose addresses are stale."""
        pages = self.room.pages
        if self._layout != pages.layout:
            self._layout = pages.layout
            self._replay = None
            self.tokens = F.pad(self.tokens, (0, pages.capacity - self.tokens.shape[1]))

    def admit(self, slot: int, prompt: list[int], params: SamplingParams, seed: int, chunk: int) -> None:
        """Prefill all but the prompt's last token. That is the first anchor, so rounds emit every token."""
        self.seat(slot, prompt, params, seed)
        cache = self.cache.slot(slot)
        for start in range(0, len(prompt) - 1, chunk):
            tokens = self.tokens[slot : slot + 1, start : min(start + chunk, len(prompt) - 1)]
            taps = self.target.prefill(tokens, cache, start, self.taps).taps
            if self.draft_state:
                self.draft_state.prefill(slot, start, tokens, taps)

    def seat(self, slot: int, prompt: list[int], params: SamplingParams, seed: int) -> None:
        """Give a request a slot with empty caches."""
        self.room.enter(slot, extent_of(prompt, params, self.target))
        self._follow_pool()
        self.cache.slot(slot).clear()
        if self.draft_state:
            self.draft_state.reset(slot)
        tokens = torch.tensor(prompt, device=self.target.device)
        # As in vLLM, `min_tokens` holds back the model's own stop tokens even with `ignore_eos`.
        stop_ids = [*(params.stop_token_ids or ()), *self.target.stop_ids]
        self.sampler.admit(slot, params, seed, tokens, [i for i in stop_ids if i < self.target.vocab_size])
        self.stop_tokens[slot] = tokens.new_tensor(stop_row(params.ending_ids(self.target.stop_ids)))
        self.tokens[slot, : len(prompt)] = tokens
        self.position[slot] = len(prompt) - 1
        self.running[slot] = True

    def release(self, slot: int) -> None:
        self.room.leave(slot)
        self.position[slot] = 0
        self.running[slot] = False


def extent_of(prompt: Sequence[int], params: SamplingParams, target: Target) -> Extent:
    limit = min(len(prompt) + params.max_tokens, target.max_length)
    return Extent(prompt=len(prompt), limit=limit, current=len(prompt))


def _top_logprobs(accepted: Accepted, slot: int, length: int) -> list[dict[int, float]]:
    if accepted.top is None:
        return []
    logprobs, tokens = (column[slot, :length].tolist() for column in accepted.top)
    return [dict(zip(*position, strict=True)) for position in zip(tokens, logprobs, strict=True)]
