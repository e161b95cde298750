"""A model's state for a batch of requests: paged keys and values, and one recurrent state for each slot."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from .pages import Pages, Stack


@dataclass(frozen=True)
class Cache:
    """`kv` and `table` change when the pool grows, so read them at each pass and don't keep them."""

    pages: Pages
    stacks: tuple[Stack, ...]
    conv: Tensor  # [DeltaNet layers, B, channels, taps - 1]
    state: Tensor  # [DeltaNet layers, B, value heads, key size, value size] float32
    slots: slice | None = None  # of `pages`, if this is a view of only some

    @classmethod
    def allocate(
        cls,
        pages: Pages,
        dtype: torch.dtype,
        kv_shapes: Sequence[tuple[int, int, int]],
        conv_shape: tuple[int, ...] = (0,),
        state_shape: tuple[int, ...] = (0,),
    ) -> "Cache":
        """`kv_shapes` has (layers, KV heads, head size) for each stack. The other shapes leave out B."""
        stacks = tuple(pages.allocate(*shape, dtype) for shape in kv_shapes)
        batch = len(pages.held)
        with pages.device:
            conv = torch.zeros(conv_shape[0], batch, *conv_shape[1:], dtype=dtype)
            state = torch.zeros(state_shape[0], batch, *state_shape[1:], dtype=torch.float32)
        return cls(pages, stacks, conv, state)

    @property
    def kv(self) -> tuple[Tensor, ...]:
        """Each stack's [layers, 2, pages, KV heads, page size, head size]."""
        if self.slots is None or self.pages.table is not None:
            return tuple(stack.kv for stack in self.stacks)
        return tuple(stack.kv[:, :, self.slots] for stack in self.stacks)

    @property
    def table(self) -> Tensor | None:
        """[B, pages per request] int32"""
        table = self.pages.table
        return table if table is None or self.slots is None else table[self.slots]

    @property
    def nbytes(self) -> int:
        """With the keys and values of every model that shares the pages."""
        return self.pages.nbytes + self.conv.nbytes + self.state.nbytes

    def slot(self, index: int) -> "Cache":
        """A view of one request of a whole cache."""
        slots = slice(index, index + 1)
        return replace(self, conv=self.conv[:, slots], state=self.state[:, slots], slots=slots)

    def clear(self) -> None:
        """Forget the requests. The pages of a block table are zeroed as they are handed out."""
        self.conv.zero_()
        self.state.zero_()
        if self.table is None:
            for kv in self.kv:
                kv.zero_()
