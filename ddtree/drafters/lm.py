"""A small language model as a drafter: its greedy chain, with each step's other candidates as leaves."""

import copy
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from ..kernels.nodes import Nodes
from ..target import Cache, Target
from ..tree import History, Lattice, Tree

BRANCHES_PER_PASS = 256


class LMDrafter:
    taps: tuple[int, ...] = ()
    block_size = 5  # each depth costs a pass of the model

    def __init__(self, model: Target) -> None:
        self.model = model
        self._last_read: tuple[Tensor, Tensor, Cache] | None = None

    def depth(self, block_size: int) -> int:
        return block_size - 1

    def describe(self) -> str:
        kind, layers = self.model.config.model_type, len(self.model.layers)
        return f"language model ({kind}, {layers} layers), block {self.block_size}"

    def new_state(self, batch: int, capacity: int, block_size: int) -> "LMState":
        return LMState(self.model, batch, capacity, block_size)

    def lattices_at(
        self, tokens: Tensor, taps: Tensor, anchors: Tensor, block_size: int, width: int
    ) -> Lattice:
        """A chain on the text needs no pass, and chains that leave it at one place share a branch."""
        depth, (hidden, cache) = self.depth(block_size), self._read(tokens)
        places = (anchors[:, None] + torch.arange(depth, device=anchors.device)).clamp(max=len(tokens) - 1)
        needed, where = places.unique(return_inverse=True)
        on_text = _candidates(self.model, hidden[needed], width)
        leaves = on_text[1][where, 0] != F.pad(tokens[1:], (0, 1), value=-1)[places]  # [A, depth]
        leaves[:, -1] = False  # nothing is drafted after the last depth
        logq, ids = (t[where] for t in on_text)

        left, last = leaves.max(1)  # the last depth that the text's own pass gives
        if left.any():
            forks, branch = where[left, last[left]].unique(return_inverse=True)
            grow = self._branches_in_turn if cache.state.numel() else self._branches
            parts = [
                grow(tokens, cache, needed[part], on_text[1][part, 0], depth - 1, width)
                for part in forks.split(BRANCHES_PER_PASS)
            ]
            step = torch.arange(depth, device=anchors.device) - last[left, None] - 1
            for whole, pieces in zip((logq, ids), zip(*parts, strict=True), strict=True):
                off_text = torch.cat(pieces)[branch[:, None], step.clamp(min=0)]
                whole[left] = torch.where(step[..., None] >= 0, off_text, whole[left])
        return _comb(logq, ids)

    def _read(self, tokens: Tensor) -> tuple[Tensor, Cache]:
        """The text's hidden states [S, hidden] and cache. Kept, since a text's anchors come in batches."""
        if self._last_read is None or not torch.equal(self._last_read[0], tokens):
            cache = self.model.new_cache(1, len(tokens))
            self._last_read = tokens.clone(), _consume(self.model, tokens, cache, 0), cache
        return self._last_read[1:]

    def _branches(
        self, tokens: Tensor, read: Cache, forks: Tensor, first: Tensor, steps: int, width: int
    ) -> tuple[Tensor, Tensor]:
        """Candidates [F, steps, K] along the chains that go on from positions `forks` with `first`, both [F].

        One pass runs a level of all of them. Each level is cached after the text, and the mask lets a
        node see the text up to its fork, and its own branch.
        """
        count, length = len(forks), int(forks.max()) + 1
        cache = self.model.new_cache(1, length + steps * count)
        cache.kv[..., :length, :] = read.kv[..., :length, :]
        key_positions = torch.arange(length, device=forks.device)
        seen, own = key_positions <= forks[:, None], torch.eye(count, dtype=torch.bool, device=forks.device)

        def attend(q: Tensor, k_cache: Tensor, v_cache: Tensor, nodes: Nodes, scale: float) -> Tensor:
            mask = (
                seen & (key_positions[-count:, None] - key_positions < nodes.window) if nodes.window else seen
            )
            k, v = k_cache[:, :, : len(key_positions)], v_cache[:, :, : len(key_positions)]
            out = F.scaled_dot_product_attention(q.transpose(1, 2), k, v, mask, scale=scale, enable_gqa=True)
            return out.transpose(1, 2)

        model, levels = copy.copy(self.model), []
        model.kernels = replace(model.kernels, tree_attention=attend)
        for step in range(steps):
            cached, positions = len(key_positions), forks + 1 + step
            key_positions, seen = torch.cat([key_positions, positions]), torch.cat([seen, own], 1)
            # The model places a node at its context plus its depth.
            level = replace(Tree.chain(first[None]), depth=positions[None] - cached, max_depth=0)
            hidden = model.verify(level, cache, forks.new_full((1,), cached), cached).hidden[0]
            levels.append(_candidates(model, hidden, width))
            first = levels[-1][1][:, 0]
        return _stack(levels)

    def _branches_in_turn(
        self, tokens: Tensor, read: Cache, forks: Tensor, first: Tensor, steps: int, width: int
    ) -> tuple[Tensor, Tensor]:
        """`_branches` for recurrent layers, which ignore a mask and need their state at each fork."""
        cache, consumed, branches = self.model.new_cache(1, len(tokens) + steps), 0, []
        for fork, token in zip(forks.tolist(), first, strict=True):
            _consume(self.model, tokens[: fork + 1], cache, consumed)
            consumed = fork + 1
            context = forks.new_full((1,), consumed)
            branches.append(_stack(_chain(self.model, cache, context, consumed, token[None], steps, width)))
        return torch.cat([logq for logq, _ in branches]), torch.cat([ids for _, ids in branches])


