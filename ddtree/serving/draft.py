"""vLLM's block drafter: loading its checkpoint, and turning its rows into a lattice."""

import copy
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from vllm.v1.worker.gpu.spec_decode.dflash.speculator import DFlashSpeculator
from vllm.v1.worker.gpu.spec_decode.dspark.utils import load_dspark_model

from ..drafters.config import parse_config
from ..drafters.heads import Heads
from ..tree import History, Lattice
from .draft_config import checkpoint_config


class BlockSpeculator(DFlashSpeculator):
    """The drafter's half of `TreeSpeculator`, which calls `lattice` inside its CUDA graphs."""

    def __init__(self, vllm_config: Any, device: torch.device) -> None:
        super().__init__(vllm_config, device)
        self.heads: Heads | None = None

    @property
    def attn_vllm_config(self) -> Any:
        """Backends decide which queries count as decodes from the number of drafts."""
        config = super().attn_vllm_config
        config.speculative_config = copy.copy(config.speculative_config)
        config.speculative_config.num_speculative_tokens = self.num_speculative_steps
        return config

    def load_draft_model(self, target_model: nn.Module, target_attn_layer_names: set[str]) -> Any:
        if not self.speculative_config.use_dspark():
            return super().load_draft_model(target_model, target_attn_layer_names)
        model = load_dspark_model(target_model, self.vllm_config)
        layers = self.vllm_config.model_config.get_total_num_hidden_layers()
        config = parse_config(checkpoint_config(self.draft_model_config), {}, layers)
        with torch.device("meta"):
            heads: Any = Heads(replace(config, confidence_inputs=0))
        heads.markov_head.markov_w1 = model.model.markov_head.markov_w1
        heads.markov_head.markov_w2 = MarkovBias(model.markov_bias)
        heads.d2t = None if model.draft_id_to_target_id is None else model.draft_id_to_target_id.data
        self.heads = heads
        return model

    def lattice(self, hidden: Tensor, history: History, width: int) -> Lattice:
        """Candidates from the block's rows [B, depth, hidden]."""
        head = self.model.compute_logits if self.heads is None else self.model.compute_draft_logits
        logits = head(hidden.flatten(0, 1)).unflatten(0, hidden.shape[:2])
        if self.heads is None:
            return Lattice.from_logits(logits, width)
        return self.heads(hidden, logits, history.anchor, width)


class MarkovBias(nn.Module):
    """vLLM's projection, which may be quantised, for inputs of any leading shape."""

    def __init__(self, project: Any) -> None:
        super().__init__()
        self.project = project

    def forward(self, features: Tensor) -> Tensor:
        bias: Tensor = self.project(features.flatten(0, -2))
        return bias.unflatten(0, features.shape[:-1])
