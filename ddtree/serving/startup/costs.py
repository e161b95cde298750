"""Timing whole steps, on made-up requests that take the path of real ones.

vLLM's dummy runs would leave out the logits, the sampler and the commit, and route no token to an expert.
"""

import random
import statistics
import time
from collections import deque
from itertools import count, islice, pairwise

import torch
from vllm import SamplingParams
from vllm.distributed import get_tp_group
from vllm.logger import init_logger
from vllm.v1.core.sched.output import NewRequestData, SchedulerOutput
from vllm.v1.request import Request
from vllm.v1.worker.gpu import warmup
from vllm.v1.worker.gpu.async_utils import AsyncOutput
from vllm.v1.worker.gpu_worker import Worker

from ..scheduling.sizing import StepCosts
from .capture import most_in_graphs

logger = init_logger(f"vllm.{__name__}")

PROMPT_TOKENS = 4
LONG_CONTEXTS = (65536, 16384, 4096)  # The first that fits is timed, in enough requests to make 64k tokens.
LEAST_LONG_TOKENS = 32768  # The attention of fewer is lost in the clock's noise.
TIMED_STEPS = 3
STEPS = TIMED_STEPS + 1  # The first one's end starts the clock.


@torch.inference_mode()
def measure_step_costs(worker: Worker) -> StepCosts:
    """Every rank must call this at once, while no request is running. It overwrites cache blocks."""
    runner = worker.model_runner
    sizes = runner.ladder.most_requests
    in_graphs = most_in_graphs(runner.vllm_config, runner.ladder)
    seconds = {}
    per_token: dict[int, float] = {}
    for number, (size, most_requests) in enumerate(sorted(sizes.items()), 1):
        trial = Trial(worker, size)
        most = min(most_requests, trial.most_requests)
        if not most:
            continue
        if worker.rank == 0:
            logger.info("Timing steps of %d nodes (size %d of %d)", size, number, len(sizes))
        loads = set(_doubling_up_to(most))
        if 0 < in_graphs[size] < most:  # A step's cost jumps where its graphs end.
            loads |= {in_graphs[size], in_graphs[size] + 1}
        seconds[size] = {requests: trial.seconds(requests) for requests in sorted(loads)}
        if (slope := _seconds_per_token(trial, most)) is not None:
            # No size attends faster than a smaller one, whatever the clock's noise says.
            per_token[size] = max([slope, 0, *per_token.values()])
    # Under torchrun each rank has a scheduler of its own, and they must all choose the same sizes.
    costs: StepCosts = get_tp_group().broadcast_object(StepCosts(seconds, PROMPT_TOKENS, per_token))
    return costs


def _seconds_per_token(short: "Trial", most_requests: int) -> float | None:
    """What each token of a request's context adds to a step. None if too few fit to tell."""
    for context in LONG_CONTEXTS:
        long = Trial(short.worker, short.size, context)
        requests = min(most_requests, long.most_requests, LONG_CONTEXTS[0] // context)
        if requests * context >= LEAST_LONG_TOKENS:
            return (long.seconds(requests) - short.seconds(requests)) / (requests * context)
    return None


def _doubling_up_to(most: int) -> list[int]:
    return [*(1 << power for power in range((most - 1).bit_length())), most]


class Trial:
    """Steps of one size. All but the last few tokens of `context` count as cached, and are never computed."""

    def __init__(
        self,
        worker: Worker,
        size: int,
        context: int = PROMPT_TOKENS,
        sampling: dict[str, object] | None = None,
    ) -> None:
        """Without `sampling`, requests have the server's default settings."""
        self.worker = worker
        self.runner = runner = worker.model_runner
        self.size = size
        self.context = max(context, PROMPT_TOKENS)
        reach = runner.ladder.reach(size, runner.max_num_reqs) if size else 0  # A plain engine has no ladder.
        self.longest_round = min(reach, runner.speculator.trees.max_depth) + 1 if size else 1
        self.length = self.context + (STEPS - 1) * self.longest_round + reach + 2
        count_blocks = warmup._warmup_block_counter(runner)
        groups = runner.kv_cache_config.kv_cache_groups
        self.blocks = [count_blocks(self.length, group) for group in groups]  # of one request, by group
        sampling = sampling or runner.model_config.get_diff_sampling_param()
        self.params = SamplingParams(**sampling | {"max_tokens": self.length, "seed": 0})

    @property
    def most_requests(self) -> int:
        """How many fit in the cache, whose block 0 is the null block, and in one step."""
        runner = self.runner
        if self.length > runner.max_model_len:
            return 0
        in_cache = (runner.kv_cache_config.num_blocks - 1) // sum(self.blocks)
        return int(min(in_cache, runner.max_num_tokens // max(PROMPT_TOKENS, self.size + 1)))

    def seconds(self, requests: int) -> float:
        """The median time between outputs, with as many steps in flight as the engine keeps."""
        request_ids = [f"_cost_{index}_" for index in range(requests)]
        self._launch(self._prefill(request_ids)).get_output()

        in_flight: deque[AsyncOutput] = deque()
        ends = []
        for step in range(STEPS):
            in_flight.append(self._launch(self._decode(request_ids, step)))
            allowed = self.runner.vllm_config.max_concurrent_batches - 1 if step + 1 < STEPS else 0
            while len(in_flight) > allowed:
                in_flight.popleft().get_output()
                ends.append(time.perf_counter())
        torch.accelerator.synchronize()

        finish = SchedulerOutput.make_empty()
        finish.finished_req_ids = set(request_ids)
        self.worker.execute_model(finish)
        return statistics.median(later - earlier for earlier, later in pairwise(ends))

    def _launch(self, step: SchedulerOutput) -> AsyncOutput:
        step.total_num_scheduled_tokens = sum(step.num_scheduled_tokens.values())
        step.num_spec_tokens_to_schedule = self.runner.num_speculative_steps if self.size else 0
        self.worker.execute_model(step)
        return self.worker.sample_tokens(None)

    def _prefill(self, request_ids: list[str]) -> SchedulerOutput:
        step = SchedulerOutput.make_empty()
        free_blocks = count(1)
        for request_id in request_ids:
            # Prompts differ, so that a mixture of experts wakes as many as it would in use.
            prompt = random.Random(request_id).choices(range(self.runner.vocab_size), k=self.context)
            block_ids = tuple(list(islice(free_blocks, blocks)) for blocks in self.blocks)
            request = Request(request_id, prompt, self.params, None)
            request.num_computed_tokens = self.context - PROMPT_TOKENS
            step.scheduled_new_reqs.append(NewRequestData.from_request(request, block_ids, prompt))
            step.num_scheduled_tokens[request_id] = PROMPT_TOKENS
        if self.runner.kv_block_zeroer is not None:
            step.new_block_ids_to_zero = list(range(1, next(free_blocks)))
        return step

    def _decode(self, request_ids: list[str], steps_done: int) -> SchedulerOutput:
        step = SchedulerOutput.make_empty()
        running = step.scheduled_cached_reqs
        running.req_ids = request_ids
        running.num_computed_tokens = [self.context + steps_done * self.longest_round] * len(request_ids)
        running.new_block_ids = [None] * len(request_ids)
        reach = self.runner.ladder.reach(self.size, len(request_ids)) if self.size else 0
        step.num_scheduled_tokens = dict.fromkeys(request_ids, reach + 1)
        step.tree_size = self.size
        if self.size:
            step.scheduled_spec_decode_tokens = dict.fromkeys(request_ids, [-1] * reach)
        return step