class LMState:
    """The model's cache. Accepted tokens wait for the next draft's first pass, which saves a pass a round."""

    def __init__(self, model: Target, batch: int, capacity: int, block_size: int) -> None:
        self.model, self.depth = model, block_size - 1
        self.cache = model.new_cache(batch, capacity + block_size)
        self.waiting = torch.zeros(batch, dtype=torch.int64, device=model.device)  # tokens before the anchor
        self.rows = block_size + 1  # the longest path, and the next anchor

    def reset(self, slot: int) -> None:
        self.cache.slot(slot).clear()
        self.waiting[slot] = 0

    def prefill(self, slot: int, start: int, tokens: Tensor, taps: Tensor) -> None:
        self.model.prefill(tokens, self.cache.slot(slot), start)

    def commit(self, history: History, tokens: Tensor, taps: Tensor, count: Tensor) -> None:
        if tokens.shape[1] >= self.rows:  # a builder may draft past the block, so don't let these wait
            chain = Tree.chain(tokens)
            verified = self.model.verify(chain, self.cache, history.position, history.max_position)
            self.model.commit(verified, chain.depth, count, in_place=True)
        else:
            self.waiting.copy_(count)

    def draft(self, history: History, width: int) -> Lattice:
        model, position = self.model, history.position
        self.waiting.clamp_(max=position)  # timing a round moves the position back
        start = position - self.waiting
        places = start[:, None] + torch.arange(self.rows, device=start.device)
        recent = Tree.chain(history.tokens.gather(1, places.minimum(position[:, None])))
        verified = model.verify(recent, self.cache, start, history.max_position)
        model.commit(verified, recent.depth, self.waiting, in_place=True)
        levels = [
            _candidates(model, verified.hidden.take_along_dim(self.waiting[:, None, None], 1)[:, 0], width)
        ]
        self.waiting.zero_()
        known = torch.stack([history.anchor, levels[0][1][:, 0]], 1)
        levels += _chain(model, self.cache, position, history.max_position, known, self.depth - 1, width)
        return _comb(*_stack(levels))


def _consume(model: Target, tokens: Tensor, cache: Cache, start: int, chunk: int = 256) -> Tensor:
    """Take in tokens [S] from position `start`, and return their hidden states."""
    starts = range(start, len(tokens), chunk)
    return torch.cat([model.prefill(tokens[None, at : at + chunk], cache, at).hidden[0] for at in starts])


def _chain(
    model: Target, cache: Cache, context: Tensor, max_context: int, tokens: Tensor, steps: int, width: int
) -> list[tuple[Tensor, Tensor]]:
    """The candidates at each greedy step after `tokens`, [B] or [B, n], which follow the context.

    Each pass runs the short chain again, so that nothing is committed and nothing has to be undone.
    """
    tokens, levels = tokens.view(len(tokens), -1), []
    for _ in range(steps):
        hidden = model.verify(Tree.chain(tokens), cache, context, max_context).hidden
        levels.append(_candidates(model, hidden[:, -1], width))
        tokens = torch.cat([tokens, levels[-1][1][:, :1]], 1)
    return levels


def _candidates(model: Target, hidden: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """Log-probabilities and tokens [n, K], from hidden states [n, hidden]."""
    top = Lattice.from_logits(model.head(hidden)[:, None], width)
    return top.logq[:, 0, 0], top.tokens[:, 0, 0]


def _stack(levels: list[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    return torch.stack([logq for logq, _ in levels], 1), torch.stack([ids for _, ids in levels], 1)


def _comb(logq: Tensor, tokens: Tensor) -> Lattice:
    """From candidates [B, depth, K]. State 0 is the chain; state 1 has no edges, so the rest are leaves."""
    tokens = torch.stack([tokens, tokens], 2)
    following = (torch.arange(tokens.shape[3], device=tokens.device) > 0).long().expand_as(tokens)
    return Lattice(tokens, torch.stack([logq, torch.full_like(logq, -torch.inf)], 2), following.contiguous())
