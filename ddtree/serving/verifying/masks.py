"""The worker's half of grammars: applying a mask for each scheduled row, and for no other."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.structured_outputs import StructuredOutputsWorker


class RowMasks:
    """Stands for vLLM's worker, which expects the whole budget's masks from every request.

    That worker is shown each mask as a request of its own, from the mask's row to the end of its true
    request's. So it skips the masks of nodes that the step's sharing left out.
    """

    def __init__(self, worker: StructuredOutputsWorker) -> None:
        self.worker = worker
        worker.mask_stride = 1

    def apply_grammar_bitmask(
        self, logits: Tensor, batch: InputBatch, request_ids: list[str], masks: np.ndarray
    ) -> None:
        """logits: [R, V]; masks: [M, V / 32], for the scheduled rows of `request_ids`, in their order."""
        drafts = batch.num_draft_tokens_per_req
        index_of = {request_id: index for index, request_id in enumerate(batch.req_ids)}
        owners = [
            (index, node)
            for index in map(index_of.__getitem__, request_ids)
            for node in range(1 if drafts is None else drafts[index] + 1)
        ]
        request, node = async_tensor_h2d(owners, dtype=torch.int32, device=logits.device).unbind(1)
        bounds = batch.cu_num_logits
        spans = torch.stack([bounds[request] + node, bounds[request + 1]], 1).flatten()  # [2 M]
        by_mask = replace(batch, req_ids=range(len(spans)), cu_num_logits=spans)
        # Only vLLM's warm-up sends more masks than there are rows, and they forbid nothing.
        self.worker.apply_grammar_bitmask(logits, by_mask, range(0, len(spans), 2), masks[: len(owners)])
