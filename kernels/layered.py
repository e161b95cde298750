"""One tensor for each layer, which a single launch can reach wherever they lie."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from .errors import KernelError


class View(NamedTuple):
    """A tensor with any strides, as one argument of a kernel.

    Nothing may follow the strides: Triton 3.6 would then forget those that are 1.
    """

    ptr: Tensor
    strides: tuple[int, ...]


class Addresses(NamedTuple):
    """Layer i starts table[i] * unit elements after `first`, or i * unit where there is no table."""

    first: View
    table: Tensor | None
    unit: int


@dataclass
class Scattered:
    """Stands for a stacked tensor whose layers are separate allocations. Make it outside graph capture."""

    layers: Sequence[Tensor]
    addresses: Addresses = field(init=False, compare=False)

    def __post_init__(self) -> None:
        first = self.layers[0]
        layouts = {(layer.shape, layer.stride(), layer.dtype, layer.device) for layer in self.layers}
        distances = [layer.data_ptr() - first.data_ptr() for layer in self.layers]
        if len(layouts) > 1 or any(distance % first.itemsize for distance in distances):
            raise KernelError(f"One launch can't serve layers that are laid out differently: {layouts}")
        offsets = [distance // first.itemsize for distance in distances]
        # Triton notices an integer argument that 16 divides, and can then keep its loads wide.
        unit = math.gcd(16, *offsets)
        table = torch.tensor([offset // unit for offset in offsets], device=first.device)
        self.addresses = Addresses(View(first, first.stride()), table, unit)

    def __iter__(self) -> Iterator[Tensor]:
        return iter(self.layers)

    def __len__(self) -> int:
        return len(self.layers)


Layered = Tensor | Scattered


def addresses(layered: Layered) -> Addresses:
    if isinstance(layered, Scattered):
        return layered.addresses
    return Addresses(View(layered[0], layered.stride()[1:]), None, layered.stride(0))


def stacks(layered: Layered) -> list[Tensor]:
    """The layers as the fewest plain tensors [layers, ...]."""
    return [layer[None] for layer in layered] if isinstance(layered, Scattered) else [layered]
