"""A quantisation method and a logits processor, added to vLLM as a third party would add them."""

import torch
import torch.nn.functional as F
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization import register_quantization_config
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.v1.worker.gpu.sample.logits_processor.interface import LogitsProcessor

from .cpu.host import constant


class PackedLinear(UnquantizedLinearMethod):
    """Like int4 and NVFP4, whose kernels need a GPU, it leaves no `weight` to read. It loses no precision."""

    def process_weights_after_loading(self, layer):
        layer.packed = layer.weight.data.view(torch.int32)
        del layer.weight

    def apply(self, layer, x, bias=None):
        return F.linear(x, layer.packed.view(torch.float32), bias)


@register_quantization_config("packed")
class Packed(QuantizationConfig):
    get_name, get_supported_act_dtypes = constant("packed"), constant([torch.float32])
    get_min_capability, get_config_filenames = constant(0), constant([])

    @classmethod
    def from_config(cls, config):
        return cls()

    def get_quant_method(self, layer, prefix):
        return PackedLinear() if isinstance(layer, (LinearBase, ParallelLMHead)) else None


class NoEcho(LogitsProcessor):
    """Forbids the last two tokens."""

    ON = {"no_echo": True}  # noqa: RUF012

    def __init__(self, vllm_config, req_states):
        self.history, self.slots = req_states.all_token_ids, {}

    def add_request(self, req_idx, sampling_params):
        self.slots[req_idx] = sampling_params.extra_args == self.ON
        return self.slots[req_idx]

    def apply(self, logits, ctx):
        for row, slot in enumerate(ctx.expanded_idx_mapping.tolist()):
            if self.slots.get(slot):
                committed = self.history.gpu[slot, ctx.pos[row] - 1]
                before = ctx.input_ids[row - 1] if ctx.expanded_local_pos[row] else committed
                logits[row, [before, ctx.input_ids[row]]] = -torch.inf
        return logits
