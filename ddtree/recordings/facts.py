"""What replay and diagnosis need to know of a drafter, without loading it."""

from dataclasses import dataclass, replace

from ddtree.drafters import Drafter
from ddtree.errors import DDTreeError


@dataclass(frozen=True)
class DrafterFacts:
    """At one block size."""

    description: str
    block_size: int
    trained_block_size: int
    depth: int
    window: int  # its shortest attention window; 0 if it has none
    replayable: bool
    reads_target: bool = True  # as block drafters do

    @classmethod
    def of(cls, drafter: Drafter, block_size: int | None = None) -> "DrafterFacts":
        size = block_size or drafter.block_size
        if (depth := drafter.depth(size)) < 1:
            raise DDTreeError(f"block_size {size} leaves this drafter no position to draft")
        windows = getattr(getattr(drafter, "config", None), "windows", ())
        return cls(
            description=drafter.describe(),
            block_size=size,
            trained_block_size=drafter.block_size,
            depth=depth,
            window=min((window for window in windows if window), default=0),
            replayable=hasattr(drafter, "lattices_at"),
            reads_target=bool(drafter.taps),
        )

    @classmethod
    def assumed(cls, depth: int) -> "DrafterFacts":
        """For bare traces: a block drafter with no window, at the block size that it was trained at."""
        return cls("unknown", depth + 1, depth + 1, depth, window=0, replayable=True)

    def at(self, block_size: int) -> "DrafterFacts":
        return replace(self, block_size=block_size, depth=self.depth + block_size - self.block_size)
