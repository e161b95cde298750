"""vLLM's schedulers, cutting each step's trees to the size that suits the load.

There is one scheduler for all ranks, so they can't disagree. What it needs from the worker arrives with each
step's tokens, and nothing waits for it.
"""

from dataclasses import dataclass, field
from functools import partial

import numpy as np
from vllm.logger import init_logger
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.metrics.stats import SchedulerStats
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request
from vllm.v1.structured_output.utils import strip_speculative_padding

from ddtree.errors import DDTreeError

from ..metrics import attach
from ..series import STEPS
from .sizing import Sizer, StepCosts
from .tally import RoundTally, Serving

logger = init_logger(f"vllm.{__name__}")


@dataclass(slots=True)
class TreeOutput(ModelRunnerOutput):
    """A step's output, with what the choice of sizes and the metrics rest on."""

    tiers: np.ndarray | None = None  # [B, P]: those of each request's accepted nodes, from its root
    first_choices: np.ndarray | None = None  # [B, depth]: the drafter's chain in the same round
    fallbacks: dict[str, int] = field(default_factory=dict)  # since the start, by cause
    # These two come once, in the first output after the start.
    step_costs: StepCosts | None = None
    serving: Serving | None = None


@dataclass(slots=True)
class TreeGrammarOutput(GrammarOutput):
    # For each request, how many leading nodes are still reasoning, the root included. 0 once masks apply.
    reasoning_nodes: list[int]


