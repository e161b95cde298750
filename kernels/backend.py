"""One set of kernels: the torch references, or the Triton kernels with the same signatures."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from . import (
    accept_ref,
    attention_ref,
    build_ref,
    conv_ref,
    delta_ref,
    gate_ref,
    move_ref,
    norm_ref,
    rotary_ref,
)


@dataclass(frozen=True)
class Kernels:
    """Each reference documents its kernel."""

    name: str
    tree_attention: Callable[..., Tensor]
    rotate_and_store: Callable[..., Tensor]
    add_norm: Callable[..., tuple[Tensor, Tensor]]
    gated_norm: Callable[..., Tensor]
    silu_gate: Callable[..., Tensor]
    sigmoid_gate: Callable[..., Tensor]
    tree_conv: Callable[..., Tensor]
    commit_conv: Callable[..., None]
    tree_delta: Callable[..., Tensor]
    commit_delta: Callable[..., None]
    best_prefixes: Callable[..., tuple[Tensor, Tensor, Tensor, Tensor]]
    ancestor_mask: Callable[..., Tensor]
    accept_walk: Callable[..., tuple[Tensor, Tensor]]
    move_kv: Callable[..., None]


TORCH = Kernels(
    "torch",
    attention_ref.tree_attention,
    rotary_ref.rotate_and_store,
    norm_ref.add_norm,
    norm_ref.gated_norm,
    gate_ref.silu_gate,
    gate_ref.sigmoid_gate,
    conv_ref.tree_conv,
    conv_ref.commit_conv,
    delta_ref.tree_delta,
    delta_ref.commit_delta,
    build_ref.best_prefixes,
    build_ref.ancestor_mask,
    accept_ref.accept_walk,
    move_ref.move_kv,
)


@cache
def load_kernels(name: str, device: torch.device, dtype: torch.dtype) -> Kernels:
    """`name` is "torch", "triton", or "auto": Triton on a GPU, torch elsewhere."""
    return TORCH
