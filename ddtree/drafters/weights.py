"""Strict loading. A wrongly loaded drafter still gives correct text, so nothing may be skipped or guessed."""

from collections.abc import Collection, Mapping
from typing import TypeVar

import torch
from torch import Tensor, nn

from ..errors import DDTreeError
from ..kernels.backend import Kernels
from .backbone import Backbone
from .config import DraftConfig
from .heads import DraftHeads

T = TypeVar("T")
DRAFT_HEAD_NAMES = ("markov_head.", "confidence_head.", "candidate_selector.", "d2t", "t2d")
# How other trainers begin a tensor's name, and how z-lab does.
ALIASES = {
    # TorchSpec
    "context_proj.": "fc.",
    "context_norm.": "hidden_norm.",
    "final_norm.": "norm.",
    # NVIDIA's Model Optimizer
    "markov_w1.": "markov_head.markov_w1.",
    "markov_w2.": "markov_head.markov_w2.",
    "gate_proj.": "markov_head.gate_proj.",
    "joint_proj.": "markov_head.joint_proj.",
    "confidence_proj.": "confidence_head.proj.",
    # Others that vLLM and SGLang read
    "encoder.fc.": "fc.",
    "encoder.output_norm_enc.": "hidden_norm.",
    "midlayer.": "layers.0.",
    "candidate_selector.predecessor_codebook.weight": "candidate_selector.predecessor_codebook",
    "candidate_selector.successor_codebook.weight": "candidate_selector.successor_codebook",
}
# speculators makes its training labels with these copies of the target's weights.
TRAINING_ONLY = ("verifier_norm.weight", "verifier_lm_head.weight")


def standard_names(tensors: Mapping[str, T]) -> dict[str, T]:
    """Any trainer's tensors under z-lab's names."""
    renamed: dict[str, T] = {}
    for name, tensor in tensors.items():
        standard = name.removeprefix("model.")
        if alias := next(filter(standard.startswith, ALIASES), None):
            standard = ALIASES[alias] + standard.removeprefix(alias)
        if standard in renamed:
            raise DDTreeError(f"the drafter holds {standard} twice, once as {name}")
        if standard not in TRAINING_ONLY:
            renamed[standard] = tensor
    return renamed


def empty_backbone(config: DraftConfig, stored_names: Collection[str]) -> Backbone:
    """A backbone on the meta device, with an embedding and an lm_head if the checkpoint has its own."""
    with torch.device("meta"):
        backbone = Backbone(config)
        if "embed_tokens.weight" in stored_names:
            backbone.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        if "lm_head.weight" in stored_names or 0 < config.draft_vocab_size < config.vocab_size:
            backbone.lm_head = nn.Linear(config.hidden_size, config.lm_head_rows, bias=False)
    return backbone


def load_modules(
    config: DraftConfig, tensors: Mapping[str, Tensor], min_confidence: float, kernels: Kernels
) -> tuple[Backbone, DraftHeads]:
    """The drafter with exactly these `tensors`, which have standard names."""
    backbone = empty_backbone(config, tensors)
    with torch.device("meta"):
        draft_heads = DraftHeads(config, min_confidence, kernels)
    weights = {name: tensor for name, tensor in tensors.items() if name != "t2d"}
    check_match(weights, backbone.state_dict() | draft_heads.state_dict())
    check_token_map(tensors, config.vocab_size)
    for module in (backbone, draft_heads):  # Each takes its own.
        module.load_state_dict(weights, strict=False, assign=True)
        module.requires_grad_(False)
    if draft_heads.d2t is not None:
        draft_heads.d2t = draft_heads.d2t.long()
    return backbone, draft_heads


def check_match(tensors: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> None:
    """Raise unless the tensors have the expected names, shapes and kinds of number."""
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


def check_token_map(tensors: Mapping[str, Tensor], vocab_size: int) -> None:
    """Raise unless a checkpoint's `d2t` and `t2d`, if it has them, name the same distinct target ids."""
    offsets, in_draft = tensors.get("d2t"), tensors.get("t2d")
    if offsets is None:
        if in_draft is not None and not in_draft.all():
            raise DDTreeError("the drafter's t2d leaves tokens out, but it has no d2t")
        return
    ids = (offsets + torch.arange(len(offsets), device=offsets.device)).unique()
    valid = len(ids) == len(offsets) and bool(ids[0] >= 0) and bool(ids[-1] < vocab_size)
    if not valid or (in_draft is not None and not torch.equal(in_draft.nonzero()[:, 0], ids)):
        raise DDTreeError(
            "the drafter's d2t must hold offsets from draft ids to distinct target ids, those that t2d marks"
        )