class TreeScheduler(Scheduler):
    def __init__(self, *args: object, **kwargs: object) -> None:
        super().__init__(*args, **kwargs)
        config = self.vllm_config.speculative_config.speculator_config
        self.sizer = Sizer(config.ladder(self.vllm_config))
        self.tally = RoundTally(logger.info)
        self.masked_requests: set[str] = set()  # those whose next draft is a chain, for their grammar
        # Without such a table, vLLM pads a new request's only token to the whole budget.
        self.dynamic_sd_lookup = [self.num_spec_tokens] * (self.scheduler_config.max_num_seqs + 1)

    def schedule(self, *args: object, **kwargs: object) -> SchedulerOutput:
        decoding = [
            request
            for request in self.running
            if not request.is_prefill_chunk and not self._needs_no_more_steps(request)
        ]
        size = self._choose(decoding) if decoding else 0
        if decoding:
            self._cut_drafts(decoding, size)
        step = super().schedule(*args, **kwargs)
        # A table may name more nodes than a step has room for.
        step.tree_size = min(size, max(map(len, step.scheduled_spec_decode_tokens.values()), default=0))
        if any(request.request_id in step.num_scheduled_tokens for request in decoding):
            self.tally.add(STEPS, step.tree_size)
        return step

    def _cut_drafts(self, decoding: list[Request], size: int) -> None:
        """Leave each request the nodes that it may get. The worker takes `size` of them on average."""
        ladder = self.sizer.ladder
        tokens = min(ladder.max_tokens, self.max_num_scheduled_tokens)
        reach = ladder.room(size, len(decoding), tokens, self.block_size)
        for request in decoding:
            nodes = min(reach, ladder.chain_size) if request.request_id in self.masked_requests else reach
            request.spec_token_ids = request.spec_token_ids[:nodes]

    def _update_after_schedule(self, scheduler_output: SchedulerOutput) -> None:
        """The drafter builds whole trees, unless the next step would verify none."""
        for request in scheduler_output.scheduled_new_reqs:
            # The worker's recording must know this, and vLLM doesn't send it the salt.
            request.is_salted = bool(self.requests[request.req_id].cache_salt)
        if requests := [self.requests[request_id] for request_id in scheduler_output.num_scheduled_tokens]:
            self.sizer.tiers.fade()
            if self._choose(requests) == 0:
                scheduler_output.num_spec_tokens_to_schedule = 0
        super()._update_after_schedule(scheduler_output)

    def get_grammar_bitmask(self, scheduler_output: SchedulerOutput) -> TreeGrammarOutput | None:
        """The verified rows' masks. vLLM gives each request the whole budget's, of 31 kB each on Qwen3.6."""
        masks = super().get_grammar_bitmask(scheduler_output)
        if masks is None:
            return None
        request_ids = masks.structured_output_request_ids
        verified = []
        counts = []
        by_request = np.split(masks.grammar_bitmask, len(request_ids))
        for request_id, rows in zip(request_ids, by_request, strict=True):
            drafts = scheduler_output.scheduled_spec_decode_tokens.get(request_id, [])
            verified.append(rows[: len(drafts) + 1])
            counts.append(self._count_reasoning_nodes(self.requests[request_id], drafts))
            if counts[-1] == 0:
                self.masked_requests.add(request_id)
        self.masked_requests &= self.requests.keys()
        return TreeGrammarOutput(request_ids, np.concatenate(verified), counts)

    def _count_reasoning_nodes(self, request: Request, drafts: list[int]) -> int:
        """The leading nodes whose masks are right, although vLLM fills them in as if they were a chain.

        Until reasoning ends the grammar doesn't advance, and all rows get one mask.
        """
        manager = self.structured_output_manager
        parser = manager._get_reasoner(request)
        if parser is None or not parser.reasoning_end_token_ids:
            return 0  # An end marker of several tokens could lie along a path, and not in the nodes' order.
        bounds = manager._get_constraint_bounds(request, strip_speculative_padding(drafts))
        return int(bounds.constraint_start)

    def update_from_output(self, scheduler_output: SchedulerOutput, output: ModelRunnerOutput) -> object:
        if isinstance(output, TreeOutput):
            self._learn(scheduler_output, output)
        for request_id in scheduler_output.finished_req_ids:
            self.tally.open_chains.pop(request_id, None)
        return super().update_from_output(scheduler_output, output)

    def make_stats(self, *args: object, **kwargs: object) -> SchedulerStats | None:
        stats = super().make_stats(*args, **kwargs)
        if stats is not None:
            attach(stats, self.tally.take_unsent())
            self.tally.log_when_due()
        return stats

    def _choose(self, requests: list[Request]) -> int:
        context = sum(request.num_tokens for request in requests) // len(requests)
        only_chains = all(request.request_id in self.masked_requests for request in requests)
        return self.sizer.choose(len(requests), context, only_chains)

    def _learn(self, step: SchedulerOutput, output: TreeOutput) -> None:
        if output.step_costs is not None:
            self.sizer.costs = output.step_costs
        if output.serving is not None:
            self.tally.begin(output.serving)
        self.tally.count_fallbacks(output.fallbacks)
        for row, tokens in enumerate(output.sampled_token_ids):
            request_id = output.req_ids[row]
            chain = None
            if tokens and request_id in step.scheduled_spec_decode_tokens:
                assert output.tiers is not None and output.first_choices is not None
                self.sizer.tiers.observe(step.tree_size, output.tiers[row, : len(tokens)])
                chain = output.first_choices[row].tolist()
            if tokens and request_id in self.requests:  # A step may have been in flight when it ended.
                self.tally.count_tokens(request_id, tokens, chain)


class AsyncTreeScheduler(TreeScheduler, AsyncScheduler):
    """The same, a step ahead of the worker."""


def with_trees(users_class: type | partial[Scheduler]) -> type | partial[Scheduler]:
    """What stands for a user's scheduler class in the config. Unlike a class made here, it can be pickled."""
    if isinstance(users_class, partial) or issubclass(users_class, TreeScheduler):
        return users_class
    if not issubclass(users_class, Scheduler):
        raise DDTreeError(
            f"ddtree needs a subclass of vLLM's Scheduler, not {users_class.__name__}: drop --scheduler-cls"
        )
    return partial(_make_extended, users_class)


def _make_extended(users_class: type, **arguments: object) -> Scheduler:
    return type(users_class.__name__, (TreeScheduler, users_class), {})(**arguments)
