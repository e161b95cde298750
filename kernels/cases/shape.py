"""The sizes at which a case is made."""

from dataclasses import dataclass, replace
from typing import Any

import torch

CONFIG_KEYS = dict(
    vocab="vocab_size",
    hidden="hidden_size",
    mlp="intermediate_size",
    heads="num_attention_heads",
    kv_heads="num_key_value_heads",
    dim="head_dim",
    key_heads="linear_num_key_heads",
    value_heads="linear_num_value_heads",
    key_dim="linear_key_head_dim",
    value_dim="linear_value_head_dim",
)


@dataclass(frozen=True)
class Shape:
    """The sizes of a model and of one pass. The defaults are small."""

    size: int = 37  # nodes
    contexts: tuple[int, ...] = (150, 3)  # one a request
    max_depth: int = 6  # size - 1 makes a chain
    page_size: int = 24  # 0 for a dense cache
    window: int = 0
    softcap: float = 0.0
    sinks: bool = False
    fp8: torch.dtype | None = None  # of the KV cache
    rounds_q: bool = False  # Attention may then round q to FP8 too.
    vocab: int = 5003
    hidden: int = 192
    mlp: int = 320
    heads: int = 6
    kv_heads: int = 2
    dim: int = 64
    rotary: int = 32
    head_norms: bool = True
    stack: int = 2  # K and V of all attention layers
    delta_layers: int = 2
    key_heads: int = 1
    value_heads: int = 2
    key_dim: int = 32
    value_dim: int = 32
    state: torch.dtype = torch.float32  # of the recurrence
    experts: int = 7
    top_k: int = 3  # experts a row
    expert_hidden: int = 144  # the hidden size of the model that has them
    expert_width: int = 48
    states: int = 3  # of the lattice
    width: int = 5
    index: torch.dtype = torch.int64  # of contexts, tables, slots and counts
    # As in vLLM: requests differ in rows, layers lie apart, a state is stored [V, K] and a tail [W - 1, C].
    served: bool = False

    @classmethod
    def of(cls, config: dict[str, Any]) -> "Shape":
        """The sizes in a text config of transformers. Experts stay small: real ones take gigabytes."""
        sizes = {name: config[key] for name, key in CONFIG_KEYS.items() if isinstance(config.get(key), int)}
        sizes.setdefault("kv_heads", sizes["heads"])
        sizes.setdefault("dim", sizes["hidden"] // sizes["heads"])
        rotating = (config.get("rope_parameters") or {}).get("partial_rotary_factor", 1)
        return cls(**sizes, rotary=int(sizes["dim"] * rotating))

    def with_nodes(self, size: int) -> "Shape":
        return replace(self, size=size, max_depth=min(self.max_depth, size - 1))


# What is checked where no model is named: few heads, but of Qwen3.6's sizes, since those decide the tiles.
CHECKED = Shape(page_size=48, dim=256, rotary=64, key_dim=128, value_dim=128)

QWEN36_27B = Shape(
    size=64,
    contexts=(4096,),
    max_depth=15,
    page_size=784,
    vocab=248320,
    hidden=5120,
    mlp=17408,
    heads=24,
    kv_heads=4,
    dim=256,
    rotary=64,
    stack=32,
    delta_layers=48,
    key_heads=16,
    value_heads=48,
    key_dim=128,
    value_dim=128,
    # The dense model has no experts, so these are Qwen3.6-35B-A3B's.
    experts=256,
    top_k=8,
    expert_hidden=2048,
    expert_width=512,
    states=1,
    width=64,
)
