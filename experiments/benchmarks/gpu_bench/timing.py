"""Timing short pieces of device work against each other."""

import time
from collections.abc import Callable, Mapping
from typing import Any

import torch

from ddtree.analysis.statistics import spread
from ddtree.graphs import capture

Row = dict[str, Any]  # of a printed table, by column

FLUSH_BYTES = 1 << 28  # above any L2 cache; in a model, other layers have run since the last call


def microseconds(work: Mapping[str, Callable[[], Any]], device: torch.device, repeats: int) -> Row:
    """Each contender's median, lowest and highest, or why it failed. On CUDA all replay as graphs."""
    failures: dict[str, Any] = {}
    steps = {}
    for name, step in work.items():
        try:
            step()
            steps[name] = capture(step, device) if device.type == "cuda" else step
        except Exception as error:  # A rival that this device or shape lacks must not hide the others.
            failures[name] = f"failed: {first_line(error)}"
    flush = torch.empty(FLUSH_BYTES if device.type == "cuda" else 0, dtype=torch.uint8, device=device)
    times: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(repeats):
        for name, step in steps.items():
            flush.zero_()
            times[name].append(_once(step, device))
    return failures | {name: spread(runs) for name, runs in times.items()}


def _once(step: Callable[[], Any], device: torch.device) -> float:
    if device.type != "cuda":
        began = time.perf_counter()
        step()
        return 1e6 * (time.perf_counter() - began)
    start = torch.cuda.Event(enable_timing=True)
    end = torch.cuda.Event(enable_timing=True)
    start.record()
    step()
    end.record()
    end.synchronize()
    return 1e3 * start.elapsed_time(end)


def first_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
