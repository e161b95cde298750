"""The requests that fall back from a tree to a chain."""

from collections import Counter
from collections.abc import Callable

import torch
from torch import Tensor
from vllm import SamplingParams
from vllm.logger import init_logger
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput
from vllm.v1.worker.gpu.sample.sampler import Sampler

from ..drafting.trees import Trees
from ..scheduling.scheduler import TreeGrammarOutput
from ..seam import wrap

logger = init_logger(f"vllm.{__name__}")

CAUSES = {"grammar": "a grammar", "custom_processor": "a custom logits processor"}  # by their label
BUILT_IN_PROCESSORS = 3  # logit bias, penalties and bad words


class Chains:
    """Grammars and custom processors take the rows before a draft for that draft's history."""

    def __init__(self, sampler: Sampler, trees: Trees, fallbacks: Counter[str]) -> None:
        self.trees = trees
        self.slots: dict[str, int] = sampler.req_states.req_id_to_index
        self.custom_slots: set[int] = set()  # those just admitted that a custom processor acts on
        for processor in sampler.logits_processors[BUILT_IN_PROCESSORS:]:
            wrap(processor, "add_request", self._offer_request)
        # By slot, in a step with grammars: how many leading nodes have right masks, wherever they branch.
        self.usable_nodes: Tensor | None = None

        self.fallen_back: set[str] = set()  # unfinished requests
        self.counts = fallbacks  # of requests since the start, by cause
        self.counts.update(dict.fromkeys(CAUSES, 0))

    def admit(self, scheduler_output: SchedulerOutput) -> None:
        """Call in every step, after vLLM has added its new requests."""
        self.fallen_back -= scheduler_output.finished_req_ids
        for request in scheduler_output.scheduled_new_reqs:
            slot = self.slots[request.req_id]
            self.trees.chain_only[slot] = request.req_id in self.fallen_back  # It may have been preempted.
            if slot in self.custom_slots:
                self._fall_back(request.req_id, "custom_processor")
        self.custom_slots.clear()

    def follow_grammars(self, grammar_output: GrammarOutput | None) -> None:
        """Call before sampling, with the scheduler's `TreeGrammarOutput` or None."""
        if not isinstance(grammar_output, TreeGrammarOutput):  # vLLM's warm-up makes a plain one.
            self.usable_nodes = None
            return
        usable = [self.trees.size] * len(self.trees.chain_only)
        request_ids = grammar_output.structured_output_request_ids
        for request_id, count in zip(request_ids, grammar_output.reasoning_nodes, strict=True):
            usable[self.slots[request_id]] = count
            if count == 0:
                self._fall_back(request_id, "grammar")
        self.usable_nodes = async_tensor_h2d(usable, dtype=torch.int64, device=self.trees.parent.device)

    def drop_wrongly_masked(self, tokens: Tensor, slots: Tensor) -> Tensor:
        """The nodes' tokens [B, N], with -1 where the walk must not go because the grammar's mask is wrong.

        Besides the nodes that still reason, the masks are right as far as a tree begins as a chain.
        """
        if self.usable_nodes is None:
            return tokens
        node = torch.arange(tokens.shape[1], device=tokens.device)
        usable = (node < self.usable_nodes[slots, None]) | (node == self.trees.depth[slots])
        return torch.where(usable, tokens, -1)

    def _offer_request(self, add_request: Callable[..., bool], slot: int, params: SamplingParams) -> bool:
        """vLLM doesn't record which of its processors took a request."""
        taken = add_request(slot, params)
        if taken:
            self.custom_slots.add(slot)
        return taken

    def _fall_back(self, request_id: str, cause: str) -> None:
        if request_id in self.fallen_back:
            return
        self.fallen_back.add(request_id)
        self.trees.chain_only[self.slots[request_id]] = True
        if not self.counts[cause]:
            logger.warning(
                "Request %s gets a chain in place of a tree, because %s applies to it. "
                "Later ones are only counted.",
                request_id,
                CAUSES[cause],
            )
        self.counts[cause] += 1
