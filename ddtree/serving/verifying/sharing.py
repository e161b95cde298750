"""Sharing a step's rows: they go to the likeliest nodes, whichever request those belong to.

The scheduler makes room for more nodes than the step takes. Which of them are verified is decided on the
device, where the chances are, so the host knows only the total. vLLM's adaptive verification works the same
way, and its runner has the two hooks that this needs. Its own manager would choose the total too, from costs
that leave out the context, and would wait for the device.

Shapes: B requests, of which the first T have trees; N the most nodes that one has room for, without the root.
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from vllm.utils.torch_utils import async_tensor_h2d

from ..drafting.trees import Trees


class Sharing:
    """One step's. It stands for vLLM's `AdaptiveVerificationManager` while the inputs are prepared."""

    def __init__(self, trees: Trees, room: np.ndarray, size: int, starts: Tensor, most_logits: int) -> None:
        """Of the scheduled nodes, room [B], the step takes `size` a request. `starts` is vLLM's buffer."""
        self.trees = trees
        self.room = room
        self.starts = starts
        self.requests = int(np.count_nonzero(room))
        self.counts = even_split(room, self.requests * size)  # the host's stand-in for the true ones
        self.nodes = int(self.counts.sum())
        # vLLM cuts more logits than this into chunks, at bounds that the host must know.
        self.by_chance = self.nodes + len(room) <= most_logits
        self.tiers: Tensor | None = None  # [T, 1 + N]: the smallest size at which each node is verified

    def compact_batch(
        self, room: np.ndarray, tokens: np.ndarray, *_: object
    ) -> tuple[np.ndarray, np.ndarray]:
        """The tokens [B] and the bounds of the logits [B + 1], right from the last tree's end on."""
        return tokens - room + self.counts, self._logit_bounds()

    def reallocate_drafts(self, *batch: Tensor) -> tuple[Tensor, Tensor, int, None]:
        """The true bounds of the logits and of the tokens. The last argument is the requests' slots [B]."""
        slots = batch[-1][: self.requests]
        logit_bounds = async_tensor_h2d(self._logit_bounds(), device=slots.device)
        if self.by_chance:
            room = async_tensor_h2d(self.room[: self.requests], device=slots.device)
            turns = take_turns(self.trees.chance[slots, 1 : self.room.max() + 1], room)
            ends = ((turns < self.nodes).sum(1) + 1).cumsum(0)
            self.starts[1 : self.requests + 1] = ends
            logit_bounds[1 : self.requests + 1] = ends
            self.tiers = F.pad(turns // self.requests + 1, (1, 0))
        return logit_bounds, self.starts, self.nodes, None

    def in_tiers(self, paths: Tensor) -> Tensor:
        """From the accepted nodes [B, P] to their tiers. With equal shares, a node's index is its tier."""
        if self.tiers is None:
            return paths
        nodes = paths[: self.requests].clamp(max=self.tiers.shape[1] - 1)  # Past a path's end lies anything.
        return torch.cat([self.tiers.gather(1, nodes), paths[self.requests :]])

    def _logit_bounds(self) -> np.ndarray:
        return np.cumsum([0, *(self.counts + 1)], dtype=np.int32)


def even_split(room: np.ndarray, total: int) -> np.ndarray:
    """[B]: at most `total` nodes, dealt out one to each request in turn while it has room [B]."""
    has_room = np.arange(room.max())[:, None] < room  # [N, B]
    is_dealt = has_room & (has_room.cumsum().reshape(has_room.shape) <= total)
    counts: np.ndarray = is_dealt.sum(0, dtype=room.dtype)
    return counts


def take_turns(chances: Tensor, room: Tensor) -> Tensor:
    """[T, N]: each node's position, from 0, when all are sorted by chances [T, N].

    Nodes past a request's room [T] come last. Equal chances are dealt out evenly.
    """
    node = torch.arange(chances.shape[1], device=chances.device)
    keys = chances.masked_fill(node >= room[:, None], -1).T  # [N, T]
    order = keys.flatten().argsort(descending=True, stable=True)
    turns = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device))
    return turns.view(keys.shape).T
