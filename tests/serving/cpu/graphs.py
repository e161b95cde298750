"""CUDA graphs, imitated: a capture records each operation with its tensors, and a replay runs only those.

So, as on a GPU, Python values are frozen at capture, and data must arrive through the captured buffers.
"""

from contextlib import contextmanager, nullcontext
from functools import partial, wraps

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten
SYNCS = {aten.item, aten._local_scalar_dense, aten.is_nonzero, aten.nonzero, aten.masked_select, aten.equal}
INDEXING = {aten.index, aten.index_put, aten.index_put_}


def tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def waits_for_device(op, args):
    if op.overloadpacket in INDEXING:
        return any(index.dtype == torch.bool for index in tensors(args[1]))
    if op.overloadpacket is aten.lift_fresh:  # a copy from pageable memory
        return args[0].dim() > 0
    return op.overloadpacket in SYNCS


class Graph:
    capturing = None
    replays = 0

    def __init__(self, *args, **kwargs):
        self.steps = []

    def capture_begin(self, *args, **kwargs):
        Graph.capturing = self

    def capture_end(self):
        Graph.capturing = None

    def replay(self):
        Graph.replays += 1
        with torch.inference_mode():
            for step in self.steps:
                step()


@contextmanager
def capture(graph, *args, **kwargs):
    graph.capture_begin()
    try:
        yield
    finally:
        graph.capture_end()


class Recorder(TorchDispatchMode):
    """Active around all captures."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if op.namespace == "vllm":  # Python functions, which a GPU would not run again either
            with self:
                return op._op_dk(torch._C.DispatchKey.CPU, *args, **kwargs)
        result = op(*args, **kwargs)
        if Graph.capturing:
            assert not waits_for_device(op, args), f"{op} can't be captured"
            inputs = {x.untyped_storage().data_ptr() for x in tensors((args, kwargs))}
            if op._schema.is_mutable:
                Graph.capturing.steps.append(partial(op, *args, **kwargs))
            elif any(x.untyped_storage().data_ptr() not in inputs for x in tensors(result)):  # not a view
                Graph.capturing.steps.append(partial(recompute, result, op, args, kwargs))
        return result


def recompute(result, op, args, kwargs):
    for old, new in zip(tensors(result), tensors(op(*args, **kwargs)), strict=True):
        old.copy_(new)


def kernel(function):
    """Marks what a GPU runs as one launch. It must write its results into its arguments."""

    @wraps(function)
    def launch(*args, **kwargs):
        if Graph.capturing:
            Graph.capturing.steps.append(partial(function, *args, **kwargs))
        with _disable_current_modes():
            return function(*args, **kwargs)

    return launch


def install():
    from vllm.distributed.parallel_state import GroupCoordinator

    GroupCoordinator.graph_capture = lambda group, context=None: nullcontext(context)
    for name in ("all_reduce", "all_gather_into_tensor", "all_gather_single"):
        if hasattr(torch.distributed, name):
            setattr(torch.distributed, name, kernel(getattr(torch.distributed, name)))
    torch.cuda.CUDAGraph, torch.cuda.graph = Graph, capture
    torch.cuda.device = lambda device: nullcontext()
    torch.cuda.get_sync_debug_mode = torch.cuda.set_sync_debug_mode = lambda *args: 0
