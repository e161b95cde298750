"""A small language model as a drafter: its greedy chain, with each step's other candidates as leaves."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..kernels.attention.attention_ref import Scoring, attend
from ..kernels.nodes import Nodes
from ..target import Cache, Target
from ..target.pages import Pages
from ..tree import History, Lattice, Tree

BRANCHES_PER_PASS = 256


class Candidates(NamedTuple):
    logq: Tensor  # [..., K]
    tokens: Tensor  # [..., K]
    entropy: Tensor  # [..., 1]


class LMDrafter:
    taps: tuple[int, ...] = ()
    block_size = 5  # Each depth costs a pass of the model.

    def __init__(self, model: Target) -> None:
        self.model = model
        self._last_read: tuple[Tensor, Tensor, Cache] | None = None

    def depth(self, block_size: int) -> int:
        return block_size - 1

    def describe(self) -> str:
        model = self.model
        return (
            f"language model ({model.config.model_type}, {len(model.layers)} layers), block {self.block_size}"
        )

    def new_state(self, batch: int, capacity: int, block_size: int) -> "LMState":
        return self.new_paged_state(Pages.dense(batch, capacity + block_size, self.model.device), block_size)

    def new_paged_state(self, pages: Pages, block_size: int) -> "LMState":
        return LMState(self.model, pages, block_size)

    def lattices_at(
        self, tokens: Tensor, taps: Tensor, anchors: Tensor, block_size: int, width: int
    ) -> Lattice:
        """A chain on the text needs no pass, and chains that leave it at one place share a branch."""
        tokens = _readable(self.model, tokens)
        hidden, cache = self._read(tokens)
        depth = torch.arange(self.depth(block_size), device=anchors.device)
        positions = (anchors[:, None] + depth).clamp(max=len(tokens) - 1)  # [A, depth]
        distinct, position_index = positions.unique(return_inverse=True)
        on_text = _candidates(self.model, hidden[distinct], width)
        candidates = Candidates(*(column[position_index] for column in on_text))
        leaves_text = candidates.tokens[..., 0] != F.pad(tokens[1:], (0, 1), value=-1)[positions]
        leaves_text[:, -1] = False  # Nothing is drafted after the last depth.

        has_left, last_on_text = leaves_text.max(1)
        if has_left.any():
            forks, branch = position_index[has_left, last_on_text[has_left]].unique(return_inverse=True)
            grow = self._branches_in_turn if cache.state.numel() else self._branches
            parts = [
                grow(tokens, cache, distinct[part], on_text.tokens[part, 0], len(depth) - 1, width)
                for part in forks.split(BRANCHES_PER_PASS)
            ]
            step = depth - last_on_text[has_left, None] - 1
            for column, on_branches in zip(candidates, _join(parts, torch.cat), strict=True):
                off_text = on_branches[branch[:, None], step.clamp(min=0)]
                column[has_left] = torch.where(step[..., None] >= 0, off_text, column[has_left])
        return _comb(candidates)

    def _read(self, tokens: Tensor) -> tuple[Tensor, Cache]:
        """The text's hidden states [S, hidden] and cache. They are kept, since anchors come in batches."""
        if self._last_read is None or not torch.equal(self._last_read[0], tokens):
            cache = self.model.new_cache(1, len(tokens))
            self._last_read = (tokens.clone(), self.model.read(tokens, cache=cache)[0], cache)
        return self._last_read[1:]

    def _branches(
        self, tokens: Tensor, text_cache: Cache, forks: Tensor, first: Tensor, steps: int, width: int
    ) -> Candidates:
        """Candidates [F, steps, K] along the chains that go on from positions `forks` with `first`, both [F].

        One pass runs a level of all of them. Each level is cached after the text, and the mask lets a
        node see the text up to its fork, and its own branch.
        """
        length = int(forks.max()) + 1
        cache = self.model.new_cache(1, length + steps * len(forks))
        for stack, text_stack in zip(cache.kv, text_cache.kv, strict=True):
            stack[..., :length, :] = text_stack[..., :length, :]
        key_positions = torch.arange(length, device=forks.device)
        seen = key_positions <= forks[:, None]
        same_branch = torch.eye(len(forks), dtype=torch.bool, device=forks.device)

        model = copy.copy(self.model)
        levels = []
        for step in range(steps):
            cached = len(key_positions)
            positions = forks + 1 + step
            key_positions = torch.cat([key_positions, positions])
            seen = torch.cat([seen, same_branch], 1)
            attention = partial(_masked_attention, seen, positions[:, None] - key_positions)
            model.kernels = replace(model.kernels, tree_attention=attention)
            # The model places a node at its context plus its depth.
            level = replace(Tree.chain(first[None]), depth=positions[None] - cached, max_depth=0)
            hidden = model.verify(level, cache, forks.new_full((1,), cached), cached).hidden[0]
            levels.append(_candidates(model, hidden, width))
            first = levels[-1].tokens[:, 0]
        return _by_depth(levels)

    def _branches_in_turn(
        self, tokens: Tensor, text_cache: Cache, forks: Tensor, first: Tensor, steps: int, width: int
    ) -> Candidates:
        """`_branches` for recurrent layers, which ignore a mask and need their state at each fork."""
        cache = self.model.new_cache(1, len(tokens) + steps)
        consumed = 0
        branches = []
        for fork, token in zip(forks.tolist(), first, strict=True):
            self.model.read(tokens[: fork + 1], cache=cache, first=consumed)
            consumed = fork + 1
            context = forks.new_full((1,), consumed)
            levels = _chain(self.model, cache, context, consumed, token.view(1, 1), steps, width)
            branches.append(_by_depth(levels))
        return _join(branches, torch.cat)


