"""Replaying a round as one CUDA graph."""

import gc
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch


def can_capture(device: torch.device) -> bool:
    return device.type == "cuda"


def capture(step: Callable[[], object], device: torch.device) -> Callable[[], object]:
    """A replay of `step`, which must work in fixed buffers. It runs a few times first.

    If `step` waits for the device, as some quantised layers of transformers and some users' builders do, it
    is returned as it is, with a warning.
    """
    with torch.cuda.device(device):
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            step()  # This compiles and checks the kernels, which may sync.
            syncs = _syncs(step)
        torch.cuda.current_stream().wait_stream(stream)
        if syncs:
            warnings.warn(
                "a layer of this model, or your builder, waits for the device, so rounds run without a CUDA "
                "graph and are slower",
                stacklevel=2,
            )
            return step
        graph = torch.cuda.CUDAGraph()
        with _no_garbage_collection(), torch.cuda.graph(graph, stream=stream):
            step()
    return graph.replay


@contextmanager
def _no_garbage_collection() -> Iterator[None]:
    """Freeing another graph, as a dead engine in a reference cycle holds one, would make a capture fail."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _syncs(step: Callable[[], object]) -> bool:
    """Found by a trial, because a capture that fails can leave the device unusable."""
    previous = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")  # No user can help it.
        torch.cuda.set_sync_debug_mode("error")
        try:
            step()
        except RuntimeError as error:
            if "synchroniz" not in str(error):
                raise
            return True
        finally:
            torch.cuda.set_sync_debug_mode(previous)
    return False
