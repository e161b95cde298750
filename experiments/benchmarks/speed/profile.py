"""Where a round's time goes."""

import copy
from collections.abc import Callable
from dataclasses import replace
from time import perf_counter
from typing import Any

import torch

from ddtree.engine import Engine
from ddtree.engine.batch import Batch
from ddtree.sampling import SamplingParams, Stages


@torch.inference_mode()
def profile(engine: Engine, prompt: list[int], params: SamplingParams) -> dict[str, float]:
    """Milliseconds per round by phase, for one request and without CUDA graphs."""
    seconds = dict.fromkeys(("draft", "verify", "attention", "commit", "round"), 0.0)
    wait = torch.cuda.synchronize if engine.target.device.type == "cuda" else lambda: None

    def timed(step: Callable[..., Any], phase: str) -> Any:
        def call(*args: Any, **keywords: Any) -> Any:
            wait()
            start = perf_counter()
            result = step(*args, **keywords)
            wait()
            seconds[phase] += perf_counter() - start
            return result

        return call

    target: Any = copy.copy(engine.target)
    batch = Batch(target, engine.speculation, 1, len(prompt) + params.max_tokens, Stages.needed_by([params]))
    batch.admit(0, prompt, params, 0, engine.prefill_chunk)
    state: Any = batch.draft_state
    state.draft = timed(state.draft, "draft")
    state.commit = timed(state.commit, "draft")  # It computes the drafter's next context.
    target.verify = timed(target.verify, "verify")
    target.commit = timed(target.commit, "commit")
    target.kernels = replace(target.kernels, tree_attention=timed(target.kernels.tree_attention, "attention"))

    rounds = 0
    remaining = min(params.max_tokens, target.max_length - len(prompt))
    while remaining > 0:
        remaining -= len(timed(batch.step, "round")()[0].token_ids)
        rounds += 1
    seconds["build and accept"] = seconds["round"] - seconds["draft"] - seconds["verify"] - seconds["commit"]
    seconds["verify"] -= seconds["attention"]
    return {phase: 1000 * total / rounds for phase, total in seconds.items()}
