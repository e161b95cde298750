"""Finding out what kind of drafter a name stands for, and loading it."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..errors import DDTreeError, Misfit
from ..hub import ALL_FILES, CONFIG_FILES, locate, read_json, read_tensors
from ..kernels.backend import Kernels
from ..target import Target, load_target
from ..target.projection import Projection
from .base import Drafter
from .block import BlockDrafter, TensorMap
from .config import DraftConfig, guesses, parse_config
from .families import is_block_drafter, refuse_other_families
from .lm import LMDrafter
from .ngram import NgramDrafter
from .shortlist import SHORTLIST_FILE, check_takes_shortlist, read_shortlist
from .weights import load_modules, standard_names

NGRAM = "ngram"
MOST_PADDING = 2048  # rows that a target may add to its tokenizer's vocabulary
# These have a row for each token that the drafter reads or writes.
INPUT_TABLES = (
    "embed_tokens.weight",
    "markov_head.markov_w1.weight",
    "candidate_selector.predecessor_codebook",
    "candidate_selector.successor_codebook",
)
OUTPUT_TABLES = ("lm_head.weight", "markov_head.markov_w2.weight")


@dataclass(frozen=True)
class Borrowed:
    """What a block drafter takes from its target, whether that runs in our engine or in a vLLM worker."""

    layers: int
    hidden_size: int
    vocab_size: int
    embedding_scale: float  # what the target multiplies its embeddings by
    embed: nn.Embedding | TensorMap  # before that scale
    lm_head: TensorMap
    lm_head_for: Callable[[Tensor], TensorMap]  # the lm_head of some token ids [V'] alone
    kernels: Kernels
    device: torch.device
    dtype: torch.dtype

    @classmethod
    def of(cls, target: Target) -> "Borrowed":
        return cls(
            layers=len(target.layers),
            hidden_size=target.hidden_size,
            vocab_size=target.vocab_size,
            embedding_scale=float(getattr(target.embed, "embed_scale", 1)),
            embed=target.embed,
            lm_head=target.lm_head,
            lm_head_for=lambda ids: Projection.of(target.lm_head.matrix[ids], target.kernels),
            kernels=target.kernels,
            device=target.device,
            dtype=target.dtype,
        )


def load_drafter(
    name: str | Path,
    target: Target,
    block_size: int | None = None,
    min_confidence: float = 0.0,
    shortlist: str | Path | None = None,
) -> Drafter:
    """The drafter at a hub id or folder, or "ngram", on the target's device and in its dtype.

    `block_size` is what the caller will run; without it, a checkpoint that states none draws a warning.
    `shortlist` is a file of the tokens that it may draft, by default the one in its folder.
    """
    raw = {} if name == NGRAM else read_json(locate(name, CONFIG_FILES) / "config.json")
    refuse_other_families(raw)  # Some of their configs would pass for a language model's.
    if is_block_drafter(raw):
        return load_block_drafter(name, Borrowed.of(target), block_size, min_confidence, shortlist)
    _check_min_confidence(min_confidence, has_head=False)
    if shortlist is not None:
        raise DDTreeError(f"a shortlist is for a plain DFlash drafter, and {name} is not one")
    if name == NGRAM:
        return NgramDrafter()
    model = load_target(name, target.device, target.dtype, target.kernels.name)
    check_vocabulary(model.vocab_size, target.vocab_size)
    return LMDrafter(model)


def load_block_drafter(
    name: str | Path,
    target: Borrowed,
    block_size: int | None,
    min_confidence: float,
    shortlist: str | Path | None,
) -> BlockDrafter:
    folder = locate(name, (*ALL_FILES, "mask_embedding.pt"))  # That file is fetched only to be noticed.
    if (folder / "mask_embedding.pt").exists():
        raise DDTreeError(f"{name} has a mask_embedding.pt, which ddtree does not implement")
    raw = read_json(folder / "config.json")
    tensors = standard_names(read_tensors(folder))
    shapes = {key: tensor.shape for key, tensor in tensors.items()}
    config = parse_config(raw, shapes, target.layers, target.embedding_scale)
    check_fit(config, target.hidden_size, target.vocab_size, target.layers)
    _check_min_confidence(min_confidence, has_head=config.confidence_inputs > 0)
    if config.vocab_size < target.vocab_size:
        config, tensors = _with_padding(config, tensors, target.vocab_size)

    backbone, draft_heads = load_modules(config, tensors, min_confidence, target.kernels)
    backbone.to(target.device, target.dtype)
    draft_heads.to(target.device, target.dtype)

    own_lm_head = getattr(backbone, "lm_head", None)
    lm_head: TensorMap = Projection(own_lm_head, kernels=target.kernels) if own_lm_head else target.lm_head
    file = folder / SHORTLIST_FILE if shortlist is None else Path(shortlist).expanduser()
    if shortlist is not None or file.exists():
        ids = read_shortlist(file, target.vocab_size).to(target.device)
        check_takes_shortlist(file, config, own_lm_head is not None)
        lm_head = target.lm_head_for(ids)
        draft_heads.d2t = ids - torch.arange(len(ids), device=ids.device)

    for warning in guesses(raw, config, is_block_size_given=block_size is not None):
        warnings.warn(warning, stacklevel=3)
    embed = getattr(backbone, "embed_tokens", target.embed)
    return BlockDrafter(backbone, embed, lm_head, target.kernels, draft_heads)


def _with_padding(
    config: DraftConfig, tensors: Mapping[str, Tensor], vocab_size: int
) -> tuple[DraftConfig, dict[str, Tensor]]:
    """A drafter that states the unpadded vocabulary, with the target's `vocab_size`.

    The mask or an anchor may be a row of padding, so the tables that it reads get zeros there. The tables
    that give logits stay as they are, and it drafts no token that they lack.
    """
    padded = dict(tensors)
    for key in INPUT_TABLES:
        if key in tensors and tensors[key].shape[:-1] == (config.vocab_size,):
            padded[key] = F.pad(tensors[key], (0, 0, 0, vocab_size - config.vocab_size))
    # Some trainers copy the target's padded tables, whatever their config states.
    has_padded_logits = any(
        tensors[key].shape[:1] == (vocab_size,) for key in OUTPUT_TABLES if key in tensors
    )
    padding = 0 if has_padded_logits else vocab_size - config.vocab_size
    return replace(config, vocab_size=vocab_size, vocab_padding=padding), padded


def check_fit(config: DraftConfig, hidden_size: int, vocab_size: int, layers: int) -> None:
    """Refuse a drafter that was made for another target than one of these sizes."""
    if config.hidden_size != hidden_size:
        raise Misfit(
            f"the drafter is for another target: its hidden size is {config.hidden_size}, "
            f"the target's {hidden_size}"
        )
    check_vocabulary(config.vocab_size, vocab_size)
    if not config.taps or not all(-1 <= tap < layers for tap in config.taps):
        raise Misfit(f"the drafter taps layers {list(config.taps)}, but the target has {layers} layers")
    if not 0 <= config.mask_id < vocab_size:
        raise DDTreeError(f"the drafter's mask_token_id {config.mask_id} is outside the vocabulary")


def check_vocabulary(drafter: int, target: int) -> None:
    """The drafter may leave out the rows with which the target pads its vocabulary."""
    if not 0 <= target - drafter <= min(MOST_PADDING, target // 4):
        raise Misfit(f"the drafter is for another target: its vocabulary is {drafter}, the target's {target}")


def _check_min_confidence(value: object, has_head: bool) -> None:
    if not (isinstance(value, (int, float)) and 0 <= value <= 1):
        raise DDTreeError(f"min_confidence must be a number from 0 to 1, not {value!r}")
    if value and not has_head:
        raise DDTreeError("min_confidence needs a drafter with a confidence head, and this one has none")
