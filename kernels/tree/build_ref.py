"""Tree building in plain torch."""

import torch
from torch import Tensor

Level = tuple[Tensor, Tensor, Tensor, Tensor]  # tokens, parent, depth and score of some nodes, each [B, n]


def best_prefixes(
    tokens: Tensor, logq: Tensor, next_state: Tensor, anchor: Tensor, budget: int
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The `budget` best prefixes of a lattice [B, depth, M, K], best first, after the root `anchor` [B].

    Returns tokens, parent, depth (int64) and score (float32), each [B, budget + 1]. Where the lattice runs
    out, padding has token 0, parent -1, depth 0 and score -inf. Ties go to the shallower node, then to
    the better parent, then to the earlier edge; with logq <= 0, parents therefore precede their children.

    Keeping the best `budget` of each level, then of all levels, equals a best-first heap.
    """
    batch, levels, _, width = tokens.shape
    request = torch.arange(batch, device=tokens.device)[:, None]
    score = logq.new_zeros(batch, 1)
    state = torch.zeros_like(request)
    kept_levels = [(anchor[:, None], state - 1, state, score)]
    level_start = 0  # of the previous level, with the levels laid end to end
    for level in range(min(levels, budget)):
        parents = score.shape[1]
        children = (score[..., None] + logq[request, level, state]).flatten(1)
        score, order = children.sort(descending=True, stable=True)
        score, order = score[:, :budget], order[:, :budget]
        parent = order // width
        edge = state.gather(1, parent) * width + order % width
        state = next_state[:, level].flatten(1).gather(1, edge)
        token = tokens[:, level].flatten(1).gather(1, edge)
        kept_levels.append((token, parent + level_start, torch.full_like(token, level + 1), score))
        level_start += parents
    return best_of_levels(kept_levels, budget)


def best_of_levels(levels: list[Level], budget: int) -> Level:
    """The root and the `budget` best nodes, best first. Parents index the levels laid end to end."""
    pad = torch.zeros_like(levels[0][0]).expand(-1, budget)
    padding = (pad, pad, pad, torch.full_like(pad, -torch.inf, dtype=torch.float32))
    token, parent, depth, score = (torch.cat(column, 1) for column in zip(*levels, padding, strict=True))
    score, order = score.sort(descending=True, stable=True)
    rank = order.argsort()
    score, order = score[:, : budget + 1], order[:, : budget + 1]
    real = score > -torch.inf
    depth = depth.gather(1, order) * real
    parent = torch.where(depth > 0, rank.gather(1, parent.gather(1, order).clamp(min=0)), -1)
    return token.gather(1, order) * real, parent, depth, score


def ancestor_mask(parent: Tensor, max_depth: int) -> Tensor:
    """[B, N, N] bool: [b, i, j] says that j is i or one of its ancestors."""
    node = torch.arange(parent.shape[1], device=parent.device)
    jump = torch.where(parent < 0, node, parent)
    mask = (node == node[:, None]).expand(len(parent), -1, -1)
    for _ in range(max_depth.bit_length()):  # Each step doubles the reach.
        mask = mask | mask.take_along_dim(jump[..., None], 1)
        jump = jump.gather(1, jump)
    return mask.contiguous()
