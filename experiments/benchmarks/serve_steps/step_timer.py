"""Times decode steps of one vLLM engine in this process. `serve_steps` runs it with the path of a job."""

import os
import sys
import time
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

from ddtree.files import read_stored, write_stored

from ..serve_bench.arms import FORMAT
from .study import Job, Timing

SETTLING_STEPS = 6  # with no newly started request, before timing begins


def main(job: Job) -> None:
    # vLLM reads these as it is imported. With the engine in this process, one call is one step.
    os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", HF_HUB_OFFLINE="1", VLLM_NO_USAGE_STATS="1")
    from vllm import EngineArgs, LLMEngine, SamplingParams
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    flags = EngineArgs.add_cli_args(FlexibleArgumentParser()).parse_args(job.flags)
    engine = LLMEngine.from_engine_args(EngineArgs.from_cli_args(flags))
    endless = {"max_tokens": None, "ignore_eos": True, "detokenize": False}
    params = SamplingParams(**job.sampling | endless)
    for level, file in job.files.items():
        write_stored(file, time_steps(engine, params, level, job), FORMAT)
    engine.engine_core.shutdown()


def time_steps(engine: Any, params: Any, requests: int, job: Job) -> Timing:
    names = [f"{requests}.{index}" for index in range(requests)]
    prompts = np.random.default_rng(requests).integers(
        engine.model_config.get_vocab_size(), size=(requests, job.context)
    )
    for name, prompt in zip(names, prompts.tolist(), strict=True):
        engine.add_request(name, {"prompt_token_ids": prompt}, params)
    _finish_prefills(engine)

    seconds, running = [], []
    for _ in range(job.timed_steps):
        start = time.perf_counter()
        outputs = engine.step()
        seconds.append(time.perf_counter() - start)
        running.append(len(outputs))
    engine.abort_request(names)
    while engine.has_unfinished_requests():
        engine.step()
    return Timing(step_ms=1000 * median(seconds), running=median(running))


def _finish_prefills(engine: Any) -> None:
    """Step until every request that the cache has room for is decoding."""
    decoding: set[str] = set()
    settled = 0
    while settled < SETTLING_STEPS:
        answered = {output.request_id for output in engine.step()}
        settled = settled + 1 if answered and answered <= decoding else 0
        decoding |= answered
        if not engine.has_unfinished_requests():
            raise RuntimeError("the requests ended before they were timed: raise --max-model-len")


if __name__ == "__main__":
    main(read_stored(Path(sys.argv[1]), Job, FORMAT))
