"""From a block's hidden states and logits to a lattice: DSpark's heads and DFlash2's selector.

Parameters have the checkpoints' names, and nothing here needs our backbone. V' is the draft vocabulary.
"""

import torch
from torch import Tensor, nn

from ..errors import DDTreeError
from ..tree import Lattice
from .config import DraftConfig

# Fixed, so that a lattice depends on the requested width only by truncation.
MARKOV_STATES = 16
MARKOV_EDGES = 16


class MarkovHead(nn.Module):
    """A low-rank bias on the logits, from the previous token on the path."""

    def __init__(self, c: DraftConfig) -> None:
        super().__init__()
        self.kind, rank = c.markov_kind, c.markov_rank
        self.markov_w1 = nn.Embedding(c.vocab_size, rank)
        self.markov_w2 = nn.Linear(rank, c.head_rows, bias=False)
        if self.kind == "gated":
            self.gate_proj = nn.Linear(c.hidden_size + rank, rank)
        if self.kind == "rnn":
            self.joint_proj = nn.Linear(c.hidden_size + 2 * rank, 3 * rank)

    def forward(self, hidden: Tensor, previous: Tensor, memory: Tensor) -> tuple[Tensor, Tensor]:
        """What `markov_w2` turns into the bias, and the next memory, which only the rnn changes.

        `previous` is the parent's row of `markov_w1`. All but `hidden` are [..., rank].
        """
        if self.kind == "gated":
            return previous * self.gate_proj(torch.cat([hidden, previous], -1)).sigmoid(), memory
        if self.kind == "rnn":
            keep, new, out = self.joint_proj(torch.cat([memory, previous, hidden], -1)).chunk(3, -1)
            return out.tanh(), keep.sigmoid() * memory + (1 - keep.sigmoid()) * new.tanh()
        return previous, memory


class ConfidenceHead(nn.Module):
    def __init__(self, c: DraftConfig) -> None:
        super().__init__()
        self.reads_parent = c.confidence_inputs > c.hidden_size
        self.proj = nn.Linear(c.confidence_inputs, 1)

    def forward(self, hidden: Tensor, previous: Tensor | None = None) -> Tensor:
        """The logit [...] of the chance that a draft from here is accepted, given that its parent was."""
        if self.reads_parent:
            assert previous is not None
            hidden = torch.cat([hidden, previous], -1)
        return self.proj(hidden)[..., 0].float()


class Selector(nn.Module):
    """Rescores each position's top tokens for every token that may come before them."""

    def __init__(self, c: DraftConfig) -> None:
        super().__init__()
        self.top_k = min(c.selector_top_k, c.vocab_size)
        self.hidden_projection = nn.Linear(c.hidden_size, c.selector_rank, bias=False)
        self.predecessor_codebook = nn.Parameter(torch.zeros(c.vocab_size, c.selector_rank))
        self.successor_codebook = nn.Parameter(torch.zeros(c.vocab_size, c.selector_rank))

    def forward(self, hidden: Tensor, logits: Tensor, anchor: Tensor) -> Lattice:
        """State m of a depth follows candidate m of the depth before."""
        alone, candidates = logits.topk(self.top_k)  # [B, depth, K]
        parents = torch.cat([anchor[:, None, None].expand(-1, 1, self.top_k), candidates[:, :-1]], 1)
        query = self.predecessor_codebook[parents] * self.hidden_projection(hidden)[:, :, None]
        scores = alone[:, :, None] + (query @ self.successor_codebook[candidates].mT).float()
        logq, order = _finite(scores.log_softmax(-1)).sort(descending=True, stable=True)
        return Lattice(candidates[:, :, None].expand_as(order).gather(3, order), logq, order)


