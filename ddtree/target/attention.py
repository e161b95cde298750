"""An attention layer, as any family has it."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ..kernels.attention.attention_ref import Scoring
from ..kernels.attention.store_ref import HeadNorms, rotate
from ..kernels.backend import Kernels
from ..kernels.pointwise.rows_ref import rms_norm
from .projection import Projection
from .step import Pass, Rope


@dataclass(eq=False)
class Attention:
    inputs: Projection  # q, k and v; q and k where v is k's projection; q alone with a `source`
    out: Projection
    head_dim: int
    scoring: Scoring
    rope: Rope
    window: int = 0
    as_chain: bool = False  # Each node sees those before it, whatever the pass says.
    norms: HeadNorms | None = None
    gated: bool = False  # each head's query is followed by a gate for its output
    source: "Attention | None" = None  # an earlier layer, whose keys and values this one reads
    cache_index: tuple[int, int] = (0, 0)  # its stack of the cache, and its layer in that; set by the target

    @classmethod
    def of(
        cls, module: Any, kernels: Kernels, rope: Rope, softcap: float = 0.0, **options: Any
    ) -> "Attention":
        """From transformers' module, with whichever of the three input projections it has."""
        names = ("q_proj",) if options.get("source") else ("q_proj", "k_proj", "v_proj")
        linears = [getattr(module, name, None) for name in names]
        inputs = Projection(*(linear for linear in linears if linear is not None), kernels=kernels)
        out = Projection(module.o_proj, kernels=kernels)
        scoring = Scoring(module.scaling, softcap, getattr(module, "sinks", None))
        return cls(inputs, out, module.head_dim, scoring, rope, **options)

    @property
    def kv_heads(self) -> int:
        return self.source.kv_heads if self.source else self.inputs.sizes[1] // self.head_dim

    def __call__(self, x: Tensor, step: Pass) -> Tensor:
        """x and the result: [B, N, hidden]."""
        kernels = step.kernels
        nodes = step.within(self.window, self.as_chain)
        angles = step.angles(self.rope)
        stack, layer = (self.source or self).cache_index
        cache = step.cache.kv[stack][layer]

        q, *keys_and_values = (part.view(*x.shape[:2], -1, self.head_dim) for part in self.inputs.split(x))
        if self.gated:
            q, gate = q[:, :, 0::2], q[:, :, 1::2]
        if keys_and_values:
            k, v = keys_and_values[0], keys_and_values[-1]
            q = kernels.rotate_and_store(q, k, v, self.norms, angles, cache, nodes)
        else:
            q = rotate(rms_norm(q, self.norms.q, self.norms.eps) if self.norms else q, *angles)
        out = kernels.tree_attention(q, *cache.unbind(), nodes, self.scoring)
        if self.gated:
            out = kernels.sigmoid_gate(out, gate)
        return self.out(out.flatten(2))
