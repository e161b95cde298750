"""What the engine asks of a drafter. Weights and per-request state are apart, so engines share weights."""

from typing import Protocol

from torch import Tensor

from ..tree import History, Lattice


class DraftState(Protocol):
    """A drafter's caches for a fixed batch. `draft` and `commit` keep fixed shapes and never sync."""

    def reset(self, slot: int) -> None:
        """Forget the request in `slot`."""

    def prefill(self, slot: int, start: int, tokens: Tensor, taps: Tensor) -> None:
        """Take in prompt tokens [1, n] from position `start`, with the target's taps [1, n, width]."""

    def draft(self, history: History, width: int) -> Lattice:
        """At most `width` candidates per state, for the positions after each anchor."""

    def commit(self, history: History, tokens: Tensor, taps: Tensor, count: Tensor) -> None:
        """Take in the first count[b] of tokens [B, P] and taps [B, P, width], which start at the anchor."""


class Drafter(Protocol):
    @property
    def taps(self) -> tuple[int, ...]:
        """The target layers whose output it reads."""

    @property
    def block_size(self) -> int:
        """The block size that it runs at unless told otherwise."""

    def depth(self, block_size: int) -> int:
        """How many positions it drafts at a block size."""

    def describe(self) -> str:
        """One line on what was loaded."""

    def new_state(self, batch: int, capacity: int, block_size: int) -> DraftState:
        """State for `batch` requests, with `capacity` positions each, scratch positions included.

        A drafter may also have `new_paged_state(pages, block_size)`, which the engine then prefers. Its
        caches follow the target's `Pages`, so their memory follows the tokens in use.
        """

    def lattices_at(
        self, tokens: Tensor, taps: Tensor, anchors: Tensor, block_size: int, width: int
    ) -> Lattice:
        """What `draft` gives with the anchor at each position of `anchors` [A] in one text, as a batch of A.

        The text is tokens [S], with the target's taps [S, width]. Only recording needs this.
        """