class LMState:
    """The model's cache. Accepted tokens wait for the next draft's first pass, which saves a pass a round."""

    def __init__(self, model: Target, pages: Pages, block_size: int) -> None:
        self.model = model
        self.depth = block_size - 1
        self.rows = block_size + 1  # the longest path, and the next anchor
        self.cache = model.new_paged_cache(pages)
        self.waiting = torch.zeros(len(pages.held), dtype=torch.int64, device=model.device)

    def reset(self, slot: int) -> None:
        self.cache.slot(slot).clear()
        self.waiting[slot] = 0

    def prefill(self, slot: int, start: int, tokens: Tensor, taps: Tensor) -> None:
        self.model.prefill(_readable(self.model, tokens), self.cache.slot(slot), start)

    def commit(self, history: History, tokens: Tensor, taps: Tensor, count: Tensor) -> None:
        if tokens.shape[1] < self.rows:
            self.waiting.copy_(count)
        else:  # A builder may draft past the block, and so many tokens can't wait.
            self._take_in(tokens, history.position, history.max_position, count)

    def draft(self, history: History, width: int) -> Lattice:
        model = self.model
        position = history.position
        self.waiting.clamp_(max=position)  # Timing a round moves the position back.
        start = position - self.waiting
        positions = start[:, None] + torch.arange(self.rows, device=start.device)
        recent = history.tokens.gather(1, positions.minimum(position[:, None]))
        hidden = self._take_in(recent, start, history.max_position, self.waiting)
        at_anchor = _candidates(model, hidden.take_along_dim(self.waiting[:, None, None], 1)[:, 0], width)
        self.waiting.zero_()
        known = torch.stack([_readable(model, history.anchor), at_anchor.tokens[:, 0]], 1)
        deeper = _chain(model, self.cache, position, history.max_position, known, self.depth - 1, width)
        return _comb(_by_depth([at_anchor, *deeper]))

    def _take_in(self, tokens: Tensor, context: Tensor, max_context: int, count: Tensor) -> Tensor:
        """Commit the first count[b] of tokens [B, n], and return the hidden states of all."""
        chain = Tree.chain(_readable(self.model, tokens))
        verified = self.model.verify(chain, self.cache, context, max_context)
        self.model.commit(verified, chain.depth, count, in_place=True)
        return verified.hidden


def _readable(model: Target, tokens: Tensor) -> Tensor:
    """The target may pad its vocabulary further than the model does, and may even emit that padding."""
    return tokens.clamp(max=model.vocab_size - 1)


def _masked_attention(
    seen: Tensor, distance: Tensor, q: Tensor, k: Tensor, v: Tensor, nodes: Nodes, scoring: Scoring
) -> Tensor:
    """`tree_attention` over a dense cache, with `seen` [N, keys] and how far back each key lies."""
    if nodes.window:
        seen = seen & (distance < nodes.window)
    bias = torch.where(seen, 0.0, -torch.inf)[None, None]
    keys = seen.shape[1]
    return attend(q, k[:, :, :keys], v[:, :, :keys], bias, scoring)


def _chain(
    model: Target, cache: Cache, context: Tensor, max_context: int, tokens: Tensor, steps: int, width: int
) -> list[Candidates]:
    """The candidates at each greedy step after tokens [B, n], which follow the context.

    Each pass runs the short chain again, so that nothing is committed and nothing has to be undone.
    """
    levels = []
    for _ in range(steps):
        hidden = model.verify(Tree.chain(tokens), cache, context, max_context).hidden
        levels.append(_candidates(model, hidden[:, -1], width))
        tokens = torch.cat([tokens, levels[-1].tokens[:, :1]], 1)
    return levels


def _candidates(model: Target, hidden: Tensor, width: int) -> Candidates:
    """[n, K], from hidden states [n, hidden]."""
    logq, tokens, entropy = model.kernels.top_tokens(model.lm_head(hidden), min(width, model.vocab_size))
    return Candidates(logq, tokens, entropy[:, None])


def _join(parts: Sequence[Candidates], join: Callable[[tuple[Tensor, ...]], Tensor]) -> Candidates:
    return Candidates(*map(join, zip(*parts, strict=True)))


def _by_depth(levels: Sequence[Candidates]) -> Candidates:
    return _join(levels, partial(torch.stack, dim=1))


def _comb(chain: Candidates) -> Lattice:
    """From candidates [B, depth, K]. State 0 is the chain; state 1 has no edges, so the rest are leaves."""
    tokens = torch.stack([chain.tokens, chain.tokens], 2)
    logq = torch.stack([chain.logq, torch.full_like(chain.logq, -torch.inf)], 2)
    is_leaf = torch.arange(tokens.shape[3], device=tokens.device) > 0
    return Lattice(tokens, logq, is_leaf.long().expand_as(tokens).contiguous(), F.pad(chain.entropy, (0, 1)))
