"""One decoder layer's parts, around the modules that transformers loaded. Inputs are [B, N, hidden]."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from ..kernels.backend import Kernels
from ..kernels.delta_ref import DeltaInputs
from ..kernels.nodes import Nodes
from .cache import Cache
from .projection import Projection


@dataclass
class Pass:
    """What the layers of one forward pass share."""

    kernels: Kernels
    cache: Cache
    nodes: Nodes
    windowed: Nodes  # the same nodes as sliding layers see them
    cos: Tensor  # [B, N, rotated dimensions / 2]
    sin: Tensor
    # Per DeltaNet layer, what a commit replays: the convolution's input and the recurrence's.
    replay: list[tuple[Tensor, DeltaInputs]] = field(default_factory=list)


def norm_weight(norm: Any, hybrid: bool) -> Tensor:
    """Qwen3.5's norms are zero-centred."""
    return norm.weight.float() + 1 if hybrid else norm.weight


class Attention:
    def __init__(
        self, module: Any, index: int, hybrid: bool, sliding: bool, eps: float, kernels: Kernels
    ) -> None:
        self.index, self.gated, self.sliding, self.head_dim = index, hybrid, sliding, module.head_dim
        self.qkv = Projection(module.q_proj, module.k_proj, module.v_proj, kernels=kernels)
        self.out = Projection(module.o_proj, kernels=kernels)
        self.norms = None
        if hasattr(module, "q_norm"):
            self.norms = norm_weight(module.q_norm, hybrid), norm_weight(module.k_norm, hybrid), eps

    def __call__(self, x: Tensor, step: Pass) -> Tensor:
        kernels, nodes = step.kernels, step.windowed if self.sliding else step.nodes
        q, k, v = (t.view(*x.shape[:2], -1, self.head_dim) for t in self.qkv.split(x))
        if self.gated:  # each head's query is followed by its gate
            q, gate = q[:, :, 0::2], q[:, :, 1::2]
        k_cache, v_cache = step.cache.kv[0][self.index].unbind()
        q = kernels.rotate_and_store(q, k, v, self.norms, step.cos, step.sin, k_cache, v_cache, nodes)
        out = kernels.tree_attention(q, k_cache, v_cache, nodes, self.head_dim**-0.5)
        if self.gated:
            out = kernels.sigmoid_gate(out, gate)
        return self.out(out.flatten(2))


class DeltaNet:
    def __init__(self, module: Any, index: int, eps: float, kernels: Kernels) -> None:
        self.module, self.index, self.eps = module, index, eps
        self.inputs = Projection(
            module.in_proj_qkv, module.in_proj_z, module.in_proj_a, module.in_proj_b, kernels=kernels
        )
        self.out = Projection(module.out_proj, kernels=kernels)

    def __call__(self, x: Tensor, step: Pass) -> Tensor:
        m, kernels, nodes, slots = self.module, step.kernels, step.nodes, step.nodes.requests[:, 0]
        raw, gate, a, b = self.inputs.split(x)
        mixed = kernels.tree_conv(
            raw, m.conv1d.weight[:, 0], step.cache.conv[self.index], slots, nodes.parent
        )
        q, k, v = mixed.split([m.key_dim, m.key_dim, m.value_dim], -1)
        q, k = (t.unflatten(-1, (-1, m.head_k_dim)) for t in (q, k))
        v, gate = (t.unflatten(-1, (-1, m.head_v_dim)) for t in (v, gate))
        inputs = DeltaInputs(q, k, v, a, b, m.A_log, m.dt_bias)
        step.replay.append((raw, inputs))
        out = kernels.tree_delta(inputs, step.cache.state[self.index], slots, nodes)
        return self.out(kernels.gated_norm(out, gate, m.norm.weight, self.eps).flatten(2))


class MLP:
    def __init__(self, module: Any, kernels: Kernels) -> None:
        self.inputs, self.out = (
            Projection(module.up_proj, module.gate_proj, kernels=kernels),
            Projection(module.down_proj, kernels=kernels),
        )
        self.kernels = kernels

    def __call__(self, x: Tensor) -> Tensor:
        return self.out(self.kernels.silu_gate(*self.inputs.split(x)))


@dataclass(frozen=True)
class Layer:
    mixer_norm: Tensor
    mixer: Attention | DeltaNet
    mlp_norm: Tensor
    mlp: Callable[[Tensor], Tensor]  # a mixture of experts stays transformers' own module
