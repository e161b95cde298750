"""Seeded arguments for every kernel, shared by the self-check, the tests and the static report."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from .build_ref import ancestor_mask
from .delta_ref import DeltaInputs
from .nodes import Nodes


@dataclass(frozen=True)
class Shape:
    """The sizes of a model and of one pass. The defaults are small."""

    size: int = 37  # nodes
    contexts: tuple[int, ...] = (150, 3)  # one a request
    max_depth: int = 6  # size - 1 makes a chain
    page_size: int = 24  # 0 for a dense cache
    window: int = 0
    hidden: int = 192
    mlp: int = 320
    heads: int = 6
    kv_heads: int = 2
    dim: int = 64
    rotary: int = 32
    head_norms: bool = True
    stack: int = 2  # K and V of all attention layers
    key_heads: int = 1
    value_heads: int = 2
    key_dim: int = 32
    value_dim: int = 32
    transposed: bool = False  # store the recurrent state as [V, K] and the tail as [W - 1, C]
    states: int = 3  # of the lattice
    width: int = 5
    index: torch.dtype = torch.int64  # of contexts, tables, slots and counts


QWEN36_27B = Shape(
    size=65, contexts=(4096,), max_depth=15, page_size=784, hidden=5120, mlp=17408, heads=24, kv_heads=4,
    dim=256, rotary=64, stack=32, key_heads=16, value_heads=48, key_dim=128, value_dim=128, states=1,
    width=64,
)  # fmt: skip


def arguments(kernel: str, shape: Shape, device: torch.device, dtype: torch.dtype) -> tuple[Any, ...]:
    """Fresh arguments for the field `kernel` of `Kernels`, with the same values on every device."""
    with torch.device("cpu"):  # whatever the caller's default device
        make: Callable[[], tuple[Any, ...]] = getattr(_Case(shape, device, dtype), kernel)
        return make()


class _Case:
    """A method per kernel. Activations are views of wider tensors, as a fused projection gives them."""

    def __init__(self, shape: Shape, device: torch.device, dtype: torch.dtype) -> None:
        self.shape, self.device, self.dtype = shape, device, dtype
        self.batch = len(shape.contexts)
        self.generator = torch.Generator().manual_seed(0)

    def normal(self, *size: int, dtype: torch.dtype | None = None) -> Tensor:
        if self.device.type == "meta":
            return torch.empty(size, device=self.device, dtype=dtype or self.dtype)
        values = torch.randn(size, generator=self.generator, dtype=torch.float32)
        return values.to(self.device, dtype or self.dtype)

    def integers(self, high: int, *size: int) -> Tensor:
        return torch.randint(high, size, generator=self.generator)

    def rows(self, *size: int) -> Tensor:
        """[B, N, *size], not contiguous."""
        return self.normal(self.batch, self.shape.size, 2, *size)[:, :, 1]

    def indices(self, values: Any) -> Tensor:
        return torch.as_tensor(values).to(self.device, self.shape.index)

    @cached_property
    def tree(self) -> tuple[Tensor, Tensor]:
        """parent and depth [B, N], on the CPU."""
        s = self.shape
        parents, depths = [], []
        for draws in self.integers(1 << 30, self.batch, s.size).tolist():
            parent, depth = [-1], [0]
            for node in range(1, s.size):
                above = node - 1 if s.max_depth >= s.size - 1 or draws[node] % 3 else draws[node] // 3 % node
                while depth[above] >= s.max_depth:
                    above = draws[node] // 3 % above
                parent.append(above)
                depth.append(depth[above] + 1)
            parents.append(parent)
            depths.append(depth)
        return torch.tensor(parents), torch.tensor(depths)

    @cached_property
    def nodes(self) -> Nodes:
        s = self.shape
        parent, depth = (t.to(self.device) for t in self.tree)
        visible = ancestor_mask(parent, s.max_depth)
        table = self.indices(self.table) if s.page_size else None
        return Nodes(parent, depth, visible, self.indices(s.contexts), max(s.contexts), table, s.window)

    @cached_property
    def table(self) -> Tensor:
        """[B, pages per request], shuffled, on the CPU."""
        pages = (max(self.shape.contexts) + self.shape.size) // self.shape.page_size + 1
        return torch.randperm(self.batch * pages, generator=self.generator).view(self.batch, pages)

    def cache(self, stack: int) -> Tensor:
        """[stack, pages, G, page size, D]. A paged one is stored slot-major, with NaN past each end."""
        s = self.shape
        if not s.page_size:
            return self.normal(stack, self.batch, s.kv_heads, max(s.contexts) + s.size + 3, s.dim)
        slot = torch.arange(self.table.shape[1] * s.page_size).view(-1, s.page_size)
        unused = torch.empty(self.table.numel(), s.page_size, dtype=torch.bool)
        unused[self.table] = slot >= torch.tensor(s.contexts)[:, None, None] + s.size
        cache = self.normal(len(unused), stack, s.page_size, s.kv_heads, s.dim)
        cache.masked_fill_(unused.to(self.device)[:, None, :, None, None], torch.nan)
        return cache.permute(1, 0, 3, 2, 4)

    def accepted(self) -> tuple[Tensor, Tensor]:
        """path [B, P] to each last deepest node, and count [B]: all of it, then 1 node, none, 2 nodes."""
        path, count = torch.zeros(self.batch, self.shape.max_depth + 1, dtype=torch.int64), []
        for request, (parent, depth) in enumerate(zip(*(t.tolist() for t in self.tree), strict=True)):
            length, node = max((d + 1, i) for i, d in enumerate(depth))
            count.append(min(length, (length, 1, 0, 2)[request % 4]))
            while node >= 0:
                path[request, depth[node]], node = node, parent[node]
        return path[:, : self.shape.size].to(self.device), self.indices(count)

    def stored(self, *size: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """A recurrent state [B + 1, *size], and each request's slot in it."""
        state = self.normal(self.batch + 1, *size, dtype=dtype)
        slots = self.indices(range(self.batch, 0, -1))
        return state.mT.contiguous().mT if self.shape.transposed else state, slots

    def delta(self) -> tuple[DeltaInputs, Tensor, Tensor]:
        s = self.shape
        q, k = self.rows(s.key_heads, s.key_dim), self.rows(s.key_heads, s.key_dim)
        v, a, b = self.rows(s.value_heads, s.value_dim), self.rows(s.value_heads), self.rows(s.value_heads)
        # The first head decays slowly, or a wrong ancestor or state would not show.
        a_log = torch.linspace(-4, 0, s.value_heads, dtype=torch.float32).to(self.device)
        x = DeltaInputs(q, k, v, a, b, a_log, self.normal(s.value_heads))
        return x, *self.stored(s.value_heads, s.key_dim, s.value_dim, dtype=torch.float32)

    @property
    def channels(self) -> int:
        return 2 * self.shape.key_heads * self.shape.key_dim + self.shape.value_heads * self.shape.value_dim

    def tree_attention(self) -> tuple[Any, ...]:
        return self.rows(self.shape.heads, self.shape.dim), *self.cache(2), self.nodes, self.shape.dim**-0.5

    def rotate_and_store(self) -> tuple[Any, ...]:
        s = self.shape
        q, k, v = (self.rows(heads, s.dim) for heads in (s.heads, s.kv_heads, s.kv_heads))
        q_weight, k_weight = self.normal(2, s.dim, dtype=torch.float32)
        angle = self.normal(self.batch, s.size, s.rotary // 2, dtype=torch.float32)
        norms = (q_weight, k_weight, 1e-6) if s.head_norms else None
        return q, k, v, norms, angle.cos(), angle.sin(), *self.cache(2), self.nodes

    def add_norm(self) -> tuple[Any, ...]:
        hidden = self.shape.hidden
        return self.rows(hidden), self.rows(hidden), self.normal(hidden, dtype=torch.float32), 1e-6

    def gated_norm(self) -> tuple[Any, ...]:
        size = self.shape.value_heads, self.shape.value_dim
        return self.rows(*size), self.rows(*size), self.normal(size[1]), 1e-6

    def silu_gate(self) -> tuple[Any, ...]:
        return self.rows(self.shape.mlp), self.rows(self.shape.mlp)

    def sigmoid_gate(self) -> tuple[Any, ...]:
        s = self.shape
        return self.rows(s.heads, s.dim), self.rows(s.heads, 2 * s.dim)[..., s.dim :]

    def tree_conv(self) -> tuple[Any, ...]:
        x, weight = self.rows(self.channels), self.normal(self.channels, 4)
        return x, weight, *self.stored(self.channels, 3, dtype=self.dtype), self.nodes.parent

    def commit_conv(self) -> tuple[Any, ...]:
        return self.rows(self.channels), *self.stored(self.channels, 3, dtype=self.dtype), *self.accepted()

    def tree_delta(self) -> tuple[Any, ...]:
        return *self.delta(), self.nodes

    def commit_delta(self) -> tuple[Any, ...]:
        return *self.delta(), *self.accepted()

    def best_prefixes(self) -> tuple[Any, ...]:
        s = self.shape
        size = self.batch, max(1, s.max_depth), s.states, s.width
        logq = self.integers(64, *size).float() / -16  # coarse, so that there are ties
        parts = (
            self.integers(1000, *size),
            logq,
            self.integers(s.states, *size),
            self.integers(1000, self.batch),
        )
        return *(t.to(self.device) for t in parts), s.size - 1

    def ancestor_mask(self) -> tuple[Any, ...]:
        return self.tree[0].to(self.device), self.shape.max_depth

    def accept_walk(self) -> tuple[Any, ...]:
        # Most tokens are 0, so that walks go deep and siblings tie.
        tokens, drawn = (self.integers(8, 2, self.batch, self.shape.size) // 7).to(self.device)
        return tokens, self.tree[0].to(self.device), drawn, self.shape.max_depth

    def move_kv(self) -> tuple[Any, ...]:
        return self.cache(self.shape.stack), self.nodes, *self.accepted()
