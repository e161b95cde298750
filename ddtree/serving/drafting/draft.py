"""vLLM's block drafter: loading its checkpoint, and turning its rows into a lattice.

vLLM runs the backbone and holds the weights. The standalone engine's heads then make the lattice.
"""

import copy
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from vllm.logger import init_logger
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.v1.worker.gpu.spec_decode.dflash.speculator import DFlashSpeculator

from ddtree.drafters.heads import DraftHeads
from ddtree.kernels.backend import Kernels
from ddtree.tree import History, Lattice

from ..startup.draft_config import draft_config, shortlist_ids

logger = init_logger(f"vllm.{__name__}")

COLUMNS_AT_ONCE = 256  # of the lm_head, while a shortlist is copied out of it


class BlockSpeculator(DFlashSpeculator):
    """The drafter's half of `TreeSpeculator`, which calls `lattice` inside its CUDA graphs."""

    kernels: Kernels
    heads: DraftHeads
    lm_head: "VocabProjection"

    @property
    def attn_vllm_config(self) -> Any:
        """Backends decide which queries count as decodes from the number of drafts."""
        config = super().attn_vllm_config
        config.speculative_config = copy.copy(config.speculative_config)
        config.speculative_config.num_speculative_tokens = self.num_speculative_steps
        return config

    def load_draft_model(self, target_model: nn.Module, target_attn_layer_names: set[str]) -> Any:
        model = super().load_draft_model(target_model, target_attn_layer_names)
        config = draft_config(self.speculative_config)
        with torch.device("meta"):
            self.heads = DraftHeads(replace(config, confidence_inputs=0), kernels=self.kernels)
        _share_weights(self.heads, model)
        self.lm_head = VocabProjection(model.lm_head, model.logits_processor)
        if (ids := shortlist_ids(self.speculative_config)) is not None:
            ids = ids.to(self.device)
            self.lm_head = self.lm_head.select(ids, config.hidden_size, self.dtype)
            self.heads.d2t = ids - torch.arange(len(ids), device=self.device)
        offered = config.vocab_size if self.heads.d2t is None else len(self.heads.d2t)
        logger.info("%s drafter on layers %s, drafting from %d tokens", config.family, config.taps, offered)
        return model

    def lattice(self, hidden: Tensor, history: History, width: int) -> Lattice:
        """Candidates from the block's rows [B, depth, hidden]."""
        lattice: Lattice = self.heads(hidden, self.lm_head(hidden), history.anchor, width)
        return lattice


class VocabProjection(nn.Module):
    """One of vLLM's projections onto a vocabulary, which may be sharded and quantised."""

    def __init__(self, layer: Any, apply_layer: Any) -> None:
        super().__init__()
        self.layer = layer
        self.apply_layer = apply_layer

    def forward(self, features: Tensor) -> Tensor:
        """[..., features] to [..., vocabulary], gathered from all ranks."""
        logits: Tensor = self.apply_layer(self.layer, features.flatten(0, -2))
        return logits.unflatten(0, features.shape[:-1])

    @torch.no_grad()
    def select(self, ids: Tensor, features: int, dtype: torch.dtype) -> "VocabProjection":
        """An unquantised copy with the rows `ids`, sharded evenly.

        The projection of the identity gives the weights, however they are packed and wherever they lie.
        """
        identity = torch.eye(features, dtype=dtype, device=ids.device)
        columns = [self(part)[:, ids].to(dtype) for part in identity.split(COLUMNS_AT_ONCE)]
        with ids.device:
            layer = ParallelLMHead(len(ids), features, params_dtype=dtype)
        layer.weight_loader(layer.weight, torch.cat(columns).T)
        return VocabProjection(layer, LogitsProcessor(len(ids)))


def _share_weights(heads: Any, model: Any) -> None:
    """Point our heads, which have no weights yet, at those that vLLM has loaded."""
    if heads.markov_head:
        markov, loaded = heads.markov_head, model.model.markov_head
        markov.markov_w1 = loaded.markov_w1
        markov.markov_w2 = VocabProjection(loaded.markov_w2, model.logits_processor)
        if markov.kind == "gated":
            markov.gate_proj = loaded.gate
        if markov.kind == "rnn":
            markov.joint_proj = loaded.joint_proj
    if heads.candidate_selector:
        for name in ("hidden_projection", "predecessor_codebook", "successor_codebook"):
            setattr(heads.candidate_selector, name, getattr(model.model.candidate_selector, name))
    if heads.d2t is not None:
        heads.d2t = model.draft_id_to_target_id.data
