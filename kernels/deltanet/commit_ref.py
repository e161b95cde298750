"""The DeltaNet half of a commit, for all L layers, in plain torch.

Both keep the first count[b] nodes of path [B, P]; a count of 0 changes nothing. `slots` is [L, B or more].
"""

import torch
from torch import Tensor

from ..layered import Layered
from .delta_ref import Steps, solve
from .replay import Replay


def commit_tails(raw: Tensor, tails: Layered, slots: Layered, path: Tensor, count: Tensor) -> None:
    """Shift the path's rows of raw [L, B, N, C] into the convolutions' tails [L, state slots, C, W - 1]."""
    for rows, tail, layer_slots in zip(raw, tails, slots, strict=True):
        batch_slots = layer_slots[: len(path)]
        accepted = rows.take_along_dim(path[..., None], 1).transpose(1, 2).to(tail.dtype)
        last = count[:, None, None] + torch.arange(tail.shape[2], device=raw.device)
        tail[batch_slots] = torch.cat([tail[batch_slots], accepted], 2).take_along_dim(last, 2)


def commit_states(replay: Replay, states: Layered, slots: Layered, path: Tensor, count: Tensor) -> None:
    """Advance the states [L, state slots, Hv, K, V] along the path, in float32."""
    taken = torch.arange(path.shape[1], device=path.device) < count[:, None]
    requests = torch.arange(len(path), device=path.device)[:, None]
    for layer, (state, layer_slots) in enumerate(zip(states, slots, strict=True)):
        batch_slots = layer_slots[: len(path)]
        accepted = replay.select((layer, requests, path))
        _, k, v = accepted.heads()
        steps = Steps.of(k, v, accepted.log_decay, accepted.beta)
        # A step with no decay and beta = 0 leaves the state as it is.
        steps = Steps(*(torch.where(taken[:, None, :, None], term, 0.0) for term in steps))
        start = state[batch_slots].float()
        state[batch_slots] = solve(steps, start).last_state(steps.k, start).to(state.dtype)
