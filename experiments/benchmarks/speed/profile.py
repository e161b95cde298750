"""Where a round's time goes, and how time and memory grow with the text."""

import copy
import ctypes
import gc
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import psutil
import torch

from ddtree.engine import Engine
from ddtree.engine.batch import Batch
from ddtree.sampling import SamplingParams, Stages

PHASES = ("draft", "build", "verify", "attention", "head", "accept", "commit")


class Timed:
    """Stands in for a callable, and adds the time of each call to one entry of `seconds`."""

    def __init__(
        self, inner: Callable[..., Any], seconds: dict[str, float], phase: str, wait: Callable[[], Any]
    ) -> None:
        self.inner = inner
        self.seconds = seconds
        self.phase = phase
        self.wait = wait

    def __getattr__(self, name: str) -> Any:
        return getattr(self.inner, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self.wait()
        start = time.perf_counter()
        result = self.inner(*args, **kwargs)
        self.wait()
        self.seconds[self.phase] += time.perf_counter() - start
        return result


def _release_free_memory() -> None:
    """Or the request would reuse what the allocator kept from earlier ones, and seem to add nothing."""
    gc.collect()
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


@torch.inference_mode()
def profile(engine: Engine, prompt: list[int], params: SamplingParams) -> dict[str, float]:
    """Milliseconds per round by phase, eagerly; and the MiB that the request added, beside its caches'."""
    assert engine.speculation is not None
    seconds = dict.fromkeys((*PHASES, "round"), 0.0)
    process = psutil.Process()
    wait = torch.cuda.synchronize if engine.target.device.type == "cuda" else lambda: None

    def timed(inner: Any, phase: str) -> Any:
        return Timed(inner, seconds, phase, wait)

    _release_free_memory()
    before = peak = process.memory_info().rss
    target: Any = copy.copy(engine.target)
    speculation = replace(engine.speculation, builder=timed(engine.speculation.builder, "build"))
    batch = Batch(target, speculation, 1, len(prompt) + params.max_tokens, Stages.needed_by([params]))
    batch.admit(0, prompt, params, 0, engine.prefill_chunk)
    state: Any = batch.draft_state
    # The drafter's commit computes its next context, which is drafting.
    state.draft = timed(state.draft, "draft")
    state.commit = timed(state.commit, "draft")
    target.kernels = replace(target.kernels, tree_attention=timed(target.kernels.tree_attention, "attention"))
    for name, phase in {"verify": "verify", "lm_head": "head", "commit": "commit"}.items():
        setattr(target, name, timed(getattr(target, name), phase))

    rounds = 0
    remaining = min(params.max_tokens, target.max_length - len(prompt))
    while remaining > 0:
        remaining -= len(timed(batch.step, "round")()[0].token_ids)
        rounds += 1
        peak = max(peak, process.memory_info().rss)
    seconds["verify"] -= seconds["attention"]
    seconds["accept"] = seconds["round"] - sum(seconds[phase] for phase in PHASES)
    caches = batch.cache.nbytes
    sizes = {"added MiB": (peak - before) / 2**20, "caches MiB": caches / 2**20}
    return {phase: 1000 * total / rounds for phase, total in seconds.items()} | sizes
