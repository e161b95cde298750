"""How much of the paged cache each request holds: its text, and a stretch for the output to come."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from ..target.pages import Pages

# Tokens reserved ahead of a request. Growing the pool costs a CPU one copy, and a GPU a new graph as well.
CPU_STRETCH = 256
GPU_STRETCH = 2048
SPARE_TOKENS = 4096  # A pool may keep this many beyond twice its need.


@dataclass
class Extent:
    """A request's lengths, in tokens of prompt and output together."""

    prompt: int
    limit: int  # where `max_tokens` or the model's context ends it
    current: int

    def reservation(self, device: torch.device) -> int:
        """The stretch grows with the text, so that a long output moves the pool only a few times."""
        least = CPU_STRETCH if device.type == "cpu" else GPU_STRETCH
        stretch = max(least, self.current - self.prompt, self.current // 8)
        return min(self.current + stretch, self.limit)


class Room:
    """Keeps every slot's reservation ahead of its text, and grows the pool when it has to."""

    def __init__(self, lengths: Sequence[int], scratch: int, device: torch.device) -> None:
        """A slot for each of `lengths`. A round writes `scratch` places past a text, even an empty one."""
        self.scratch = scratch
        self.planned = sorted(lengths, reverse=True)
        self.pages = Pages([length + scratch for length in lengths], device)
        self.extents: list[Extent | None] = [None] * len(lengths)
        self._reserved = [0] * len(lengths)

    def fits(self, lengths: Sequence[int]) -> bool:
        return self.pages.fits([length + self.scratch for length in lengths])

    def dwarfs(self, lengths: Sequence[int]) -> bool:
        """Whether the pool is so much larger than these requests need that it should be given back."""
        needed = sum(lengths) + len(lengths) * self.scratch
        return self.pages.tokens > 2 * needed + SPARE_TOKENS

    def enter(self, slot: int, extent: Extent) -> None:
        self.leave(slot)
        self.extents[slot] = extent
        self._reserve(slot)

    def leave(self, slot: int) -> None:
        self.extents[slot] = None
        self._reserved[slot] = 0
        self.pages.release(slot)

    def prepare_round(self) -> None:
        for slot in range(len(self.extents)):
            self._reserve(slot)

    def _reserve(self, slot: int) -> None:
        extent = self.extents[slot]
        if extent and extent.current > self._reserved[slot]:
            self._reserved[slot] = extent.reservation(self.pages.device)
        if not self.pages.reserve(slot, self._reserved[slot] + self.scratch):
            self._grow()

    def _grow(self) -> None:
        """Renew all reservations in one move, and keep the room that was planned for waiting requests."""
        self._reserved = [extent.reservation(self.pages.device) if extent else 0 for extent in self.extents]
        lengths = list(self._reserved)
        longest_first = sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True)
        for slot, planned in zip(longest_first, self.planned, strict=True):
            lengths[slot] = max(lengths[slot], planned)
        self.planned = sorted(lengths, reverse=True)
        self.pages.lay_out([length + self.scratch for length in lengths])
        for slot, reserved in enumerate(self._reserved):
            self.pages.reserve(slot, reserved + self.scratch)
