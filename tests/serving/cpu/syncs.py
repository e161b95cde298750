"""Finding the host syncs that ddtree's code would make on a GPU.

Here every tensor is on the host, so reads are told apart by who makes them.
"""

import sys
from contextlib import contextmanager
from pathlib import Path

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import ddtree

from .graphs import waits_for_device

PACKAGE = str(Path(ddtree.__file__).parent)


def plugin_caller():
    """The file and function of the nearest caller outside torch and this file, if that is ddtree's."""
    frame, skipped = sys._getframe(), (str(Path(torch.__file__).parent), __file__)
    while frame.f_code.co_filename.startswith(skipped):
        frame = frame.f_back
    code = frame.f_code
    return (Path(code.co_filename).name, code.co_name) if code.co_filename.startswith(PACKAGE) else None


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.files, self.syncs = set(), set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "vllm":
            with self:
                return op._op_dk(torch._C.DispatchKey.CPU, *args, **(kwargs or {}))
        if caller := plugin_caller():
            self.files.add(caller[0])
            if waits_for_device(op, args):
                self.syncs.add(caller)
        return op(*args, **(kwargs or {}))


class Reads(TorchFunctionMode):
    """These never reach the dispatcher on a CPU."""

    def __init__(self, syncs):
        super().__init__()
        self.syncs = syncs

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function.__name__ in ("tolist", "numpy", "cpu", "__array__") and (caller := plugin_caller()):
            self.syncs.add(caller)
        return function(*args, **(kwargs or {}))


@contextmanager
def watch():
    """Gives the `files` of ddtree that ran operations, and the callers that made `syncs`."""
    with Operations() as operations, Reads(operations.syncs):
        yield operations
