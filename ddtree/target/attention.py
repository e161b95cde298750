"""An attention layer, as any family has it."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ddtree.kernels.attention.rotary_ref import rotate
from ddtree.kernels.pointwise.norm_ref import rms_norm

from ..kernels.backend import Kernels
from .projection import Projection
from .step import Pass, Rope


@dataclass(eq=False)
class Attention:
    inputs: Projection  # q, k and v; q and k where v is k's projection; q alone with a `source`
    out: Projection
    head_dim: int
    scale: float
    rope: Rope
    window: int = 0
    norms: tuple[Tensor, Tensor, float] | None = None  # q's weight, k's weight and eps
    v_norm: bool = False  # v is normalised too, with no weight
    gated: bool = False  # each head's query is followed by a gate for its output
    sinks: Tensor | None = None  # [H]: a logit for each head that attends to nothing
    softcap: float = 0.0
    source: "Attention | None" = None  # an earlier layer, whose keys and values this one reads
    cache_index: tuple[int, int] = (0, 0)  # its stack of the cache, and its layer in that; set by the target

    @classmethod
    def of(cls, module: Any, kernels: Kernels, rope: Rope, **options: Any) -> "Attention":
        """From transformers' module, with whichever of the three input projections it has."""
        names = ("q_proj",) if options.get("source") else ("q_proj", "k_proj", "v_proj")
        linears = [getattr(module, name, None) for name in names]
        inputs = Projection(*(linear for linear in linears if linear is not None), kernels=kernels)
        out = Projection(module.o_proj, kernels=kernels)
        return cls(inputs, out, module.head_dim, module.scaling, rope, **options)

    @property
    def kv_heads(self) -> int:
        return self.source.kv_heads if self.source else self.inputs.sizes[1] // self.head_dim

    def __call__(self, x: Tensor, step: Pass) -> Tensor:
        """x and the result: [B, N, hidden]."""
        kernels = step.kernels
        nodes = step.within(self.window)
        cos, sin = step.angles(self.rope)
        stack, layer = (self.source or self).cache_index
        k_cache, v_cache = step.cache.kv[stack][layer].unbind()

        q, *keys_and_values = (part.view(*x.shape[:2], -1, self.head_dim) for part in self.inputs.split(x))
        if self.gated:
            q, gate = q[:, :, 0::2], q[:, :, 1::2]
        if keys_and_values:
            k, v = keys_and_values[0], keys_and_values[-1]
            q = kernels.rotate_and_store(q, k, v, self.norms, cos, sin, k_cache, v_cache, nodes, self.v_norm)
        else:
            q = rotate(rms_norm(q, self.norms[0], self.norms[2]) if self.norms else q, cos, sin)
        out = kernels.tree_attention(q, k_cache, v_cache, nodes, self.scale, self.softcap, self.sinks)
        if self.gated:
            out = kernels.sigmoid_gate(out, gate)
        return self.out(out.flatten(2))
