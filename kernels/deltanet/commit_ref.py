"""The DeltaNet half of a commit, for all L layers, in plain torch.

Both keep the first count[b] nodes of path [B, P]; a count of 0 changes nothing. `slots` is [L, B or more].
"""

import torch
from torch import Tensor

from ..layered import Layered
from ..nodes import Nodes
from .delta_ref import Steps, solve
from .replay import Replay


def commit_tails(
    raw: Tensor, tails: Layered, slots: Layered, nodes: Nodes, path: Tensor, count: Tensor
) -> None:
    """Shift the path's rows of raw [L, R, C] into the convolutions' tails [L, state slots, C, W - 1]."""
    rows, _ = nodes.rows(path)
    for layer_raw, tail, layer_slots in zip(raw, tails, slots, strict=True):
        batch_slots = layer_slots[: len(path)]
        accepted = layer_raw[rows].transpose(1, 2).to(tail.dtype)
        last = count[:, None, None] + torch.arange(tail.shape[2], device=raw.device)
        tail[batch_slots] = torch.cat([tail[batch_slots], accepted], 2).take_along_dim(last, 2)


def commit_states(
    replay: Replay, states: Layered, slots: Layered, nodes: Nodes, path: Tensor, count: Tensor
) -> None:
    """Advance the states [L, state slots, Hv, K, V] along the path, in float32."""
    rows, _ = nodes.rows(path)
    taken = torch.arange(path.shape[1], device=path.device) < count[:, None]
    for layer, (state, layer_slots) in enumerate(zip(states, slots, strict=True)):
        batch_slots = layer_slots[: len(path)]
        steps = Steps.of(replay.select(layer), lambda x: x[rows])
        # A step with no decay and beta = 0 leaves the state as it is.
        steps = Steps(*(torch.where(taken[:, None, :, None], term, 0.0) for term in steps))
        start = state[batch_slots].float()
        state[batch_slots] = solve(steps, start).last_state(steps.k, start).to(state.dtype)
