"""The clock: several ways to decode on the same prompts, and the phases of one round."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import product
from time import perf_counter
from typing import Any

import numpy as np
import psutil
import torch
from tqdm import tqdm

from ddtree.analysis.statistics import spread
from ddtree.engine import Engine
from ddtree.engine.batch import Batch
from ddtree.experiments.data import Request
from ddtree.sampling import SamplingParams, Stages

from .peers import Decoder

Decoded = tuple[list[int], int]  # an output's tokens, and its rounds if an engine of ours counted them


def race(
    arms: Mapping[str, Engine | Decoder], requests: Sequence[Request], params: SamplingParams, repeats: int
) -> tuple[list[dict[str, Any]], list[float]]:
    """A row for each arm, and for each repeat the mean number of cores that other processes or the host took.

    The arms take turns on each request, so that a slow spell hits them alike.
    """
    for arm in arms.values():  # This warms it up.
        _decode(arm, max((request.ids for request in requests), key=len), params)
    outputs: dict[str, dict[int, Decoded]] = {name: {} for name in arms}
    seconds = {name: np.zeros((repeats, len(requests))) for name in arms}
    busy_elsewhere = []
    for repeat in range(repeats):
        began, taken_before = perf_counter(), _seconds_taken_by_others()
        for index, name in tqdm(list(product(range(len(requests)), arms)), f"repeat {repeat + 1}"):
            start = perf_counter()
            outputs[name][index] = _decode(arms[name], requests[index].ids, params)
            seconds[name][repeat, index] = perf_counter() - start
        taken = _seconds_taken_by_others() - taken_before
        busy_elsewhere.append(max(taken, 0) / (perf_counter() - began))

    sources = np.array([request.source for request in requests])
    members = {request.source: sources == request.source for request in requests}
    rows = []
    for name, arm in arms.items():
        texts, rounds = zip(*outputs[name].values(), strict=True)
        lengths = np.array([len(text) for text in texts])
        speeds = {key: lengths[of].sum() / seconds[name][:, of].sum(1) for key, of in members.items()}
        row: dict[str, Any] = {
            "arm": name,
            "tokens": int(lengths.sum()),
            "seconds": float(np.median(seconds[name].sum(1))),
            "equal to plain": sum(text == outputs["plain"][index][0] for index, text in enumerate(texts)),
            "tokens/s": {source: spread(by_repeat) for source, by_repeat in speeds.items()},
        }
        if isinstance(arm, Engine):
            row["nodes"] = arm.budget
            row["block"] = arm.speculation.block_size if arm.speculation else None
            row["tokens/round"] = row["tokens"] / sum(rounds)
            row["ms/round"] = 1000 * row["seconds"] / sum(rounds)
        rows.append(row)
    return rows, busy_elsewhere


def _decode(arm: Engine | Decoder, prompt: list[int], params: SamplingParams) -> Decoded:
    if not isinstance(arm, Engine):
        return arm(prompt), 0
    (output,) = arm.generate([prompt], params)
    return output.token_ids, output.rounds


def _seconds_taken_by_others() -> float:
    """A clock of the processor time that went to other processes, or to a virtual machine's host.

    On a CPU every matrix product waits for its slowest thread, so losing part of one core slows all of them.
    """
    machine = psutil.cpu_times()
    busy = sum(machine) - machine.idle - getattr(machine, "iowait", 0)
    ours = (process.cpu_times() for process in (psutil.Process(), *psutil.Process().children()))
    return float(busy - sum(times.user + times.system for times in ours))


@torch.inference_mode()
def profile(engine: Engine, prompt: list[int], params: SamplingParams) -> dict[str, float]:
    """Milliseconds per round by phase, for one request of `params.max_tokens` and without CUDA graphs."""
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
