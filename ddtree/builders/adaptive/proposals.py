"""Each node's candidate children, gathered from the drafter, the table and the context, with the evidence."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ddtree.kernels.adaptive.grow_inputs import DRAFTED, ORDERS, SURE_DEPTHS, WINDOW
from ddtree.tree import History, Lattice

from .context import Context
from .noise import Noise
from .table import NGramTable, keys_of, next_keys


class Frontier(NamedTuple):
    """The nodes of one level, each field [B, W, ...]."""

    state: Tensor  # in the lattice, or -1 where the drafter says nothing of this branch
    keys: Tensor  # [B, W, ORDERS] for the table
    matches: Tensor  # [B, W, S] in the context
    # [B, W, 3]: the drafter's probability of the node's token, a running mean of those, and whether the
    # whole path is of its first choices
    trail: Tensor


class Proposals(NamedTuple):
    """[B, W, R] for what differs by candidate, else [B, W, 1]. `valid` marks the real candidates."""

    tokens: Tensor
    valid: Tensor
    noise: Tensor  # the sampler's, times the temperature
    q: Tensor  # the drafter's probability
    anywhere: Tensor  # its highest at any depth
    table: Tensor  # [B, W, R, ORDERS] probabilities
    share: Tensor  # of the context's votes
    match: Tensor  # the longest match that the token follows
    distance: Tensor  # to that match
    uses: Tensor  # in the context
    seen: Tensor  # [B, W, ORDERS]: the texts behind the table's rows
    drafted: Tensor  # whether the drafter covers this node
    trail: Tensor  # [B, W, 3]
    sureness: Tensor  # of the whole draft, which tells a weak drafter or a hard stretch
    independent: Tensor  # whether the drafter's positions are
    depth: Tensor
    temperature: Tensor


@dataclass(frozen=True)
class Sources:
    """What may propose children beside the drafter."""

    vocab_size: int
    table: NGramTable | None = None
    context: bool = True
    noise: Noise | None = None

    def with_sampler(self, noise: Noise) -> "Sources":
        """For texts that `noise` draws. Sources that read no noise stay as they are."""
        return replace(self, noise=self.noise and noise)


class Proposer:
    """One round's evidence."""

    def __init__(self, lattice: Lattice, history: History, sources: Sources) -> None:
        self.lattice = lattice
        self.history = history
        self.sources = sources
        self.request = torch.arange(len(history.position), device=history.position.device)[:, None]
        self.context = Context(history, sources.vocab_size)
        self.q = lattice.logq.exp()
        self.anywhere = self.q.new_zeros(len(self.q), sources.vocab_size)
        self.anywhere.scatter_reduce_(1, lattice.tokens.flatten(1), self.q.flatten(1), "amax")
        self.temperature = history.temperature[:, None, None]
        greedy = self.q.device.type == "cpu" and not self.temperature.any()  # free to ask on a CPU
        self.noise = None if greedy else sources.noise

    def root(self) -> Frontier:
        keys = keys_of(self.context.text[:, None, :ORDERS].flip(-1))
        matches = self.context.searched.matches[:, None] * self.sources.context
        return Frontier(torch.zeros_like(self.request), keys, matches, self.q.new_ones(len(keys), 1, 3))

    def propose(self, nodes: Frontier, level: int) -> Proposals:
        """For the nodes at depth `level`."""
        edges, q, _ = self._edges(nodes.state, level)
        if edges.shape[-1] > DRAFTED and self.noise is not None:
            best = (q.log() + self._noise(edges, level)).topk(DRAFTED).indices
            edges, q = edges.gather(2, best), q.gather(2, best)
        edges, q = edges[..., :DRAFTED], q[..., :DRAFTED]
        votes = self.context.vote(nodes.matches)
        copied, copy_strength = self.context.propose(votes)
        if self.sources.table is None:
            seen = torch.zeros_like(nodes.keys, dtype=q.dtype)
            learned = nodes.keys.new_zeros(*nodes.keys.shape, 0)
            probs = seen.new_zeros(learned.shape)
        else:
            learned, probs, seen = self.sources.table.look_up(nodes.keys)

        # A token that several sources offer keeps its first place, and collects what each says of it.
        tokens = torch.cat([edges, learned.flatten(2), copied], 2)
        offered = torch.cat([q, probs.flatten(2), copy_strength], 2) > 0
        same = (tokens[..., None] == tokens[:, :, None]) & offered[:, :, None]
        valid = offered & ~same.tril(-1).any(-1)
        on_edges, on_table, _ = same.split([q.shape[2], probs.shape[3] * ORDERS, copied.shape[2]], -1)
        share, strength, uses = self.context.look_up(votes, tokens)
        drafted = q.amax(-1, keepdim=True) > 0
        return Proposals(
            tokens=tokens,
            valid=valid,
            noise=self._noise(tokens, level),
            q=(on_edges * q[:, :, None]).sum(-1),
            anywhere=self.anywhere.gather(1, tokens.flatten(1)).view_as(tokens),
            table=(on_table.reshape(*tokens.shape, *probs.shape[2:]) * probs[:, :, None]).sum(-1),
            share=share,
            match=(strength // WINDOW).float(),
            distance=(WINDOW - strength % WINDOW).float(),
            uses=uses * self.sources.context,
            seen=seen,
            drafted=drafted.float(),
            trail=nodes.trail,
            sureness=self.q[:, :SURE_DEPTHS, :1, :1].mean(1).expand_as(drafted),
            independent=torch.full_like(drafted, self.q.shape[2] == 1, dtype=q.dtype),
            depth=torch.full_like(drafted, level + 1, dtype=q.dtype),
            temperature=self.temperature.expand_as(drafted),
        )

    def step(self, nodes: Frontier, level: int, parent: Tensor, tokens: Tensor) -> Frontier:
        """The next level: tokens [B, n] under the `parent` [B, n] of each among `nodes`."""
        state, keys, matches, trail = (field[self.request, parent] for field in nodes)
        edges, q, following = self._edges(state, level)
        q, edge = (q * (edges == tokens[..., None])).max(-1, keepdim=True)
        if self.q.shape[2] > 1:  # with one state the positions are independent, and hold for every branch
            state = torch.where(q > 0, following.gather(2, edge), -1)[..., 0]
        is_first = (edge == 0) & (q > 0)
        trail = torch.cat([q, (trail[..., 1:2] + q) / 2, trail[..., 2:] * is_first], -1)
        matches = self.context.extend(matches, tokens) if self.sources.context else matches
        return Frontier(state, next_keys(keys, tokens), matches, trail)

    def copy_on(self, matches: Tensor, level: int, count: int) -> tuple[Tensor, Tensor]:
        """The tokens [B, count] that follow the strongest of a node's matches [B, S], and their log-chances.

        A copy of m tokens goes on for n more with the chance m / (m + n), which is close to real text's.
        One that reaches the anchor is a loop, and starts again where the node's path did.
        """
        history = self.history
        length, column = matches.max(1, keepdim=True)  # the nearest of equals
        steps = torch.arange(count, device=matches.device)
        source = self.context.searched.positions.gather(1, column)
        start = (source - level).clamp(min=0)
        period = history.position[:, None] + 1 - start
        tokens = history.tokens.gather(1, start + (source - start + steps) % period).long()
        has_ended = self.is_stop(tokens).cumsum(1) > 0
        return tokens, (length / (length + steps + 1)).log().masked_fill(has_ended, -torch.inf)

    def is_stop(self, tokens: Tensor) -> Tensor:
        """Of tokens [B, ...]. They need no node, since the target's own token ends every round."""
        return (tokens.flatten(1)[..., None] == self.history.stops[:, None]).any(-1).view_as(tokens)

    def _edges(self, state: Tensor, level: int) -> tuple[Tensor, Tensor, Tensor]:
        """Tokens, probabilities and next states [B, W, K]; past the block the probabilities are 0."""
        last = self.q.shape[1] - 1
        index = self.request, min(level, last), state.clamp(min=0)
        covered = state[..., None] >= (0 if level <= last else self.q.shape[2])
        return self.lattice.tokens[index], self.q[index] * covered, self.lattice.next[index]

    def _noise(self, tokens: Tensor, level: int) -> Tensor:
        if self.noise is None:
            return torch.zeros_like(tokens, dtype=torch.float32)
        seed = self.history.seed[:, None, None]
        position = self.history.position[:, None, None] + level
        return self.noise(seed, position, tokens) * self.temperature


def log_chances(logits: Tensor, valid: Tensor) -> Tensor:
    """[..., R + 1] from logits [..., R] that are relative to "none of these", which comes last."""
    return F.pad(logits.masked_fill(~valid, -torch.inf), (0, 1)).log_softmax(-1)
