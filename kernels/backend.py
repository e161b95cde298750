"""One set of kernels: the torch references, or the Triton kernels with the same signatures."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from .attention import attention_cpu, attention_ref, store_ref
from .cases import CHECKED, Shape
from .deltanet import commit_ref, conv_ref, delta_ref
from .errors import KernelError
from .experts import experts_ref
from .pointwise import rows_ref
from .sampling import draw_ref, top_ref
from .selfcheck import TOLERANCE, WAY_OUT, Kernel, first_that_works
from .tree import accept_ref, build_ref

DELTANET_KERNELS = frozenset(
    {"tree_conv", "tree_delta", "chain_delta", "commit_tails", "commit_states", "gated_norm"}
)
EXPERT_KERNELS = frozenset({"route", "mix_experts"})


@dataclass(frozen=True)
class Kernels:
    """The defaults are the references, which document the kernels."""

    name: str
    tree_attention: Callable[..., Tensor] = attention_ref.tree_attention
    rotate_and_store: Callable[..., Tensor] = store_ref.rotate_and_store
    add_norm: Callable[..., tuple[Tensor, Tensor]] = rows_ref.add_norm
    gated_norm: Callable[..., Tensor] = rows_ref.gated_norm
    silu_gate: Callable[..., Tensor] = rows_ref.silu_gate
    gelu_gate: Callable[..., Tensor] = rows_ref.gelu_gate
    sigmoid_gate: Callable[..., Tensor] = rows_ref.sigmoid_gate
    tree_conv: Callable[..., None] = conv_ref.tree_conv
    tree_delta: Callable[..., None] = delta_ref.tree_delta
    chain_delta: Callable[..., None] = delta_ref.chain_delta
    commit_tails: Callable[..., None] = commit_ref.commit_tails
    commit_states: Callable[..., None] = commit_ref.commit_states
    route: Callable[..., tuple[Tensor, Tensor]] = experts_ref.route
    mix_experts: Callable[..., Tensor] = experts_ref.mix_experts
    top_tokens: Callable[..., tuple[Tensor, Tensor, Tensor]] = top_ref.top_tokens
    best_prefixes: Callable[..., tuple[Tensor, Tensor, Tensor, Tensor]] = build_ref.best_prefixes
    ancestor_mask: Callable[..., Tensor] = build_ref.ancestor_mask
    accept_walk: Callable[..., tuple[Tensor, Tensor]] = accept_ref.accept_walk
    move_kv: Callable[..., None] = store_ref.move_kv
    draw_tokens: Callable[..., tuple[Tensor, Tensor]] = draw_ref.draw_tokens
    # Not a kernel itself: it makes the function that multiplies by one weight.
    linear: Callable[[Tensor, Tensor | None], rows_ref.Linear] = rows_ref.linear

    def by_name(self) -> dict[str, Callable[..., Any]]:
        return {name: kernel for name, kernel in vars(self).items() if name not in ("name", "linear")}


TORCH = Kernels("torch")


def triton_kernels() -> Kernels:
    """The Triton kernels, unchecked. Nothing imports Triton before this is called."""
    if find_spec("triton") is None:
        raise KernelError(f"The Triton kernels need the `triton` package, which is not installed. {WAY_OUT}")
    kernels = {}
    for name, reference in TORCH.by_name().items():  # Each has its reference's name, in the module beside it.
        kernels[name] = getattr(import_module(reference.__module__.removesuffix("_ref")), name)
    return Kernels("triton", **kernels)


@cache
def simpler_kernels() -> dict[str, Kernel]:
    """What stands in for a Triton kernel that fails the self-check, before its reference has to."""
    from .attention import attention

    return {"tree_attention": partial(attention.tree_attention, wide=False)}


def checked(
    kernels: Kernels,
    device: torch.device,
    dtype: torch.dtype,
    unused: frozenset[str] = frozenset(),
    models: tuple[Shape, ...] = (CHECKED,),
) -> Kernels:
    """`kernels`, with each one that fails the self-check replaced by one that works.

    Where vLLM has FlashAttention for the device, attention tries that first.
    """
    from .attention import flash

    simpler = simpler_kernels()
    working: dict[str, Any] = {}
    for name, kernel in kernels.by_name().items():
        if name in unused:
            working[name] = getattr(TORCH, name)
            continue
        candidates = [kernel, simpler[name]] if name in simpler else [kernel]
        if name == "tree_attention" and (with_flash := flash.find(device)):
            candidates.insert(0, with_flash)
        working[name] = first_that_works(
            name, candidates, getattr(TORCH, name), device, dtype, unused, models
        )
    return replace(kernels, **working)


def stand_ins(kernels: Kernels, unused: frozenset[str]) -> dict[str, str]:
    """What runs in place of each Triton kernel that has failed the self-check."""
    if kernels.name != "triton":
        return {}
    used = {name: kernel for name, kernel in kernels.by_name().items() if name not in unused}
    simpler = {name: "simpler form" for name, kernel in used.items() if kernel is simpler_kernels().get(name)}
    return simpler | {
        name: "torch reference" for name, kernel in used.items() if kernel is getattr(TORCH, name)
    }


def describe_kernels(kernels: Kernels, unused: frozenset[str]) -> str:
    """What really runs, such as "triton, FlashAttention, simpler form of tree_delta"."""
    replaced = stand_ins(kernels, unused)
    parts = [kernels.name]
    is_triton = kernels.name == "triton" and "tree_attention" not in replaced
    if is_triton and kernels.tree_attention is not triton_kernels().tree_attention:
        parts.append("FlashAttention")
    return ", ".join(parts + [f"{stand_in} of {name}" for name, stand_in in replaced.items()])


def numba_kernels() -> Kernels:
    """The references, with the slowest replaced by loops for float32 on a CPU."""
    from .pointwise import fused_cpu, product_cpu  # slow to import

    return Kernels(
        "numba",
        tree_attention=attention_cpu.tree_attention,
        move_kv=attention_cpu.move_kv,
        add_norm=fused_cpu.add_norm,
        rotate_and_store=fused_cpu.rotate_and_store,
        linear=product_cpu.linear,
    )


@cache
def load_kernels(
    name: str,
    device: torch.device,
    dtype: torch.dtype,
    unused: frozenset[str] = frozenset(),
    models: tuple[Shape, ...] = (CHECKED,),
) -> Kernels:
    """`name` is "torch", "triton", "numba", or "auto" for the fastest that can run.

    On a GPU the Triton kernels are first compared with the references, so call this outside graph capture.
    `unused` names the kernels, and the cases of the check, that the model never runs. They are not compiled,
    and a fault in one costs nothing. `models` are its sizes, once for each kind of attention layer.
    """
    if name not in ("auto", "torch", "triton", "numba"):
        raise KernelError(f'Unknown kernels {name!r}: choose "auto", "torch", "triton" or "numba".')
    if name in ("auto", "numba") and device.type == "cpu" and dtype == torch.float32 and find_spec("numba"):
        return numba_kernels()
    if name == "numba":
        raise KernelError(f"The numba kernels need the `numba` package, a CPU and float32. {WAY_OUT}")
    if name == "torch" or (name == "auto" and device.type != "cuda"):
        return TORCH
    if dtype not in TOLERANCE:
        raise KernelError(f"The Triton kernels take float32, float16 or bfloat16, not {dtype}. {WAY_OUT}")
    kernels = triton_kernels()
    from .pointwise.rows import INTERPRETED

    if INTERPRETED and dtype == torch.bfloat16:
        raise KernelError(f"Triton's interpreter multiplies bfloat16 wrongly: use float32. {WAY_OUT}")
    if device.type == "cuda":
        return checked(kernels, device, dtype, unused, models)
    if device.type != "cpu" or not INTERPRETED:
        raise KernelError(
            f"The Triton kernels can't run on {device}: they need a CUDA device, or a CPU with "
            f"TRITON_INTERPRET=1 set before Python starts. {WAY_OUT}"
        )
    return kernels
