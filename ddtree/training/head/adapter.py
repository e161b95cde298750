"""Distilling the target into an adapter, and checking on other texts that it helps."""

from collections.abc import Iterable
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors import safe_open
from torch import Tensor, nn
from torch.optim import AdamW, Optimizer
from tqdm import trange

from ddtree.analysis.replay import ABSENT, follow
from ddtree.builders.adaptive.adapter import STATES, Adapter
from ddtree.hub import weight_files
from ddtree.kernels.tree.build_ref import best_prefixes
from ddtree.recordings import Trace
from ddtree.tree import Lattice, Tree

from ..muon import Muon
from .drafts import Drafts

RANK = 256
RANDOM_RANK = 128  # Longer vectors that start at random would need more text than a recording has.
WIDTH = 256
INNER = 512
# A batch grows with the text, between these sizes. The rates are the largest's, and follow its square root.
SMALLEST_BATCH = 128
LARGEST_BATCH = 512
WANTED_STEPS = 2400
WARM_UP_STEPS = 30
ADAM_RATE = 0.004
MUON_RATE = 0.016
VECTOR_RATE = 0.04
WEIGHT_DECAY = 0.05
VECTOR_DECAY = 0.01  # What the fit has no use for shrinks, so less is lost when the vectors are rounded.
# A position's weight is multiplied by one of these for each token before it, as trees do or don't hold that.
KEPT_IF_LIKELY = 0.9
KEPT_IF_UNLIKELY = 0.3
LEAST_WEIGHT = 0.3
CHECKED_BUDGET = 16
CHECKED_ANCHORS = 32  # of each text
EMBEDDING_NAME = "embed_tokens.weight"


def is_wanted(passes: int, lattice: Lattice) -> bool:
    """Whether to fit an adapter. `lattice` is any of the drafter's."""
    has_states = lattice.tokens.shape[2] > 1
    if passes and has_states:
        print("adapter: none is fitted, since this drafter's candidates already depend on their parents")
    return passes > 0 and not has_states


