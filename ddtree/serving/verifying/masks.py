"""The worker's half of grammars: applying a mask for each verified row, and for no other."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.structured_outputs import StructuredOutputsWorker


class RowMasks:
    """Stands for vLLM's worker, which expects the whole budget's masks from every request.

    That worker is shown each row of logits as a request of its own, with one mask.
    """

    def __init__(self, worker: StructuredOutputsWorker) -> None:
        self.worker = worker
        worker.mask_stride = 1

    def apply_grammar_bitmask(
        self, logits: Tensor, batch: InputBatch, request_ids: list[str], masks: np.ndarray
    ) -> None:
        """logits: [R, V]; masks: [rows of those requests, V / 32], in the order of `request_ids`."""
        bounds = batch.cu_num_logits_np.tolist()
        rows_of = dict(zip(batch.req_ids, map(range, bounds, bounds[1:]), strict=True))
        rows = [row for request_id in request_ids for row in rows_of[request_id]]
        row_bounds = torch.arange(len(logits) + 1, dtype=torch.int32, device=logits.device)
        by_row = replace(batch, req_ids=range(len(logits)), cu_num_logits=row_bounds)
        # Only vLLM's warm-up sends more masks than there are rows, and they forbid nothing.
        self.worker.apply_grammar_bitmask(logits, by_row, rows, masks[: len(logits)])
