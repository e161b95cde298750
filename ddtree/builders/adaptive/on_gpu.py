"""The adaptive tree through its Triton kernels, and their self-check."""

import warnings
from dataclasses import replace
from pkgutil import resolve_name

import torch

from ddtree.kernels.adaptive.grow import grow_tree
from ddtree.kernels.adaptive.grow_inputs import Edges, Limits, Requests
from ddtree.kernels.adaptive.passages import searched_text
from ddtree.kernels.selfcheck import error_summary
from ddtree.tree import History, Lattice, Tree, stop_row

from .beam import beam_search
from .head import AdaptiveHead
from .scorer import Scorer

# The check's lattice has 2 states of 40 edges at 3 depths, and its trees go past them, one with a copy.
CHECKED_LIMITS = Limits(budget=24, width=64, beam=8, levels=5)
SCORE_TOLERANCE = 2e-3


def grow(lattice: Lattice, history: History, head: AdaptiveHead, limits: Limits) -> Tree:
    sources = head.sources
    edges = Edges(lattice.tokens.contiguous(), lattice.logq.contiguous(), lattice.next.contiguous())
    requests = Requests(
        tokens=history.tokens.contiguous(),
        position=history.position.contiguous(),
        seed=history.seed.contiguous(),
        temperature=history.temperature.contiguous(),
        stop_tokens=history.stops.contiguous(),
    )
    text = searched_text(requests.tokens, requests.position, history.max_position, sources.vocab_size)
    nodes = grow_tree(
        edges,
        requests,
        text,
        limits,
        vocab_size=sources.vocab_size,
        table=sources.table.rows if sources.table else None,
        scorer=head.scorer.weights,
        context=sources.context,
        noise=resolve_name(sources.noise.in_triton) if sources.noise else None,
    )
    return Tree(*nodes, limits.budget)


def kernels_work(head: AdaptiveHead, device: torch.device) -> bool:
    """Whether the kernels give the beam search's tree with this head. If not, a warning says so.

    This waits for the device, so call it outside graph capture.
    """
    lattice, history = _checked_round(head.sources.vocab_size, device)
    # Where a program allows TF32, float32 products would miss the check's tolerance.
    exact = replace(head, scorer=Scorer.of(head.scorer.state_dict(), torch.float64))
    expected = beam_search(lattice, history, exact, CHECKED_LIMITS)
    try:
        fault = _difference(grow(lattice, history, head, CHECKED_LIMITS), expected)
    except Exception as error:  # Compilers and drivers raise many kinds.
        fault = f"failed to run ({error_summary(error)})"
    if fault:
        warnings.warn(
            f"The adaptive tree's Triton kernels {fault}. Using its torch form, which is so much slower "
            "that the tree ddtree will serve you better.",
            stacklevel=2,
        )
    return not fault


def _checked_round(vocab_size: int, device: torch.device) -> tuple[Lattice, History]:
    """A greedy request that copies from far back after an edit, and a sampled one with a stop token."""
    generator = torch.Generator().manual_seed(0)
    with torch.device("cpu"):
        logits = 3 * torch.randn(2, 3, 2, min(vocab_size, 60), generator=generator, dtype=torch.float32)
        logq, tokens = logits.log_softmax(-1).topk(min(vocab_size, 40))
        text = torch.randint(min(vocab_size, 5), (2, 3000), generator=generator)
    text[0, -60:-2] = text[0, 200:258]
    lattice = Lattice(tokens.to(device), logq.to(device), tokens.to(device) % 2)
    history = History(
        tokens=text.to(device),
        position=torch.tensor([2999, 40], device=device),
        max_position=2999,
        seed=torch.tensor([3, -(2**50)], device=device),
        temperature=torch.tensor([0.0, 0.8], device=device, dtype=torch.float32),
        stop_tokens=torch.tensor([stop_row([]), stop_row([2])], device=device),
    )
    return lattice, history


def _difference(tree: Tree, expected: Tree) -> str | None:
    """Rounding may swap nodes of nearly equal score, and so change which one is last."""
    if not torch.allclose(tree.score, expected.score, rtol=0, atol=SCORE_TOLERANCE):
        return "give other scores than their reference"
    for request, lowest in enumerate(expected.score[:, -1].tolist()):
        paths = _paths(tree, request)
        for path, score in _paths(expected, request).items():
            if score > lowest + SCORE_TOLERANCE and path not in paths:
                return "give other nodes than their reference"
    return None


def _paths(tree: Tree, request: int) -> dict[tuple[int, ...], float]:
    """Each node's tokens from the root, with its score."""
    by_node: dict[int, tuple[int, ...]] = {}
    parents = tree.parent[request].tolist()
    for node, token in enumerate(tree.tokens[request].tolist()):
        by_node[node] = (*by_node.get(parents[node], ()), token)
    return dict(zip(by_node.values(), tree.score[request].tolist(), strict=True))
