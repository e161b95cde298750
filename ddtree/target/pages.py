"""Paged storage for keys and values, so that memory follows the tokens in use.

One block table serves the target and the drafter: page p of every stack belongs to the same request.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

PAGE_SIZE = 32  # FlashAttention needs a multiple of 16.

# A CPU attends for a whole batch in one call only if its requests have equal room. They get that as long as
# it adds no more than this share, and this many tokens a request.
DENSE_SHARE = 0.25
DENSE_TOKENS = 256


@dataclass
class Stack:
    """The keys and values of some layers that have the same heads. `Pages.lay_out` replaces both tensors."""

    # [layers, 2, KV heads, pages, page size, head size], so that consecutive pages are one slice of a head.
    pool: Tensor
    # The pool as kernels take it: [layers, 2, pages, KV heads, page size, head size]. With no block table,
    # each slot is one long page.
    kv: Tensor = field(init=False)


class Pages:
    """The pages that each slot of a batch holds, and the stacks that they index."""

    def __init__(self, lengths: Sequence[int], device: torch.device, dense: bool | None = None) -> None:
        """A pool that can hold a request of each of `lengths` tokens at once, with a slot for each.

        A dense pool gives every slot the same room for good, and needs no table. None chooses.
        """
        self.device = device
        self.stacks: list[Stack] = []
        self.held: list[list[int]] = [[] for _ in lengths]  # each slot's pages, in order
        self.layout = 0  # counts the calls of `lay_out`
        self._free: list[int] = []  # in rising order
        self._always_dense = dense
        self.lay_out(lengths)

    @classmethod
    def dense(cls, slots: int, capacity: int, device: torch.device) -> "Pages":
        return cls([capacity] * slots, device, dense=True)

    @property
    def capacity(self) -> int:
        """The most tokens that one slot can hold."""
        return self._widest * PAGE_SIZE

    @property
    def tokens(self) -> int:
        """The tokens that the whole pool can hold."""
        return self._count * PAGE_SIZE

    @property
    def nbytes(self) -> int:
        return sum(stack.pool.nbytes for stack in self.stacks)

    def allocate(self, layers: int, kv_heads: int, head_dim: int, dtype: torch.dtype) -> Stack:
        """A new stack, which follows this pool from now on."""
        shape = (layers, 2, kv_heads, 0, PAGE_SIZE, head_dim)
        stack = Stack(torch.empty(shape, dtype=dtype, device=self.device))
        self._resize(stack, sources=[], destinations=[])
        self.stacks.append(stack)
        return stack

    def fits(self, lengths: Sequence[int]) -> bool:
        """Whether requests of these lengths could be held at once."""
        counts = [_pages_for(length) for length in lengths]
        return max(counts) <= self._widest and sum(counts) <= self._count

    def reserve(self, slot: int, length: int) -> bool:
        """Let a slot hold `length` tokens. False means that the pool must be laid out again first."""
        held = self.held[slot]
        missing = _pages_for(length) - len(held)
        if missing <= 0:
            return True
        if missing > len(self._free) or length > self.capacity:
            return False
        pages = self._take(missing, after=held[-1] if held else None)
        held += pages
        # A mask doesn't hide a NaN that the last request left, or that was never initialised.
        indices = self._indices(pages)
        for stack in self.stacks:
            stack.pool.index_fill_(3, indices, 0)
        self._write_table(slot)
        return True

    def release(self, slot: int) -> None:
        if self.table is not None:
            self._free = sorted(self._free + self.held[slot])
            self.held[slot] = []

    def lay_out(self, lengths: Sequence[int]) -> None:
        """Move to a pool in which slot i can hold lengths[i] tokens, keeping what it holds of those.

        The table and every stack get new tensors, so a CUDA graph must be captured again.
        """
        counts = [_pages_for(length) for length in lengths]
        dense = self._suits_dense(counts) if self._always_dense is None else self._always_dense
        if dense:
            counts = [max(counts)] * len(counts)
        sources: list[int] = []
        destinations: list[int] = []
        first = 0
        for slot, count in enumerate(counts):
            kept = self.held[slot][:count]
            sources += kept
            destinations += range(first, first + len(kept))
            self.held[slot] = list(range(first, first + (count if dense else len(kept))))
            first += count
        self.layout += 1
        self._count = sum(counts)
        self._widest = max(counts)
        self._free = [] if dense else sorted(set(range(self._count)) - set(destinations))

        self.table: Tensor | None = None  # [slots, pages] int32
        if not dense:
            self.table = torch.zeros(len(counts), self._widest, dtype=torch.int32, device=self.device)
            for slot in range(len(counts)):
                self._write_table(slot)
        for stack in self.stacks:
            self._resize(stack, sources, destinations)

    def _suits_dense(self, counts: list[int]) -> bool:
        allowed = (1 + DENSE_SHARE) * sum(counts) + len(counts) * DENSE_TOKENS / PAGE_SIZE
        return self.device.type == "cpu" and len(counts) * max(counts) <= allowed

    def _take(self, count: int, after: int | None) -> list[int]:
        """Consecutive pages if there are any, since a CPU reads those with no copy; best, next to `after`."""
        free = self._free
        runs = [i for i in range(len(free) - count + 1) if free[i + count - 1] - free[i] == count - 1]
        start = min(runs, key=lambda i: free[i] - 1 != after, default=0)
        self._free = free[:start] + free[start + count :]
        return free[start : start + count]

    def _write_table(self, slot: int) -> None:
        """Spare columns repeat the slot's last page, so that nothing reads another request's values."""
        held = self.held[slot]
        if self.table is not None and held:
            self.table[slot] = torch.tensor(held + held[-1:] * (self._widest - len(held)), dtype=torch.int32)

    def _resize(self, stack: Stack, sources: list[int], destinations: list[int]) -> None:
        """Give a stack a pool of the present size, with its pages `sources` moved to `destinations`."""
        layers, _, kv_heads, _, _, head_dim = stack.pool.shape
        shape = (layers, 2, kv_heads, self._count, PAGE_SIZE, head_dim)
        if not sources:  # Nothing is kept, so the old pool is freed first.
            stack.pool = stack.kv = stack.pool.new_empty(0)
        try:
            pool = torch.empty(shape, dtype=stack.pool.dtype, device=self.device)
        except torch.OutOfMemoryError:
            # The old and the new pool may not fit a GPU together, so the old one waits on the host.
            stack.pool = stack.kv = stack.pool.cpu()
            pool = torch.empty(shape, dtype=stack.pool.dtype, device=self.device)
        # Free pages are zeroed when they are handed out, so until then a CPU gives them no memory.
        in_use = [page for held in self.held for page in held]
        pool.index_fill_(3, self._indices(sorted(set(in_use) - set(destinations))), 0)
        if sources:
            old_pages = torch.tensor(sources, device=stack.pool.device)
            new_pages = self._indices(destinations)
            for old, new in zip(stack.pool, pool, strict=True):  # A layer at a time bounds the temporary.
                new.index_copy_(2, new_pages, old.index_select(2, old_pages).to(self.device))

        stack.pool = pool
        if self.table is None:
            pool = pool.view(layers, 2, kv_heads, len(self.held), self.capacity, head_dim)
        stack.kv = pool.transpose(2, 3)

    def _indices(self, pages: list[int]) -> Tensor:
        return torch.tensor(pages, dtype=torch.int64, device=self.device)


def _pages_for(length: int) -> int:
    return -(-length // PAGE_SIZE)
