"""vLLM's schedulers, cutting each step's trees to the size that suits the load.

There is one scheduler for all ranks, so they can't disagree. What it needs from the worker arrives with each
step's tokens, and nothing waits for it.
"""

from dataclasses import dataclass, fields
from functools import partial
from typing import Any

import numpy as np
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.outputs import ModelRunnerOutput

from ddtree.errors import DDTreeError

from .grammar import GrammarMasks
from .sizing import Sizer, StepCosts


@dataclass(slots=True)
class TreeOutput(ModelRunnerOutput):
    """A step's output, with what the choice of sizes rests on."""

    paths: np.ndarray | None = None  # [B, P]: each request's accepted nodes, from its root
    step_costs: StepCosts | None = None  # only in the first output after they were measured

    @classmethod
    def of(cls, output: Any, paths: np.ndarray | None, step_costs: StepCosts | None) -> "TreeOutput":
        inherited = {field.name: getattr(output, field.name) for field in fields(output)}
        return cls(**inherited, paths=paths, step_costs=step_costs)


class TreeScheduler(GrammarMasks, Scheduler):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        config = self.vllm_config.speculative_config.speculator_config
        self.sizer = Sizer(config.ladder(self.scheduler_config))
        # Without such a table, vLLM pads a new request's only token to the whole budget.
        self.dynamic_sd_lookup = [self.num_spec_tokens] * (self.scheduler_config.max_num_seqs + 1)

    def schedule(self, *args: Any, **kwargs: Any) -> Any:
        decoding = [
            request
            for request in self.running
            if not request.is_prefill_chunk and not self._needs_no_more_steps(request)
        ]
        if decoding:
            size = self._choose([request.request_id for request in decoding])
            for request in decoding:
                request.spec_token_ids = request.spec_token_ids[:size]
        return super().schedule(*args, **kwargs)

    def _update_after_schedule(self, scheduler_output: Any) -> None:
        """The drafter builds whole trees, unless the next step would verify none."""
        for request in scheduler_output.scheduled_new_reqs:
            # The worker's recording must know this, and vLLM doesn't send it the salt.
            request.is_salted = bool(self.requests[request.req_id].cache_salt)
        request_ids = list(scheduler_output.num_scheduled_tokens)
        if request_ids:
            self.sizer.fade()
            if self._choose(request_ids) == 0:
                scheduler_output.num_spec_tokens_to_schedule = 0
        super()._update_after_schedule(scheduler_output)

    def update_from_output(self, scheduler_output: Any, model_runner_output: Any) -> Any:
        if isinstance(model_runner_output, TreeOutput):
            self._learn(scheduler_output.scheduled_spec_decode_tokens, model_runner_output)
        return super().update_from_output(scheduler_output, model_runner_output)

    def _choose(self, request_ids: list[str]) -> int:
        chains = len(self.masked_requests.intersection(request_ids))
        return self.sizer.choose(len(request_ids), chains)

    def _learn(self, drafts: dict[str, list[int]], output: TreeOutput) -> None:
        if output.step_costs is not None:
            self.sizer.costs = output.step_costs
        if output.paths is None:
            return
        for request_id, tokens, path in zip(
            output.req_ids, output.sampled_token_ids, output.paths, strict=True
        ):
            if request_id not in drafts:
                continue
            size = len(drafts[request_id])
            accepted = path[: len(tokens)]
            if request_id in self.masked_requests:
                # Its first masked round may still have been a tree, so only the path's length counts.
                self.sizer.chains.observe(size, range(min(len(accepted), self.sizer.ladder.chain_size + 1)))
            else:
                self.sizer.trees.observe(size, accepted)


class AsyncTreeScheduler(TreeScheduler, AsyncScheduler):
    """The same, a step ahead of the worker."""


def with_trees(own_class: Any) -> Any:
    """What stands for a user's scheduler class in the config. Unlike a class made here, it can be pickled."""
    if isinstance(own_class, partial) or issubclass(own_class, TreeScheduler):
        return own_class
    if not issubclass(own_class, Scheduler):
        raise DDTreeError(
            f"ddtree needs a subclass of vLLM's Scheduler, not {own_class.__name__}: drop --scheduler-cls"
        )
    return partial(_make_extended, own_class)


def _make_extended(own_class: type, **arguments: Any) -> Any:
    return type(own_class.__name__, (TreeScheduler, own_class), {})(**arguments)