def fit_adapter(
    drafts: Drafts, embeddings: Tensor | None, vocab_size: int, passes: int, most_tokens: int, seed: int
) -> Adapter:
    """An adapter after `passes` over the drafts, with vectors for `most_tokens` tokens.

    They start from the target's `embeddings` [vocabulary, hidden], or else at random.
    """
    if embeddings is None:
        print(
            "adapter: the target's embeddings aren't here, so it starts without them, which takes more text"
        )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        adapter = _new_adapter(drafts, embeddings, vocab_size, most_tokens)
        order = torch.cat([torch.randperm(len(drafts.anchor)) for _ in range(passes)])
    batch_size = min(max(len(order) // WANTED_STEPS, SMALLEST_BATCH), LARGEST_BATCH)
    batches = order.split(batch_size)
    rates = _optimisers(adapter)
    for step in trange(len(batches), desc="adapter"):
        mean_loss(adapter, drafts.select(batches[step])).backward()
        schedule = min((step + 1) / WARM_UP_STEPS, 1 - step / len(batches))
        for optimiser, rate in rates.items():
            optimiser.param_groups[0]["lr"] = rate * schedule * (batch_size / LARGEST_BATCH) ** 0.5
            optimiser.step()
        adapter.zero_grad()
    return adapter.requires_grad_(False)


def _new_adapter(drafts: Drafts, embeddings: Tensor | None, vocab_size: int, most_tokens: int) -> Adapter:
    """It starts by repeating the drafter."""
    uses = torch.bincount(drafts.tokens.flatten(), minlength=vocab_size)
    uses += torch.bincount(drafts.anchor, minlength=vocab_size)
    # Among unseen tokens the low ids come first, which in a BPE vocabulary are the common ones.
    known = uses.argsort(descending=True, stable=True)[:most_tokens]
    if embeddings is None:
        vectors = 0.1 * torch.randn(len(known), RANDOM_RANK) * (uses[known, None] > 0)
    else:
        vectors = principal_parts(embeddings[known], min(RANK, embeddings.shape[1] // 2 * 2))
    adapter = Adapter(vocab_size, known, F.pad(vectors, (0, 0, 1, 0)), WIDTH, INNER)
    nn.init.zeros_(adapter.spread.weight)
    nn.init.zeros_(adapter.query.weight)
    nn.init.zeros_(adapter.query.bias)
    nn.init.constant_(adapter.query.bias[-1:], -1.0)
    return adapter


def _optimisers(adapter: Adapter) -> dict[Optimizer, float]:
    """Each with its highest learning rate."""
    matrices = [layer.weight for layer in (adapter.neighbours, adapter.parent, adapter.up, adapter.down)]
    others = [adapter.neighbours.bias, adapter.up.bias, adapter.parent_gain, *adapter.query.parameters()]
    return {
        Muon(matrices, MUON_RATE, WEIGHT_DECAY): MUON_RATE,
        AdamW(others, betas=(0.9, 0.98), weight_decay=WEIGHT_DECAY): ADAM_RATE,
        # The log-probabilities that `spread` reads are large, so its weights must move less.
        AdamW(adapter.spread.parameters(), betas=(0.9, 0.98)): ADAM_RATE / 8,
        AdamW([adapter.vectors], weight_decay=VECTOR_DECAY, fused=True): VECTOR_RATE,
    }


def mean_loss(adapter: Adapter, drafts: Drafts) -> Tensor:
    """Cross-entropy to the target's distribution at each depth, after the parent that the text has."""
    logq = drafts.logq.float()
    reading = adapter.read(drafts.tokens, logq, drafts.anchor)
    parents = torch.cat([drafts.anchor[:, None], drafts.future[:, :-1].clamp(min=0)], 1)  # [n, D]
    has_state, state = (drafts.tokens[:, :-1, : STATES - 1] == parents[:, 1:, None]).max(-1)
    kept = torch.where(has_state, KEPT_IF_LIKELY, KEPT_IF_UNLIKELY).cumprod(1).clamp(min=LEAST_WEIGHT)
    weight = F.pad(kept, (1, 0), value=1) * (drafts.future >= 0)
    # Parents with no state of their own teach the shared one half of the time, and else the one before it.
    takes_turn = (torch.arange(len(parents)) % 2 == 0)[:, None]
    has_parent = F.pad(has_state | takes_turn, (1, 0), value=True)
    state = F.pad(torch.where(has_state, state, STATES - 2), (1, 0))
    gain = F.embedding(state, adapter.parent_gain) * has_parent[..., None]

    vectors = F.embedding(adapter.row[parents], adapter.vectors)[:, :, None]
    chances = adapter.log_chances(reading, logq, vectors, gain[:, :, None])[:, :, 0]
    teacher = drafts.teacher.float() * logq.isfinite()
    teacher = torch.cat([teacher, (1 - teacher.sum(-1, keepdim=True)).clamp(min=0)], -1)
    losses = -(teacher * chances.masked_fill(teacher == 0, 0)).sum(-1)
    return (losses * weight).sum() / weight.sum()


@torch.inference_mode()
def kept_if_better(adapter: Adapter, held_out: Iterable[Trace]) -> Adapter | None:
    """Too little text makes an adapter that does harm. Best-first trees with and without it decide."""
    before = after = 0
    for trace in held_out:
        anchors = trace.anchors[:: max(len(trace.anchors) // CHECKED_ANCHORS, 1)]
        lattice, history = trace.at(anchors)
        future = trace.future(anchors, lattice.tokens.shape[1])
        before += _emitted(lattice, history.anchor, future)
        after += _emitted(adapter.adapt(lattice, history.anchor), history.anchor, future)
    gain = after / before
    print(f"adapter: with it, {CHECKED_BUDGET} nodes give {gain:.3f} times as many tokens on other prompts")
    if gain <= 1:
        print("adapter: it is left out; fit on more text to get one that helps")
    return adapter if gain > 1 else None


def _emitted(lattice: Lattice, anchor: Tensor, future: Tensor) -> int:
    """By one round at each anchor [n], where the text goes on with `future` [n, depth]."""
    nodes = best_prefixes(lattice.tokens, lattice.logq, lattice.next, anchor, CHECKED_BUDGET)
    path = follow(Tree(*nodes, max_depth=future.shape[1]), future)
    return len(anchor) + int((path < ABSENT).sum())


def read_embeddings(folder: Path, vocab_size: int) -> Tensor | None:
    """[vocab_size, hidden], or None if the files in `folder` don't hold them as floating-point numbers."""
    for file in filter(Path.exists, weight_files(folder)):
        with safe_open(file, "pt") as opened:
            names = [name for name in opened.keys() if name.endswith(EMBEDDING_NAME)]  # noqa: SIM118
            if names:
                embeddings: Tensor = opened.get_tensor(min(names, key=len))
                is_usable = embeddings.is_floating_point() and len(embeddings) >= vocab_size
                return embeddings[:vocab_size] if is_usable else None
    return None


def principal_parts(embeddings: Tensor, rank: int) -> Tensor:
    """From [n, hidden] to [n, rank]: the directions in which they differ most, each with unit variance."""
    centred = embeddings.float() - embeddings.float().mean(0)
    variances, directions = torch.linalg.eigh(centred.T @ centred / len(centred))  # in rising order
    spread = variances[-rank:].clamp(min=1e-6 * float(variances[-1])).sqrt()
    parts: Tensor = centred @ directions[:, -rank:] / spread
    return parts
