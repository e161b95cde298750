"""Trees through vLLM's Gated DeltaNet layers.

vLLM keeps a state per draft token and picks one afterwards. Here verifying writes no state, and the commit
replays the accepted path, so a request has the same single state as without speculation.
"""

import copy
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from torch import Tensor
from vllm.config import VllmConfig
from vllm.model_executor.custom_op import op_registry_oot
from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import QwenGatedDeltaNetAttention
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.model_executor.models.interfaces import IsHybrid
from vllm.v1.attention.backends.gdn_attn import GDNAttentionBackend, GDNAttentionMetadataBuilder
from vllm.v1.kv_cache_interface import KVCacheLayerConfig

from ddtree.kernels.backend import Kernels
from ddtree.kernels.deltanet.replay import DeltaWeights, Replay
from ddtree.target.deltanet import DeltaCore

from ..seam import wrap
from .step import current_step


class PlainBuilder(GDNAttentionMetadataBuilder):
    """Metadata for the requests without a tree, as in an engine that doesn't speculate.

    It must be a subclass. vLLM's own class takes state slots from the whole batch's tables, trees included.
    """

    def __init__(self, *args: object, **kwargs: object) -> None:
        super().__init__(*args, **kwargs)
        self.use_spec_decode = False
        self.num_speculative_blocks = 0


class PlainBackend(GDNAttentionBackend):
    @staticmethod
    def get_builder_cls() -> type[PlainBuilder]:
        return PlainBuilder


class TreeDeltaNet(QwenGatedDeltaNetAttention):
    """C convolution channels and Hv value heads on this rank."""

    kernels: Kernels
    replay: Replay  # [rows, ...]: this layer's part of what the commit reads
    slots: Tensor  # [requests] state slots, bound with the cache

    def __init__(self, *args: object, **kwargs: object) -> None:
        super().__init__(*args, **kwargs)
        self.num_spec = 0  # It widens the convolution's state.
        self.enable_fused_gdn_spec_decode = False  # That op would bypass `_forward_core`.

    def get_attn_backend(self) -> type[PlainBackend]:
        return PlainBackend

    def get_kv_cache_config(self, vllm_config: VllmConfig) -> KVCacheLayerConfig:
        config = super().get_kv_cache_config(vllm_config)
        params = replace(config.manager_config.params, num_speculative_blocks=0)
        return replace(config, manager_config=replace(config.manager_config, params=params))

    def delta_weights(self) -> DeltaWeights:
        """Take them anew in each pass, because offloading moves them."""
        key_heads = self.num_k_heads // self.tp_size
        return DeltaWeights(self.conv1d.weight[:, 0], self.A_log, self.dt_bias, key_heads, self.head_k_dim)

    def _forward_core(self, mixed_qkv: Tensor, b: Tensor, a: Tensor, core_attn_out: Tensor) -> None:
        """mixed_qkv: [tokens, C]; b and a: [tokens, Hv]; core_attn_out: [tokens, Hv, V]."""
        step = current_step()
        if step is None:
            super()._forward_core(mixed_qkv, b, a, core_attn_out)
            return
        trees = step.trees
        slots = self.slots[: len(step.nodes.context)]
        core = DeltaCore(self.kernels, self.delta_weights(), self.tail, self.state, slots)
        core.verify((mixed_qkv[trees], a[trees], b[trees]), step.nodes, self.replay, core_attn_out[trees])
        if step[self.prefix] is not None:
            rest = step.rest
            super()._forward_core(mixed_qkv[rest], b[rest], a[rest], core_attn_out[rest])

    @property
    def tail(self) -> Tensor:
        """[state slots, C, taps - 1]"""
        tail: Tensor = self.kv_cache[0]
        return tail if is_conv_state_dim_first() else tail.mT

    @property
    def state(self) -> Tensor:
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


def pages_without_drafts(model_class: type[IsHybrid]) -> ExitStack:
    """Until the result is closed, the class gives the size of one state, without the budget's."""

    def without_drafts(state_shape: Callable[[VllmConfig], object], config: VllmConfig) -> object:
        plain = copy.copy(config)
        plain.speculative_config = None
        return state_shape(plain)

    return wrap(model_class, "get_mamba_state_shape_from_config", without_drafts)
