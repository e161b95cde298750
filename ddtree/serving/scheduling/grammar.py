"""The scheduler's half of grammars: sending the verified rows' masks, and telling which of them are right.

vLLM fills a request's masks as if its nodes were a chain. Until reasoning ends the grammar doesn't advance
and all rows get one mask, so the masks are right for every node before the first that ends reasoning.
"""

from dataclasses import dataclass

import numpy as np
from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager
from vllm.v1.structured_output.utils import strip_speculative_padding


@dataclass(slots=True)
class TreeGrammarOutput(GrammarOutput):
    # For each request, how many leading nodes are still reasoning, the root included. 0 once masks apply.
    reasoning_nodes: list[int]


class GrammarMasks:
    """A mixin for vLLM's schedulers."""

    requests: dict[str, Request]
    structured_output_manager: StructuredOutputManager
    masked_requests: frozenset[str] = frozenset()  # those whose next draft is a chain

    def get_grammar_bitmask(self, scheduler_output: SchedulerOutput) -> TreeGrammarOutput | None:
        masks = super().get_grammar_bitmask(scheduler_output)  # type: ignore[misc]
        if masks is None:
            return None
        request_ids = masks.structured_output_request_ids
        drafts = scheduler_output.scheduled_spec_decode_tokens
        counts = [self._count_reasoning_nodes(self.requests[id_], drafts.get(id_, [])) for id_ in request_ids]
        masked = {id_ for id_, count in zip(request_ids, counts, strict=True) if count == 0}
        self.masked_requests = frozenset(id_ for id_ in self.masked_requests | masked if id_ in self.requests)
        # vLLM gives each request rows for the whole budget, of 31 kB each on Qwen3.6.
        by_request = np.split(masks.grammar_bitmask, len(request_ids))
        verified = [
            rows[: len(drafts.get(id_, ())) + 1] for id_, rows in zip(request_ids, by_request, strict=True)
        ]
        return TreeGrammarOutput(request_ids, np.concatenate(verified), counts)

    def _count_reasoning_nodes(self, request: Request, drafts: list[int]) -> int:
        manager = self.structured_output_manager
        parser = manager._get_reasoner(request)
        if parser is None or not parser.reasoning_end_token_ids:
            return 0  # An end marker of several tokens could lie along a path, and not in the nodes' order.
        bounds = manager._get_constraint_bounds(request, strip_speculative_padding(drafts))
        return int(bounds.constraint_start)