class Heads(nn.Module):
    """Whichever heads the config names; for plain DFlash, none."""

    d2t: Tensor | None  # [V']: draft id j is target id j + d2t[j]

    def __init__(self, config: DraftConfig, min_confidence: float = 0.0) -> None:
        """Past the first depth, a path ends where the confidence head says less than `min_confidence`."""
        super().__init__()
        self.min_confidence, self.anchor_first = min_confidence, config.anchor_first
        self.markov_head = MarkovHead(config) if config.markov_rank else None
        self.confidence_head = ConfidenceHead(config) if config.confidence_inputs else None
        self.candidate_selector = Selector(config) if config.selector_rank else None
        offsets = torch.zeros(config.draft_vocab_size, dtype=torch.int64) if config.draft_vocab_size else None
        self.register_buffer("d2t", offsets)

    def forward(
        self, hidden: Tensor, logits: Tensor, anchor: Tensor, width: int, row_0: Tensor | None = None
    ) -> Lattice:
        """`hidden` [B, depth, hidden] and `logits` [B, depth, V'] are the rows for depths 1, 2, ...

        `anchor` is [B]. Following each state's first edge gives the drafter's own greedy path.
        A fill-in rnn also needs `row_0` [B, hidden], the row that predicts nothing.
        """
        if self.candidate_selector:
            return self.candidate_selector(hidden, logits.float(), anchor).narrow(width)
        if self.markov_head:
            return self._markov(self.markov_head, hidden, logits.float(), anchor, row_0).narrow(width)
        plain = Lattice.from_logits(logits, width)
        logq = torch.cat([plain.logq[:, :1], self._cut(plain.logq[:, 1:], hidden[:, 1:, None], None)], 1)
        return Lattice(self._target_ids(plain.tokens), logq, plain.next)

    def _target_ids(self, tokens: Tensor) -> Tensor:
        return tokens if self.d2t is None else tokens + self.d2t[tokens]

    def _cut(self, logq: Tensor, hidden: Tensor, previous: Tensor | None) -> Tensor:
        if not (self.confidence_head and self.min_confidence):
            return logq
        unsure = self.confidence_head(hidden, previous).sigmoid() < self.min_confidence
        return logq.masked_fill(unsure[..., None], -torch.inf)

    def _markov(
        self, head: MarkovHead, hidden: Tensor, logits: Tensor, anchor: Tensor, row_0: Tensor | None
    ) -> Lattice:
        """A beam search. Each parent in the beam gets its own bias and its own softmax.

        An edge that falls out of the beam leads to a last state with no edges, so it is a leaf.
        """
        edges = min(MARKOV_EDGES, logits.shape[-1])
        parents, score = anchor[:, None], logits.new_zeros(len(anchor), 1)  # [B, states]
        memory = hidden.new_zeros(len(anchor), 1, head.markov_w1.embedding_dim)
        if head.kind == "rnn" and not self.anchor_first:  # training steps through that row too
            if row_0 is None:
                raise DDTreeError("an rnn Markov head with fill-in alignment needs the block's first row")
            _, memory = head(row_0[:, None], head.markov_w1(parents), memory)
        shape = len(anchor), logits.shape[1], MARKOV_STATES + 1, edges
        lattice = Lattice(
            anchor.new_zeros(shape), logits.new_full(shape, -torch.inf), anchor.new_zeros(shape)
        )
        for depth in range(logits.shape[1]):
            states = parents.shape[1]
            row, previous = hidden[:, depth, None].expand(-1, states, -1), head.markov_w1(parents)
            features, memory = head(row, previous, memory)
            logq, tokens = (logits[:, depth, None] + head.markov_w2(features)).log_softmax(-1).topk(edges)
            logq, tokens = _finite(logq), self._target_ids(tokens)
            if depth:
                logq = self._cut(logq, row, previous)

            paths, flat = (score[..., None] + logq).flatten(1), tokens.flatten(1)
            # Without memory, all paths that end in one token share their future, and so one state.
            own = torch.arange(flat.shape[1], device=flat.device).expand_as(flat)
            kept, following = _beam(paths, own if head.kind == "rnn" else flat)
            lattice.tokens[:, depth, :states], lattice.logq[:, depth, :states] = tokens, logq
            lattice.next[:, depth, :states] = following.view_as(tokens)
            parents, score = flat.gather(1, kept), paths.gather(1, kept)
            memory = memory.take_along_dim((kept // edges)[..., None], 1)
        return lattice


def _beam(scores: Tensor, keys: Tensor) -> tuple[Tensor, Tensor]:
    """Of edges [B, E], the best one for each of the best keys [B, states], and every edge's state [B, E]."""
    edge = torch.arange(keys.shape[1], device=keys.device)
    scores = torch.where(edge == 0, torch.inf, scores)  # the greedy path stays state 0, whatever its score
    best = torch.where(keys[:, :, None] == keys[:, None], scores[:, None], -torch.inf).argmax(2)
    ranked = torch.where(best == edge, scores, -torch.inf).argsort(descending=True, stable=True)
    kept = ranked[:, :MARKOV_STATES]
    found, state = (keys[:, :, None] == keys.gather(1, kept)[:, None]).max(2)
    return kept, torch.where(found, state, MARKOV_STATES)


def _finite(logq: Tensor) -> Tensor:
    return logq.nan_to_num(nan=-torch.inf, neginf=-torch.inf)  # an overflowed drafter offers nothing
