"""From a block's hidden states and logits to a lattice: DSpark's two heads and DFlash2's selector.

Parameters have the checkpoints' names, and nothing here needs our backbone. V' is the draft vocabulary.
"""

from dataclasses import replace

import torch
from torch import Tensor, nn

from ..errors import DDTreeError
from ..kernels.backend import TORCH, Kernels
from ..kernels.sampling.top_ref import scaled_logits
from ..tree import Lattice
from .config import DraftConfig

# These are fixed, so that a lattice depends on the requested width only by truncation.
MARKOV_STATES = 16
MARKOV_EDGES = 16


class MarkovHead(nn.Module):
    """A low-rank bias on the logits, from the previous token on the path."""

    def __init__(self, config: DraftConfig) -> None:
        super().__init__()
        rank = config.markov_rank
        self.kind = config.markov_kind
        self.markov_w1 = nn.Embedding(config.vocab_size, rank)
        self.markov_w2 = nn.Linear(rank, config.lm_head_rows, bias=False)
        if self.kind == "gated":
            self.gate_proj = nn.Linear(config.hidden_size + rank, rank)
        if self.kind == "rnn":
            self.joint_proj = nn.Linear(config.hidden_size + 2 * rank, 3 * rank)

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
    def __init__(self, config: DraftConfig) -> None:
        super().__init__()
        self.reads_parent = config.confidence_inputs > config.hidden_size
        self.proj = nn.Linear(config.confidence_inputs, 1)

    def forward(self, hidden: Tensor, previous: Tensor | None = None) -> Tensor:
        """The logit [...] of the chance that a draft from here is accepted, given that its parent was."""
        if self.reads_parent:
            assert previous is not None
            hidden = torch.cat([hidden, previous], -1)
        return self.proj(hidden)[..., 0].float()


class Selector(nn.Module):
    """Rescores each position's top tokens for every token that may come before them."""

    def __init__(self, config: DraftConfig) -> None:
        super().__init__()
        self.top_k = min(config.selector_top_k, config.lm_head_rows)
        self.hidden_projection = nn.Linear(config.hidden_size, config.selector_rank, bias=False)
        self.predecessor_codebook = nn.Parameter(torch.zeros(config.vocab_size, config.selector_rank))
        self.successor_codebook = nn.Parameter(torch.zeros(config.vocab_size, config.selector_rank))

    def forward(self, hidden: Tensor, backbone_logq: Tensor, candidates: Tensor, anchor: Tensor) -> Lattice:
        """`candidates` and their `backbone_logq` are [B, depth, K]. State m follows the last depth's m-th."""
        parents = torch.cat([anchor[:, None, None].expand(-1, 1, self.top_k), candidates[:, :-1]], 1)
        query = self.predecessor_codebook[parents] * self.hidden_projection(hidden)[:, :, None]
        scores = backbone_logq[:, :, None] + query @ self.successor_codebook[candidates].mT
        logq = scores.log_softmax(-1).nan_to_num(nan=-torch.inf, neginf=-torch.inf)
        logq, order = logq.sort(descending=True, stable=True)
        tokens = candidates[:, :, None].expand_as(order).gather(3, order)
        return Lattice(tokens, logq, order, entropy=torch.special.entr(logq.exp()).sum(-1))


