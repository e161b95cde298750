"""The parts of a decoder, around the weights that transformers loaded. Activations are [B, N, hidden]."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ..kernels.backend import Kernels
from ..kernels.deltanet.replay import DeltaWeights
from .attention import Attention
from .deltanet import DeltaCore
from .projection import Projection
from .step import Pass

FeedForward = Callable[[Tensor, Pass], Tensor]


@dataclass(eq=False)
class DeltaNet:
    inputs: Projection  # the convolution's input, the output's gate, a and b
    out: Projection
    weights: DeltaWeights
    norm: Tensor  # [V]
    eps: float
    index: int = 0  # among the DeltaNet layers; the target sets this

    @classmethod
    def of(cls, module: Any, kernels: Kernels, inputs: Projection) -> "DeltaNet":
        weights = DeltaWeights(
            conv=module.conv1d.weight[:, 0],
            a_log=module.A_log,
            dt_bias=module.dt_bias,
            key_heads=module.num_k_heads,
            key_dim=module.head_k_dim,
        )
        out = Projection(module.out_proj, kernels=kernels)
        return cls(inputs, out, weights, module.norm.weight, module.layer_norm_epsilon)

    def __call__(self, x: Tensor, step: Pass) -> Tensor:
        raw, gate, a, b = self.inputs.split(x)
        projected = (raw.flatten(0, 1), a.flatten(0, 1), b.flatten(0, 1))
        tail, state = step.cache.conv[self.index], step.cache.state[self.index]
        core = DeltaCore(step.kernels, self.weights, tail, state, step.slots)
        out = raw.new_empty(*a.shape, len(self.norm))  # [B, N, Hv, V]
        if step.replay is None:
            core.prefill(projected, step.nodes, out.flatten(0, 1))
        else:
            core.verify(projected, step.nodes, step.replay.select(self.index), out.flatten(0, 1))
        return self.out(step.kernels.gated_norm(out, gate.view(out.shape), self.norm, self.eps).flatten(2))


class MLP:
    def __init__(self, module: Any, kernels: Kernels, gate: Callable[..., Tensor] | None = None) -> None:
        """`gate` is the kernel that joins the two input projections, by default `silu_gate`."""
        self.inputs = Projection(module.up_proj, module.gate_proj, kernels=kernels)
        self.out = Projection(module.down_proj, kernels=kernels)
        self.gate = gate or kernels.silu_gate

    def __call__(self, x: Tensor, step: Pass) -> Tensor:
        return self.out(self.gate(*self.inputs.split(x)))


@dataclass(frozen=True)
class Layer:
    """x += mixer(norm(x)); x += mlp(norm(x)). A family whose layers do more overrides the call."""

    mixer_norm: Tensor
    mixer: Attention | DeltaNet
    mlp_norm: Tensor
    mlp: FeedForward
    eps: float

    def __call__(self, x: Tensor, normed: Tensor, step: Pass) -> tuple[Tensor, Tensor | None]:
        """From the residual stream and its first norm, to the stream and what remains to be added to it.

        The caller adds that in the launch of the next norm.
        """
        x, normed = step.kernels.add_norm(x, self.mixer(normed, step), self.mlp_norm, self.eps)
        return x, self.mlp(normed, step)
