"""Strict loading. A wrongly loaded drafter still gives correct text, so nothing may be skipped or guessed."""

from collections.abc import Mapping
from typing import TypeVar

import torch
from torch import Tensor, nn

from ..errors import DDTreeError
from ..kernels.backend import TORCH, Kernels
from .config import DraftConfig
from .heads import DraftHeads

T = TypeVar("T")
DRAFT_HEAD_NAMES = ("markov_head.", "confidence_head.", "candidate_selector.", "d2t", "t2d")
ALIASES = {
    "context_proj.weight": "fc.weight",  # TorchSpec
    "context_norm.weight": "hidden_norm.weight",
    "final_norm.weight": "norm.weight",
    "candidate_selector.predecessor_codebook.weight": "candidate_selector.predecessor_codebook",
    "candidate_selector.successor_codebook.weight": "candidate_selector.successor_codebook",
}
# speculators makes its training labels with these copies of the target's weights.
TRAINING_ONLY = ("verifier_norm.weight", "verifier_lm_head.weight")


def standard_names(tensors: Mapping[str, T]) -> dict[str, T]:
    """Any trainer's tensors under z-lab's names."""
    renamed: dict[str, T] = {}
    for name, tensor in tensors.items():
        bare = name.removeprefix("model.")
        if (standard := ALIASES.get(bare, bare)) in renamed:
            raise DDTreeError(f"the drafter holds {standard} twice, once as {name}")
        if standard not in TRAINING_ONLY:
            renamed[standard] = tensor
    return renamed


def load_heads(
    config: DraftConfig, tensors: Mapping[str, Tensor], min_confidence: float = 0.0, kernels: Kernels = TORCH
) -> DraftHeads:
    """The draft heads among a checkpoint's `tensors`, which have standard names."""
    weights = {name: tensor for name, tensor in tensors.items() if name.startswith(DRAFT_HEAD_NAMES)}
    in_draft = weights.pop("t2d", None)
    with torch.device("meta"):
        draft_heads = DraftHeads(config, min_confidence, kernels)
    fill(draft_heads, weights)
    if draft_heads.d2t is not None:
        draft_heads.d2t = draft_heads.d2t.long()
        _check_mapping(draft_heads.d2t, in_draft, config.vocab_size)
    elif in_draft is not None and not in_draft.all():
        raise DDTreeError("the drafter's t2d leaves tokens out, but it has no d2t")
    return draft_heads


def fill(module: nn.Module, tensors: Mapping[str, Tensor]) -> None:
    """Give `module` exactly these tensors, or name those that are wrong."""
    expected = module.state_dict()
    both = [key for key in expected if key in tensors]
    faults = {
        "unknown tensors": sorted(tensors.keys() - expected.keys()),
        "missing tensors": sorted(expected.keys() - tensors.keys()),
        "wrong shapes": [
            f"{key} is {list(tensors[key].shape)}, not {list(expected[key].shape)}"
            for key in both
            if tensors[key].shape != expected[key].shape
        ],
        "quantised or mistyped tensors": [
            key
            for key in both
            if tensors[key].element_size() == 1
            or tensors[key].is_floating_point() != expected[key].is_floating_point()
        ],
    }
    report = [
        f"{kind}: {', '.join(keys[:6])}{f' and {len(keys) - 6} more' if len(keys) > 6 else ''}"
        for kind, keys in faults.items()
        if keys
    ]
    if report:
        raise DDTreeError(f"the drafter's weights do not match its config; {'; '.join(report)}")
    module.load_state_dict(tensors, assign=True)
    module.requires_grad_(False)


def _check_mapping(offsets: Tensor, in_draft: Tensor | None, vocab_size: int) -> None:
    ids = (offsets + torch.arange(len(offsets), device=offsets.device)).unique()
    valid = len(ids) == len(offsets) and bool(ids[0] >= 0) and bool(ids[-1] < vocab_size)
    if not valid or (in_draft is not None and not torch.equal(in_draft.nonzero()[:, 0], ids)):
        raise DDTreeError(
            "the drafter's d2t must hold offsets from draft ids to distinct target ids, those that t2d marks"
        )
