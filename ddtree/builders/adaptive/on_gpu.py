"""The adaptive tree through its Triton kernels, and their self-check."""

import warnings
from dataclasses import replace
from pkgutil import resolve_name

import torch
from torch import Tensor

from ddtree.kernels.adaptive.grow import grow_tree
from ddtree.kernels.adaptive.grow_inputs import Edges, Limits, Requests
from ddtree.kernels.adaptive.passages import searched_text
from ddtree.kernels.selfcheck import error_summary
from ddtree.tree import History, Lattice, Tree

from .beam import beam_search
from .head import AdaptiveHead
from .scorer import Scorer

# The check's lattice has 2 states of 40 edges at 3 depths, and its tree goes past them.
CHECKED_LIMITS = Limits(budget=24, width=64, beam=8, max_depth=5)
SCORE_TOLERANCE = 2e-3


def grow(lattice: Lattice, history: History, head: AdaptiveHead, limits: Limits) -> Tree:
    sources = head.sources
    edges = Edges(lattice.tokens.contiguous(), lattice.logq.contiguous(), lattice.next.contiguous())
    requests = Requests(
        text=searched_text(history.tokens, history.position, history.max_position, sources.vocab_size),
        position=history.position.contiguous(),
        seed=history.seed.contiguous(),
        temperature=history.temperature.contiguous(),
    )
    nodes = grow_tree(
        edges,
        requests,
        limits,
        vocab_size=sources.vocab_size,
        table=sources.table.rows if sources.table else None,
        scorer=head.scorer.weights if head.scorer else None,
        context=sources.context,
        noise=resolve_name(sources.noise.in_triton) if sources.noise else None,
    )
    return Tree(*nodes, limits.max_depth)


def kernels_work(head: AdaptiveHead, device: torch.device) -> bool:
    """Whether the kernels give the beam search's tree with this head. If not, a warning says so.

    This waits for the device, so call it outside graph capture.
    """
    lattice, history = _checked_round(head.sources.vocab_size, device)
    exact = replace(head, scorer=head.scorer and _ExactScorer(head.scorer))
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


class _ExactScorer(Scorer):
    """A copy in float64. Where a program allows TF32, float32 products would miss the check's tolerance."""

    def __init__(self, scorer: Scorer) -> None:
        with torch.device("meta"):  # Initial weights would draw from the program's random numbers.
            super().__init__()
        weights = {name: weight.double() for name, weight in scorer.state_dict().items()}
        self.requires_grad_(False)
        self.load_state_dict(weights, assign=True)

    def forward(self, token: Tensor, node: Tensor) -> Tensor:
        return super().forward(token.double(), node.double()).float()


def _checked_round(vocab_size: int, device: torch.device) -> tuple[Lattice, History]:
    """A greedy and a sampled request, whose texts repeat."""
    generator = torch.Generator().manual_seed(0)
    with torch.device("cpu"):
        logits = 3 * torch.randn(2, 3, 2, min(vocab_size, 60), generator=generator, dtype=torch.float32)
        logq, tokens = logits.log_softmax(-1).topk(min(vocab_size, 40))
        text = torch.randint(min(vocab_size, 5), (2, 3000), generator=generator)
    lattice = Lattice(tokens.to(device), logq.to(device), tokens.to(device) % 2)
    history = History(
        tokens=text.to(device),
        position=torch.tensor([2999, 40], device=device),
        max_position=2999,
        seed=torch.tensor([3, -(2**50)], device=device),
        temperature=torch.tensor([0.0, 0.8], device=device, dtype=torch.float32),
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
