"""What replay and diagnosis need to know of a drafter, without loading it."""

from dataclasses import dataclass, replace

from ddtree.drafters import Drafter
from ddtree.errors import DDTreeError


@dataclass(frozen=True)
class DrafterFacts:
    """A drafter at one block size. Sweeps, servers and vLLM's workers all describe theirs with this."""

    description: str
    block_size: int
    trained_block_size: int
    depth: int
    window: int  # its shortest attention window; 0 if it has none
    reads_target: bool = True  # as block drafters do

    @classmethod
    def of(cls, drafter: Drafter, block_size: int | None = None) -> "DrafterFacts":
        """None is the block size that it was trained at."""
        windows = getattr(getattr(drafter, "config", None), "windows", ())
        trained = cls(
            description=drafter.describe(),
            block_size=drafter.block_size,
            trained_block_size=drafter.block_size,
            depth=drafter.depth(drafter.block_size),
            window=min(filter(None, windows), default=0),
            reads_target=bool(drafter.taps),
        )
        return trained.at(block_size)

    @classmethod
    def assumed(cls, depth: int) -> "DrafterFacts":
        """For bare traces: a block drafter with no window, at the block size that it was trained at."""
        return cls("unknown", depth + 1, depth + 1, depth, window=0)

    def at(self, block_size: int | None) -> "DrafterFacts":
        """The same drafter at another block size. None keeps this one."""
        size = block_size or self.block_size
        if (depth := self.depth + size - self.block_size) < 1:
            raise DDTreeError(f"block_size {size} leaves this drafter no position to draft")
        return replace(self, block_size=size, depth=depth)
