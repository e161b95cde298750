"""vLLM's block drafter at its own block size, followed by our heads and builder in the same CUDA graph."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from vllm.distributed import get_tp_group
from vllm.logger import init_logger

from ..builders.adaptive import Head, find_head
from ..kernels.backend import load_kernels
from ..tree import History, Tree
from .draft import BlockSpeculator
from .noise import vllm_noise
from .trees import Trees

logger = init_logger(f"vllm.{__name__}")


class TreeSpeculator(BlockSpeculator):
    _speculator_name = "DDTree"

    def __init__(self, vllm_config: Any, device: torch.device, req_states: Any) -> None:
        super().__init__(vllm_config, device)
        config = self.speculative_config.speculator_config
        options, self.req_states = self.speculative_config.speculator_options, req_states
        self.builder = config.builder(self._load_head() if options["tree"] == "adaptive" else None)
        self.chain_builder = config.chain_builder()
        self.kernels = load_kernels(options["kernels"], device, self.dtype)
        self.use_draft_logits = False  # the walk doesn't need the drafter's probabilities

        size, max_depth = config.num_speculative_tokens + 1, self.builder.max_depth
        self.trees = Trees(self.max_num_reqs, size, max(max_depth, self.chain_builder.max_depth), device)
        # Tokens, parents and depths in batch order. The base class returns `draft_tokens`.
        self.built = torch.zeros(self.max_num_reqs, 3, size, dtype=torch.int64, device=device)
        self.built[:, :2] = -1
        self.draft_tokens = self.built[:, 0, 1:]

        # To the base class, steps are the rows that it reads from each block.
        self.num_speculative_steps = config.depth
        self.sample_indices = self.built.new_zeros(self.max_num_reqs * config.depth)
        self.sample_pos = torch.zeros_like(self.sample_indices)
        self.sample_idx_mapping = torch.full_like(self.sample_indices, -1)
        logger.info(
            "%s tree of %d nodes, at most %d deep, from %s blocks of %d rows, with %s kernels",
            options["tree"],
            self.builder.budget,
            max_depth,
            self.method,
            self.num_query_per_req,
            self.kernels.name,
        )

    def _load_head(self) -> Head:
        """The adaptive tree's head, reading vLLM's noise where it was fitted with ours."""
        name, vocab_size = self.speculative_config.speculator_options["head"], self.req_states.vocab_size
        head = find_head(self.draft_model_config.model, name, vocab_size).to(self.device)
        noise = head.sources.noise and partial(vllm_noise, fp64=self.use_fp64_gumbel)
        return replace(head, sources=replace(head.sources, noise=noise))

    def _num_graph_context_tokens(self, num_reqs: int) -> int:
        return int(min(num_reqs * (self.speculative_config.num_speculative_tokens + 1), self.max_num_tokens))

    def propose(
        self,
        input_batch: Any,
        attn_metadata: Any,
        slot_mappings: Any,
        last_hidden_states: Tensor,
        aux_hidden_states: list[Tensor] | None,
        *args: Any,
        **kwargs: Any,
    ) -> Tensor:
        """The next trees' tokens [B, budget], without their roots."""
        slots = input_batch.idx_mapping
        if input_batch.num_draft_tokens:
            source, destination = self.trees.moves(slots, input_batch.query_start_loc[: len(slots) + 1])
            for tap in aux_hidden_states or [last_hidden_states]:
                tap[destination] = tap[source]
        tokens: Tensor = super().propose(
            input_batch, attn_metadata, slot_mappings, last_hidden_states, aux_hidden_states, *args, **kwargs
        )
        if not kwargs.get("dummy_run"):  # a dummy batch names slots that live requests may hold
            self.trees.parent[slots], self.trees.depth[slots] = self.built[: len(slots), 1:].unbind(1)
        return tokens

    def _generate_draft(self, num_reqs: int, *args: Any, **kwargs: Any) -> None:
        """Everything in here is captured, so `num_reqs` may count padding."""
        depth = self.num_speculative_steps
        rows = self.sample_indices[: num_reqs * depth].view(num_reqs, depth)
        hidden = self._run_model(*args, **kwargs)[rows]
        slots = self.sample_idx_mapping[: num_reqs * depth : depth].clamp(min=0)  # padding has -1
        history = History(
            self.req_states.all_token_ids.gpu[slots].long(),
            self.input_buffers.positions[: num_reqs * self.num_query_per_req : self.num_query_per_req],
            self.max_model_len - 1,
            self.seeds[slots],
            self.temperature[slots],
        )
        lattice = self.lattice(hidden, history, self.builder.width)
        tree, chain = (
            self._pack(build(lattice, history, self.kernels)) for build in (self.builder, self.chain_builder)
        )
        built = torch.where(self.trees.chain_only[slots, None, None], chain, tree)
        # Ranks must verify one tree even if their drafters round a near-tie differently.
        self.built[:num_reqs] = get_tp_group().all_gather(built, 0)[:num_reqs]

    def _pack(self, tree: Tree) -> Tensor:
        """[B, 3, N], padded to the budget. vLLM counts a token of -1 as not drafted."""
        packed = F.pad(
            torch.stack([tree.tokens, tree.parent, tree.depth], 1), (0, self.trees.size - tree.depth.shape[1])
        )
        packed[:, :2].masked_fill_(packed[:, 2:] == 0, -1)
        return packed
