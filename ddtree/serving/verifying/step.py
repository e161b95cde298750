"""Splitting one of vLLM's batches into its trees and the rest.

vLLM sorts requests with drafts first, so the trees are the batch's first rows.
"""

from dataclasses import replace

import numpy as np
from vllm.forward_context import get_forward_context
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.worker.gpu.input_batch import InputBatch

from ddtree.kernels.nodes import Nodes

from ..scheduling.sizing import Ladder
from ..seam import BATCH_BY_REQUEST, BATCH_BY_TOKEN, BATCH_CLEARED


class Step(dict[str, object]):
    """vLLM's attention metadata by layer, built for the requests without a tree, and the trees beside it."""

    def __init__(self, rest: dict[str, object], nodes: Nodes, rows: int) -> None:
        super().__init__(rest)
        self.nodes = nodes
        self.trees = slice(rows)  # of the batch's tokens
        self.rest = slice(rows, None)

    def __missing__(self, layer: str) -> None:
        return None  # Every request has a tree.


def current_step() -> Step | None:
    """Inside a forward pass; None if it has no trees."""
    metadata = get_forward_context().attn_metadata
    return metadata if isinstance(metadata, Step) else None


def cut_to_fit(scheduled: SchedulerOutput, ladder: Ladder) -> SchedulerOutput:
    """vLLM's warm-up makes steps of its own, with whole trees for more requests than the buffers hold."""
    if hasattr(scheduled, "tree_size"):  # It is ours.
        return scheduled
    drafts = scheduled.scheduled_spec_decode_tokens
    if scheduled.num_spec_tokens_to_schedule and len(scheduled.num_scheduled_tokens) > ladder.most_drafted:
        scheduled = replace(scheduled, num_spec_tokens_to_schedule=0)
    rows = len(drafts) + sum(map(len, drafts.values()))
    if len(drafts) <= ladder.most_drafted and rows <= ladder.max_rows:
        return scheduled
    size = ladder.max_rows // len(drafts) - 1 if len(drafts) <= ladder.most_drafted else 0
    tokens = scheduled.num_scheduled_tokens | dict.fromkeys(drafts, size + 1)
    return replace(
        scheduled,
        scheduled_spec_decode_tokens={request: nodes[:size] for request, nodes in drafts.items() if size},
        num_scheduled_tokens=tokens,
        total_num_scheduled_tokens=sum(tokens.values()),
    )


def count_trees(batch: InputBatch) -> int:
    """How many of the leading requests have drafts."""
    if not batch.num_draft_tokens:
        return 0
    drafts = batch.num_draft_tokens_per_req[: np.count_nonzero(batch.num_draft_tokens_per_req)]
    if not drafts.all() or not np.array_equal(drafts + 1, batch.num_scheduled_tokens[: len(drafts)]):
        raise RuntimeError("ddtree expects requests with drafts first, each with one token before its drafts")
    return len(drafts)


def rest_of(batch: InputBatch, requests: int, tokens: int) -> InputBatch:
    """The batch without its first requests and their tokens. `seam.py` says how each field is cut."""
    cut: dict[str, object] = dict.fromkeys(BATCH_CLEARED)
    for names, first in ((BATCH_BY_REQUEST, requests), (BATCH_BY_TOKEN, tokens)):
        cut |= {name: value[first:] for name in names if (value := getattr(batch, name)) is not None}
    # From vLLM 0.36: by group of layers and then by row, where a prefill saves its state for prefix caching.
    if checkpoints := getattr(batch, "mamba_prefill_checkpoints", None):
        cut["mamba_prefill_checkpoints"] = {
            group: {row - requests: checkpoint for row, checkpoint in by_row.items()}
            for group, by_row in checkpoints.items()
        }
    return replace(
        batch,
        num_reqs=batch.num_reqs - requests,
        num_reqs_after_padding=batch.num_reqs - requests,
        num_tokens=batch.num_tokens - tokens,
        num_tokens_after_padding=batch.num_tokens_after_padding - tokens,
        num_draft_tokens=0,
        query_start_loc=batch.query_start_loc[requests:] - tokens,
        query_start_loc_np=batch.query_start_loc_np[requests:] - tokens,
        seq_lens=batch.seq_lens[requests:].clone(),  # Kernels are compiled for aligned pointers.
        **cut,
    )
