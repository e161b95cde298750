"""Trees through vLLM's Gated DeltaNet layers.

vLLM keeps a state per draft token and picks one afterwards. Here verifying writes no state, and the commit
replays the accepted path, so a request has the same single state as without speculation.
"""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.custom_op import op_registry_oot
from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import QwenGatedDeltaNetAttention
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.v1.attention.backends.gdn_attn import GDNAttentionBackend, GDNAttentionMetadataBuilder

from ..kernels.backend import Kernels
from ..kernels.delta_ref import DeltaInputs
from . import METHOD
from .step import current_step


class PlainBuilder(GDNAttentionMetadataBuilder):
    """Metadata for the requests without a tree, as in an engine that doesn't speculate."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.use_spec_decode, self.num_speculative_blocks = False, 0
        self.use_full_cuda_graph = False  # full graphs hold trees only


class PlainBackend(GDNAttentionBackend):
    @staticmethod
    def get_builder_cls() -> type[PlainBuilder]:
        return PlainBuilder


class TreeDeltaNet(QwenGatedDeltaNetAttention):
    """C convolution channels and Hv value heads on this rank."""

    kernels: Kernels
    saved: Tensor  # [requests, N, C + 2 Hv]: the step's inputs, kept for the commit
    slots: Tensor  # [requests] state slots, bound with the cache
    block_end_slots: Tensor  # [requests]: where prefix caching wants the state at the end of a block

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.num_spec = 0  # it widens the convolution's state
        self.enable_fused_gdn_spec_decode = False  # that op would bypass `_forward_core`

    def get_attn_backend(self) -> type[PlainBackend]:
        return PlainBackend

    def get_kv_cache_config(self, vllm_config: Any) -> Any:
        config = super().get_kv_cache_config(vllm_config)
        params = replace(config.manager_config.params, num_speculative_blocks=0)
        return replace(config, manager_config=replace(config.manager_config, params=params))

    def allocate(self, kernels: Kernels, requests: int, size: int) -> None:
        self.kernels = kernels
        width = len(self.conv1d.weight) + 2 * len(self.A_log)
        self.saved = self.A_log.new_zeros(requests, size, width, dtype=self.model_config.dtype)

    def _forward_core(self, mixed_qkv: Tensor, b: Tensor, a: Tensor, core_attn_out: Tensor) -> None:
        """mixed_qkv: [tokens, C]; b and a: [tokens, Hv]; core_attn_out: [tokens, Hv, V]."""
        step = current_step()
        if step is None:
            super()._forward_core(mixed_qkv, b, a, core_attn_out)
            return
        for run in step.runs:
            saved, slots = self.saved[run.requests, : run.nodes.parent.shape[1]], self.slots[run.requests]
            torch.cat([run.view(x) for x in (mixed_qkv, a, b)], -1, out=saved)
            _, inputs = self._convolve(saved, slots, run.nodes.parent)
            run.view(core_attn_out).copy_(self.kernels.tree_delta(inputs, self._state, slots, run.nodes))
        if step[self.prefix] is not None:
            super()._forward_core(*(x[step.rest] for x in (mixed_qkv, b, a, core_attn_out)))

    def commit(self, parent: Tensor, path: Tensor, count: Tensor, to_block_end: Tensor | None) -> None:
        """Advance each state by count[b] nodes of path [B, P], and its block-end copy by to_block_end[b]."""
        batch = len(path)
        raw, inputs = self._convolve(self.saved[:batch], self.slots[:batch], parent)
        for slots, steps in ((self.block_end_slots, to_block_end), (self.slots, count)):
            if steps is not None:
                self.kernels.commit_delta(inputs, self._state, slots[:batch], path, steps)
                self.kernels.commit_conv(raw, self._tail, slots[:batch], path, steps)

    def clear(self, request: int) -> None:
        """vLLM hands out state slots as their last user left them."""
        for cache in self.kv_cache:
            cache.index_fill_(0, self.slots[request : request + 1].long(), 0)

    def _convolve(self, saved: Tensor, slots: Tensor, parent: Tensor) -> tuple[Tensor, DeltaInputs]:
        """The convolution's input [B, N, C], and the recurrence's."""
        heads, keys = len(self.A_log), self.key_dim // self.tp_size
        raw, a, b = saved.split([len(self.conv1d.weight), heads, heads], -1)
        mixed = self.kernels.tree_conv(raw, self.conv1d.weight[:, 0], self._tail, slots, parent)
        q, k, v = mixed.split([keys, keys, heads * self.head_v_dim], -1)
        q, k = (x.unflatten(-1, (-1, self.head_k_dim)) for x in (q, k))
        return raw, DeltaInputs(q, k, v.unflatten(-1, (heads, -1)), a, b, self.A_log, self.dt_bias)

    @property
    def _tail(self) -> Tensor:
        """[state slots, C, taps - 1]"""
        tail: Tensor = self.kv_cache[0]
        return tail if is_conv_state_dim_first() else tail.mT

    @property
    def _state(self) -> Tensor:
        """[state slots, Hv, K, V]"""
        state: Tensor = self.kv_cache[1]
        return state.mT


@contextmanager
def tree_layers() -> Iterator[None]:
    """Models built in here get `TreeDeltaNet`. Other engines in the process keep vLLM's layer."""
    QwenGatedDeltaNetAttention.register_oot(TreeDeltaNet)
    try:
        yield
    finally:
        del op_registry_oot[QwenGatedDeltaNetAttention.__name__]


def size_pages_without_drafts(model_class: Any) -> None:
    """vLLM sizes cache pages by asking the model's class, not its layers, and so would pad for the budget."""
    state_shape = model_class.get_mamba_state_shape_from_config

    def narrowed(config: Any) -> Any:
        if config.speculative_config and config.speculative_config.custom_method == METHOD:
            config = copy.copy(config)
            config.speculative_config = None
        return state_shape(config)

    model_class.get_mamba_state_shape_from_config = staticmethod(narrowed)