class DraftHeads(nn.Module):
    """Whichever of the modules above the config names. Plain DFlash has none, and takes the top tokens."""

    d2t: Tensor | None  # [V']: draft id j is target id j + d2t[j]

    def __init__(self, config: DraftConfig, min_confidence: float = 0.0, kernels: Kernels = TORCH) -> None:
        """Past the first depth, a path ends where the confidence head says less than `min_confidence`."""
        super().__init__()
        self.config = config
        self.min_confidence = min_confidence
        self.kernels = kernels
        self.markov_head = MarkovHead(config) if config.markov_rank else None
        self.confidence_head = ConfidenceHead(config) if config.confidence_inputs else None
        self.candidate_selector = Selector(config) if config.selector_rank else None
        offsets = torch.zeros(config.draft_vocab_size, dtype=torch.int64) if config.draft_vocab_size else None
        self.register_buffer("d2t", offsets)

    def forward(
        self, hidden: Tensor, logits: Tensor, anchor: Tensor, width: int, row_0: Tensor | None = None
    ) -> Lattice:
        """`hidden` [B, depth, hidden] and the lm_head's `logits` [B, depth, V'] are for depths 1, 2, ...

        The config's multiplier and cap are applied here. `anchor` is [B]. Following each state's first edge
        gives the drafter's own greedy path. A fill-in rnn also needs `row_0` [B, hidden], which predicts
        nothing.
        """
        if self.markov_head:
            return self._markov(self.markov_head, hidden, logits, anchor, row_0).narrow(width)
        count = self.candidate_selector.top_k if self.candidate_selector else min(width, logits.shape[-1])
        logq, tokens, entropy = self.kernels.top_tokens(
            logits, count, self.config.output_multiplier, self.config.softcap, self.d2t
        )
        if self.candidate_selector:
            return self.candidate_selector(hidden, logq, tokens, anchor).narrow(width)
        self._end_unsure_paths(logq[:, 1:], hidden[:, 1:], None)
        tokens = tokens[:, :, None]
        return Lattice(tokens, logq[:, :, None], torch.zeros_like(tokens), entropy[:, :, None])

    def _end_unsure_paths(self, logq: Tensor, hidden: Tensor, previous: Tensor | None) -> None:
        """Remove, in place, the edges [..., K] of the states [..., hidden] whose confidence is too low."""
        if self.confidence_head and self.min_confidence:
            unsure = self.confidence_head(hidden, previous).sigmoid() < self.min_confidence
            logq.masked_fill_(unsure[..., None], -torch.inf)

    def _markov(
        self, markov: MarkovHead, hidden: Tensor, logits: Tensor, anchor: Tensor, row_0: Tensor | None
    ) -> Lattice:
        """A beam search. Each parent in the beam gets its own bias and its own softmax.

        An edge that falls out of the beam leads to a last state with no edges, so it is a leaf.
        """
        config = self.config
        batch, depths, vocab_size = logits.shape
        logits = scaled_logits(logits, config.output_multiplier, config.softcap)
        if 0 < config.markov_top_k < vocab_size:
            best_logits, best_tokens = logits.topk(config.markov_top_k)
            logits = torch.full_like(logits, -torch.inf).scatter_(2, best_tokens, best_logits)
        parents = anchor[:, None]  # [B, states]
        score = logits.new_zeros(batch, 1)
        memory = hidden.new_zeros(batch, 1, config.markov_rank)
        if markov.kind == "rnn" and not config.anchor_first:  # Training steps through that row too.
            if row_0 is None:
                raise DDTreeError("an rnn Markov head with fill-in alignment needs the block's first row")
            _, memory = markov(row_0[:, None], markov.markov_w1(parents), memory)

        edges = min(MARKOV_EDGES, vocab_size)
        shape = (batch, depths, MARKOV_STATES + 1, edges)
        lattice = Lattice(
            anchor.new_zeros(shape), logits.new_full(shape, -torch.inf), anchor.new_zeros(shape)
        )
        entropies = logits.new_zeros(shape[:3])
        for depth in range(depths):
            states = parents.shape[1]
            row = hidden[:, depth, None].expand(-1, states, -1)
            previous = markov.markov_w1(parents)
            features, memory = markov(row, previous, memory)
            biased = logits[:, depth, None] + markov.markov_w2(features)
            logq, tokens, entropy = self.kernels.top_tokens(biased, edges, offsets=self.d2t)
            if depth:
                self._end_unsure_paths(logq, row, previous)

            edge_scores = (score[..., None] + logq).flatten(1)
            edge_tokens = tokens.flatten(1)
            # Without memory, all paths that end in one token share their future, and so one state.
            futures = edge_tokens
            if markov.kind == "rnn":
                futures = torch.arange(states * edges, device=anchor.device).expand(batch, -1)
            kept, next_state = _beam(edge_scores, futures)
            lattice.tokens[:, depth, :states] = tokens
            lattice.logq[:, depth, :states] = logq
            lattice.next[:, depth, :states] = next_state.view_as(tokens)
            entropies[:, depth, :states] = entropy
            parents = edge_tokens.gather(1, kept)
            score = edge_scores.gather(1, kept)
            if markov.kind == "rnn":
                memory = memory.take_along_dim((kept // edges)[..., None], 1)
        return replace(lattice, entropy=entropies)


def _beam(scores: Tensor, futures: Tensor) -> tuple[Tensor, Tensor]:
    """Of edges [B, E]: the best one into each of the best futures [B, states], and all edges' states."""
    edge = torch.arange(futures.shape[1], device=futures.device)
    scores = torch.where(edge == 0, torch.inf, scores)  # The greedy path stays state 0, whatever its score.
    best = torch.where(futures[:, :, None] == futures[:, None], scores[:, None], -torch.inf).argmax(2)
    ranked = torch.where(best == edge, scores, -torch.inf).argsort(descending=True, stable=True)
    kept = ranked[:, :MARKOV_STATES]
    in_beam, state = (futures[:, :, None] == futures.gather(1, kept)[:, None]).max(2)
    return kept, torch.where(in_beam, state, MARKOV_STATES)
