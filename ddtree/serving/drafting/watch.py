"""Counting the drafts that aren't finite. They make empty trees, which raise no error and only cost speed."""

import torch
from vllm.logger import init_logger

from ddtree.tree import Lattice

logger = init_logger(f"vllm.{__name__}")


class FiniteWatch:
    """Logs the first draft that isn't finite, and then each tenfold of them.

    The device counts, and sends its total to the host after each step. Nothing waits for that copy: the host
    reads whichever total has arrived, so it may be a step or two behind.
    """

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self.dtype = dtype
        self.drafts = 0
        self.next_to_log = 1
        self.on_device = torch.zeros((), dtype=torch.int64, device=device)
        self.on_host = torch.zeros((), dtype=torch.int64, device="cpu", pin_memory=device.type == "cuda")
        self.arrived = self.on_host.numpy()

    @property
    def not_finite(self) -> int:
        return int(self.arrived)

    def count(self, lattice: Lattice) -> None:
        """Count one step's drafts. A row of logits that isn't finite leaves its depth with no best edge."""
        best_edges = lattice.logq[:, :, 0, 0]  # [B, depth]
        self.drafts += len(best_edges)
        self.on_device += best_edges.amin(1).isneginf().sum()
        self.on_host.copy_(self.on_device, non_blocking=True)
        if (not_finite := self.not_finite) >= self.next_to_log:
            self.next_to_log = 10 * not_finite
            logger.warning(
                "%d of %d drafts were not finite, so their trees were cut short or empty. The text is still "
                "right. Likely cause: %s.",
                not_finite,
                self.drafts,
                "overflow in float16; pass --dtype bfloat16"
                if self.dtype == torch.float16
                else "NaN in the drafter's weights or in the target's hidden states",
            )
