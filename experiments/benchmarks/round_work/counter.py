"""Counting launches and bytes while code runs on meta tensors, where nothing is computed."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ddtree.kernels.static_report import swapped

aten = torch.ops.aten
PRODUCTS = {aten.mm, aten.addmm, aten.bmm, aten.baddbmm}
ALLOCATIONS = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided}
# These touch only the chosen elements of their first argument, and as many as they return or are given.
GATHERS = {aten.index, aten.index_select, aten.gather, aten.embedding}
SCATTERS = {aten.index_put_, aten.index_copy_, aten.scatter_, aten.scatter_add_, aten.scatter_reduce_}


@dataclass
class Work:
    launches: int = 0
    triton_launches: int = 0  # among them
    product_bytes: int = 0  # of torch's matrix products
    layer_kernel_bytes: int = 0  # of the Triton kernels in the two models' layers and commits
    other_bytes: int = 0  # of every other launch, torch's or Triton's


class Counter(TorchDispatchMode):
    """A launch moves each of its tensors once. Work is added to whichever phase is current."""

    def __init__(self, kv_caches: Iterable[Tensor]) -> None:
        super().__init__()
        self.phases: dict[str, Work] = defaultdict(Work)
        self.phase = ""
        self.in_layers = False
        self._kv_storages = [cache.untyped_storage() for cache in kv_caches]

    @contextmanager
    def counting(self) -> Iterator[None]:
        """Triton launches are counted in place of being made."""
        from triton.runtime import KernelInterface

        def launcher(kernel: Any, grid: object) -> Callable[..., None]:
            return partial(self._count_triton, kernel.fn.__name__)

        with self, swapped(KernelInterface, "__getitem__", launcher):
            yield

    @contextmanager
    def in_phase(self, name: str, then: str, in_layers: bool) -> Iterator[None]:
        """Work meanwhile belongs to the phase `name`, and what follows to `then`."""
        self.phase, self.in_layers = name, in_layers
        yield
        self.phase, self.in_layers = then, False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        kind = op.overloadpacket
        if op.is_view or kind is aten._unsafe_view or kind in ALLOCATIONS:
            return result
        work = self.phases[self.phase]
        work.launches += 1
        if kind in PRODUCTS:
            work.product_bytes += _bytes(_tensors(args, result))
        elif kind in GATHERS:
            work.other_bytes += _bytes(_tensors(args[1:], result, result))
        elif kind in SCATTERS:
            work.other_bytes += _bytes(_tensors(args[1:], args[2:]))
        else:
            work.other_bytes += _bytes(_tensors(args, kwargs, result))
        return result

    def _count_triton(self, name: str, *args: Any, **keywords: Any) -> None:
        tensors = _tensors(args, keywords)
        if name != "attend":  # Attention reads a KV cache, and the others write only the rows that they read.
            tensors = [tensor for tensor in tensors if not self._is_kv_cache(tensor)]
        work = self.phases[self.phase]
        work.launches += 1
        work.triton_launches += 1
        if self.in_layers:
            work.layer_kernel_bytes += _bytes(tensors)
        else:
            work.other_bytes += _bytes(tensors)

    def _is_kv_cache(self, tensor: Tensor) -> bool:
        return any(tensor.untyped_storage() is storage for storage in self._kv_storages)


def _tensors(*values: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


def _bytes(tensors: list[Tensor]) -> int:
    """An expanded view is no larger than its storage."""
    return sum(min(tensor.nbytes, tensor.untyped_storage().nbytes()) for tensor in tensors)
