"""The time of one decode step in vLLM, on random weights at a real model's shapes. Nothing is downloaded.

Random drafts are not accepted, so this is the cost of a round, and says nothing of accept length.
"""

import json
import sys
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

from ddtree.analysis.statistics import spread
from ddtree.builders import TreeSpec
from ddtree.errors import DDTreeError
from ddtree.experiments.harness.schema import Count
from ddtree.experiments.harness.settings import Settings
from ddtree.experiments.harness.store import open_run
from ddtree.files import read_stored, write_json, write_stored
from ddtree.sampling import continuation_settings
from ddtree.serving.flags import absolute, speculative_config

from ..serve_bench.arms import FORMAT, engine_flags, report, run_in_turn, split_arm
from ..serve_bench.server import first_error, started, vllm_version
from ..serve_bench.settings import ArmsSection

BASELINE = "dflash-15"
OUTPUT_TOKENS = 2048  # more than a request can reach while it is timed
RESERVED_FLAGS = ("--model", "--load-format", "--speculative-config")


class StepsSection(ArmsSection):
    context: Count
    timed: Count
    target: dict[str, Any]  # its config.json
    drafter: dict[str, Any]  # its config.json, without the sizes that it shares with the target


class ServeStepsSettings(Settings):
    steps: StepsSection


@dataclass(frozen=True)
class Job:
    """What `step_timer` does in a process of its own, since an engine keeps its GPU memory."""

    flags: list[str]  # of `vllm serve`
    sampling: dict[str, Any]
    context: int
    timed_steps: int
    files: dict[int, Path]  # where each concurrency's `Timing` goes


@dataclass(frozen=True)
class Timing:
    """Medians over the timed steps."""

    step_ms: float
    running: float


def run(settings: ServeStepsSettings, folder: Path) -> None:
    steps = settings.steps
    flags = {arm: arm_flags(steps, arm, folder) for arm in steps.arms}
    vllm_version()
    open_run(folder, settings)
    shared = {key: steps.target[key] for key in ("hidden_size", "vocab_size", "max_position_embeddings")}
    write_json(folder / "target" / "config.json", steps.target)
    write_json(folder / "drafter" / "config.json", shared | steps.drafter)

    def measure(arm: str, files: dict[int, Path]) -> None:
        job = Job(flags[arm], continuation_settings(settings.sampling), steps.context, steps.timed, files)
        write_stored(folder / "job.json", job, FORMAT)
        log = folder / f"{arm}.log"
        with started(
            [sys.executable, "-m", f"{__package__}.step_timer", str(folder / "job.json")], log
        ) as timer:
            timer.wait()
        if not all(file.exists() for file in files.values()):
            raise DDTreeError(f"vLLM ended with {first_error(log)}")

    runs = run_in_turn(steps.arms, steps, folder, measure, lambda file: read_stored(file, Timing, FORMAT))
    report(folder / "serve_steps.json", summarise(runs.results), runs.failures)


def arm_flags(steps: StepsSection, arm: str, folder: Path) -> list[str]:
    """`arm` is plain, dflash-TOKENS, or a tree with its budget."""
    limits = {
        "--max-num-seqs": max(steps.concurrency),
        "--max-model-len": steps.context + OUTPUT_TOKENS,
        "--max-num-batched-tokens": 8192,
    }
    flags = [f"--model={folder.resolve() / 'target'}", "--load-format=dummy", "--skip-tokenizer-init"]
    flags += engine_flags(steps, limits, RESERVED_FLAGS)
    if arm == "plain":
        return flags
    name, tokens = split_arm(arm, others="plain")
    drafter = absolute(folder / "drafter")
    if name == "dflash":
        keys = speculative_config(drafter, budget=tokens, method=name)
    else:
        TreeSpec(name, tokens).factory()
        keys = speculative_config(drafter, budget=tokens, tree=name, size="fixed")
    return [*flags, "--speculative-config", json.dumps(keys | steps.speculation)]


def summarise(results: dict[tuple[str, int], list[Timing]]) -> list[dict[str, Any]]:
    """An arm is set against the baseline only where both ran as many requests at once."""
    medians = {
        key: Timing(median(run.step_ms for run in runs), median(run.running for run in runs))
        for key, runs in results.items()
        if runs
    }
    rows = []
    for (arm, level), timing in medians.items():
        baseline = medians.get((BASELINE, level))
        ratio = timing.step_ms / baseline.step_ms if baseline and baseline.running == timing.running else None
        rows.append(
            {
                "arm": arm,
                "concurrency": level,
                "running": timing.running,
                "step ms": spread([run.step_ms for run in results[arm, level]]),
                f"over {BASELINE}": ratio,
                "goal": _goal(arm, level),
            }
        )
    return rows


def _goal(arm: str, level: int) -> float | None:
    """The most that a tree's step should cost beside the baseline's, on an H100 or H200 at 27B shapes."""
    name, _, budget = arm.partition("-")
    if name == "dflash":
        return None
    if budget == "15":
        return 1.05
    return 1.08 if (budget, level) == ("63", 1) else None
