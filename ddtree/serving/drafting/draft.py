"""vLLM's block drafter: loading its checkpoint, and turning its rows into a lattice.

vLLM runs the backbone and holds the weights. The standalone engine's heads then make the lattice.
"""

import copy
from dataclasses import replace

import torch
from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.logger import init_logger
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.model_executor.models.qwen3_dflash import DFlashQwen3ForCausalLM
from vllm.v1.worker.gpu.spec_decode.dflash.speculator import DFlashSpeculator

from ddtree.drafters.heads import DraftHeads
from ddtree.kernels.backend import Kernels
from ddtree.tree import History, Lattice

from ..startup.draft_config import draft_config, shortlist_ids
from .watch import FiniteWatch

logger = init_logger(f"vllm.{__name__}")

COLUMNS_AT_ONCE = 256  # of the lm_head, while a shortlist is copied out of it


class BlockSpeculator(DFlashSpeculator):
    """The drafter's half of `TreeSpeculator`, which calls `lattice` inside its CUDA graphs."""

    kernels: Kernels
    heads: DraftHeads
    lm_head: "VocabProjection"
    finite_watch: FiniteWatch

    @property
    def attn_vllm_config(self) -> VllmConfig:
        """Backends decide which queries count as decodes from the number of drafts."""
        config = super().attn_vllm_config
        config.speculative_config = copy.copy(config.speculative_config)
        config.speculative_config.num_speculative_tokens = self.num_speculative_steps
        return config

    def load_draft_model(
        self, target_model: nn.Module, target_attn_layer_names: set[str]
    ) -> DFlashQwen3ForCausalLM:
        model = super().load_draft_model(target_model, target_attn_layer_names)
        config = draft_config(self.speculative_config)
        with torch.device("meta"):
            self.heads = DraftHeads(replace(config, confidence_inputs=0), kernels=self.kernels)
        _share_weights(self.heads, model)
        self.lm_head = VocabProjection(model.lm_head, model.logits_processor)
        if (ids := shortlist_ids(self.speculative_config)) is not None:
            self.lm_head = ShortlistProjection(self.lm_head, ids, self.device)
            model.refresh_derived_weights = self.lm_head.copy_rows
            self.heads.d2t = (ids - torch.arange(len(ids), device="cpu")).to(self.device)
        self.finite_watch = FiniteWatch(self.dtype, self.device)
        offered = config.vocab_size if self.heads.d2t is None else len(self.heads.d2t)
        logger.info("%s drafter on layers %s, drafting from %d tokens", config.family, config.taps, offered)
        return model

    def lattice(self, hidden: Tensor, history: History, width: int) -> Lattice:
        """Candidates from the block's rows [B, depth, hidden]."""
        lattice: Lattice = self.heads(hidden, self.lm_head(hidden), history.anchor, width)
        return lattice


class VocabProjection(nn.Module):
    """One of vLLM's projections onto a vocabulary, which may be sharded and quantised."""

    def __init__(self, layer: ParallelLMHead, apply_layer: LogitsProcessor) -> None:
        super().__init__()
        self.layer = layer
        self.apply_layer = apply_layer

    def forward(self, features: Tensor) -> Tensor:
        """[..., features] to [..., vocabulary], gathered from all ranks."""
        rows = features.flatten(0, -2).to(self.layer.params_dtype)  # The target's may not be the drafter's.
        logits: Tensor = self.apply_layer(self.layer, rows)
        return logits.unflatten(0, features.shape[:-1])


class ShortlistProjection(VocabProjection):
    """An unquantised copy of the rows `ids` [V'] of another projection, sharded evenly."""

    def __init__(self, whole: VocabProjection, ids: Tensor, device: torch.device) -> None:
        with device:
            layer = ParallelLMHead(len(ids), whole.layer.embedding_dim, params_dtype=whole.layer.params_dtype)
        super().__init__(layer, _in_layers_dtype(len(ids)))
        self.whole = whole
        self.ids = ids
        self.copy_rows()

    @torch.no_grad()
    def copy_rows(self) -> None:
        """Take the rows anew. They are written in place, since CUDA graphs hold their address.

        The projection of the identity gives the weights, however they are packed and wherever they lie.
        """
        weight = self.layer.weight
        ids = self.ids.to(weight.device)
        identity = torch.eye(weight.shape[1], dtype=weight.dtype, device=weight.device)
        columns = [self.whole(part)[:, ids].to(weight.dtype) for part in identity.split(COLUMNS_AT_ONCE)]
        self.layer.weight_loader(weight, torch.cat(columns).T)


def _in_layers_dtype(vocab_size: int) -> LogitsProcessor:
    """What applies a projection as it is stored. By default vLLM casts it to the dtype of the target's."""
    apply_layer = LogitsProcessor(vocab_size)
    apply_layer.head_dtype = None
    return apply_layer


def _share_weights(heads: DraftHeads, model: DFlashQwen3ForCausalLM) -> None:
    """Point our heads, which have no weights yet, at those that vLLM has loaded."""
    if markov := heads.markov_head:
        loaded = model.model.markov_head
        markov.markov_w1 = loaded.markov_w1
        to_bias = VocabProjection(loaded.markov_w2, _in_layers_dtype(heads.config.lm_head_rows))
        markov.add_module("markov_w2", to_bias)
        if markov.kind == "gated":
            markov.gate_proj = loaded.gate
        if markov.kind == "rnn":
            markov.joint_proj = loaded.joint_proj
    if heads.candidate_selector:
        for name in ("hidden_projection", "predecessor_codebook", "successor_codebook"):
            setattr(heads.candidate_selector, name, getattr(model.model.candidate_selector, name))
    if heads.d2t is not None:
        heads.d2t = model.draft_id_to_target_id.data
