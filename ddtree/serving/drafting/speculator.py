"""vLLM's block drafter at its own block size, followed by the builder in the same CUDA graph."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.distributed import get_tp_group
from vllm.logger import init_logger
from vllm.utils.gc_utils import freeze_gc_for_cudagraph_capture
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.core.sched.output import NewRequestData
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.states import RequestState

from ddtree.builders import Builder, raise_if_refused
from ddtree.builders.adaptive import VLLM_NOISE
from ddtree.builders.adaptive.beam import beam_search
from ddtree.builders.adaptive.builder import LATTICE_WIDTH, Adaptive
from ddtree.graphs import can_capture
from ddtree.kernels.backend import describe_kernels, stand_ins
from ddtree.tree import Lattice

from ..scheduling.tally import Serving
from ..startup.capture import drafter_graphs
from ..startup.config import TreeConfig
from ..startup.kernels import load_server_kernels, unused_by
from .draft import BlockSpeculator
from .history import Histories
from .trees import Trees

logger = init_logger(f"vllm.{__name__}")

# The drafter's graph stores this many of the target's rows, whether the step had them or not. vLLM stores any
# further ones before the replay. The first figure is about what a GPU does for free.
GRAPH_CONTEXT_ROWS = 256
GRAPH_CONTEXT_ROWS_PER_REQUEST = 4


class TreeSpeculator(BlockSpeculator):
    """B requests, each with a tree of N nodes, the root included."""

    vllm_config: VllmConfig
    config: TreeConfig
    stand_ins: dict[str, str]  # for the kernels that failed their check
    serving: Serving

    def __init__(self, vllm_config: VllmConfig, device: torch.device, req_states: RequestState) -> None:
        super().__init__(vllm_config, device)
        self.config = config = self.speculative_config.speculator_config
        self.req_states = req_states
        self.ladder = config.ladder(vllm_config)
        self.builder = self._adaptive() if config.tree.is_adaptive else config.builder()
        self.builds_in_graph = config.tree.is_built_in  # A user's builder may wait for the device.
        self.chain_builder = config.chain_builder()
        # A recording must hold the candidates of other trees too, which may be wider.
        self.lattice_width = max(self.builder.width, LATTICE_WIDTH if config.recording else 1)
        self.use_draft_logits = False  # The walk doesn't need the drafter's probabilities.

        nodes = config.num_speculative_tokens + 1
        max_depth = max(self.builder.max_depth, self.chain_builder.max_depth)
        self.trees = Trees(self.max_num_reqs, nodes, max_depth, config.depth, device)
        self.histories = Histories(req_states, self.ladder.most_drafted)
        self.lattice_columns: dict[str, Tensor] = {}  # the latest draft, in batch order; see `drafted`
        self.first_choices = torch.zeros_like(self.trees.first_choices)  # in batch order
        # [B, 4, N] in batch order, as `_build` packs them. The base class returns `draft_tokens`.
        self.built = torch.zeros(self.max_num_reqs, 4, nodes, dtype=torch.int64, device=device)
        self.built[:, :2] = -1
        self.draft_tokens = self.built[:, 0, 1:]

        # To the base class, steps are the rows that it reads from each block.
        self.num_speculative_steps = config.depth
        self.sample_indices = self.built.new_zeros(self.max_num_reqs * config.depth)
        self.sample_pos = torch.zeros_like(self.sample_indices)
        self.sample_idx_mapping = torch.full_like(self.sample_indices, -1)

    def load_model(self, target_model: nn.Module) -> None:
        """The kernels come first, now that the target's layers show which of them are used."""
        unused = unused_by(self.vllm_config)
        self.kernels = load_server_kernels(self.vllm_config, self.device, unused)
        self.stand_ins = stand_ins(self.kernels, unused)
        self._announce(describe_kernels(self.kernels, unused))
        if self.config.may_change_tree and self._lacks_kernels():
            logger.warning("The adaptive tree has no kernels here, so ddtree is served.")
            self.switch_to_ddtree()
        super().load_model(target_model)

    def _lacks_kernels(self) -> bool:
        builder = self.builder
        assert isinstance(builder, Adaptive)
        return can_capture(self.device) and builder.search(self.device, self.kernels).func is beam_search

    def switch_to_ddtree(self) -> None:
        """The drafter's graphs hold the builder, so any that it has are renewed."""
        self.config.options.update(tree="ddtree", width=self.builder.width)  # as wide as its buffers
        self.builder = self.config.builder()
        self._announce(self.serving.kernels)
        if (graphs := self.query_cudagraph_manager) and graphs.needs_capture():
            self.init_cudagraph_manager(graphs.cudagraph_mode)
            with freeze_gc_for_cudagraph_capture():
                self.capture()

    def _announce(self, kernels: str) -> None:
        self.serving = Serving(
            tree=self.config.tree.name,
            budget=self.builder.budget,
            head=self.config.head_name,
            kernels=kernels,
            max_depth=self.trees.max_depth,
            block_depth=self.config.depth,
        )
        logger.info(
            "%s tree of %s nodes, at most %d deep, from blocks of %d rows; head: %s; kernels: %s",
            self.serving.tree,
            " or ".join(map(str, sorted(self.ladder.most_requests))),
            self.builder.max_depth,
            self.num_query_per_req,
            self.serving.head,
            self.serving.kernels,
        )

    def _adaptive(self) -> Builder:
        """Its head reads vLLM's noise, where it was fitted with ours."""
        head = self.config.head().to(self.device)
        sources = head.sources.with_sampler(VLLM_NOISE[self.use_fp64_gumbel])
        builder = self.config.builder(replace(head, sources=sources))
        assert isinstance(builder, Adaptive)
        return replace(builder, may_sync=False)

    def set_attn(self, *args: object, **kwargs: object) -> None:
        self.vllm_config = drafter_graphs(self.vllm_config, self.ladder)
        super().set_attn(*args, **kwargs)

    def _num_graph_context_tokens(self, num_reqs: int) -> int:
        whole_trees = num_reqs * (self.speculative_config.num_speculative_tokens + 1)
        usual = max(GRAPH_CONTEXT_ROWS, num_reqs * GRAPH_CONTEXT_ROWS_PER_REQUEST)
        return int(min(whole_trees, usual, self.max_num_tokens))

    def add_request(self, req_index: int, new_req_data: NewRequestData) -> None:
        super().add_request(req_index, new_req_data)
        self.histories.admit(req_index, new_req_data.sampling_params)

    def propose(
        self,
        input_batch: InputBatch,
        attn_metadata: object,
        slot_mappings: object,
        last_hidden_states: Tensor,
        aux_hidden_states: list[Tensor] | None,
        *args: object,
        **kwargs: object,
    ) -> Tensor:
        """The next trees' tokens [B, budget], without their roots."""
        slots = input_batch.idx_mapping
        if input_batch.num_draft_tokens:
            bounds = input_batch.query_start_loc[: len(slots) + 1]
            most_nodes = int(input_batch.num_draft_tokens_per_req.max())
            source, destination = self.trees.moves(slots, bounds[:-1], bounds[1:], most_nodes)
            for tap in aux_hidden_states or [last_hidden_states]:
                tap[destination] = tap[source]
        tokens: Tensor = super().propose(
            input_batch, attn_metadata, slot_mappings, last_hidden_states, aux_hidden_states, *args, **kwargs
        )
        # A dummy batch names slots that live requests may hold.
        if not kwargs.get("dummy_run") and kwargs["num_speculative_tokens"]:
            self.finite_watch.count(self.drafted(input_batch.num_reqs))
            self._finish_trees(input_batch)
        return tokens

    def drafted(self, requests: int) -> Lattice:
        """The lattices of the latest batch that drafted. The next draft overwrites them."""
        return Lattice(**{name: column[:requests] for name, column in self.lattice_columns.items()})

    def _generate_draft(self, num_reqs: int, *args: object, **kwargs: object) -> None:
        """Everything in here is captured, so `num_reqs` may count padding."""
        hidden = self._run_model(*args, **kwargs)
        requests = min(num_reqs, self.ladder.most_drafted)  # Only a dummy batch has more.
        depth = self.num_speculative_steps
        block_size = self.num_query_per_req
        rows = self.sample_indices[: requests * depth].view(requests, depth)
        self.histories.refresh(
            slots=self.sample_idx_mapping[: requests * depth : depth],
            anchor_positions=self.input_buffers.positions[: requests * block_size : block_size],
            seeds=self.seeds,
            temperatures=self.temperature,
        )
        self._keep(self.lattice(hidden[rows], self.histories.first(requests), self.lattice_width))
        self.first_choices[:requests] = self.drafted(requests).first_choices()
        if self.builds_in_graph:
            self.built[:requests] = self._build(self.builder, requests)

    def _keep(self, lattice: Lattice) -> None:
        """Copy it to fixed buffers, because what follows a replay can't reach the graph's own tensors."""
        for name, column in vars(lattice).items():
            if column is None:
                continue
            if name not in self.lattice_columns:  # The first draft is never a capture.
                self.lattice_columns[name] = column.new_empty(self.ladder.most_drafted, *column.shape[1:])
            self.lattice_columns[name][: len(column)] = column

    def _finish_trees(self, batch: InputBatch) -> None:
        """The building that no graph holds. The trees are then stored by request slot."""
        requests = batch.num_reqs
        built = self.built[:requests]
        if not self.builds_in_graph:
            built.copy_(self._build(self.builder, requests))
            raise_if_refused(self.builder)
        chain_only = self.trees.chain_only[batch.idx_mapping_np]
        if chain_only.any():
            is_chain = async_tensor_h2d(chain_only, device=self.device)[:, None, None]
            built.copy_(torch.where(is_chain, self._build(self.chain_builder, requests), built))
        ranks = get_tp_group()
        if ranks.world_size > 1:  # They must verify one tree even if their drafters round a near tie apart.
            built.copy_(ranks.all_gather(built, 0)[:requests])
        self.trees.first_choices[batch.idx_mapping] = self.first_choices[:requests]
        self.trees.parent[batch.idx_mapping] = built[:, 1]
        self.trees.depth[batch.idx_mapping] = built[:, 2]
        self.trees.chance[batch.idx_mapping] = built[:, 3].view(torch.float64)

    def _build(self, builder: Builder, requests: int) -> Tensor:
        """[B, 4, N]: tokens, parents, depths and the bits of chances, in one tensor that ranks can agree on.

        It is padded to the budget. vLLM counts a token of -1 as not drafted.
        """
        lattice = self.drafted(requests).narrow(builder.width)
        inputs = lattice, self.histories.first(requests), self.kernels
        # Only the adaptive tree's nodes are dear enough to be worth leaving out.
        tree = (
            builder(*inputs, self._most_nodes(requests))
            if isinstance(builder, Adaptive)
            else builder(*inputs)
        )
        chance = tree.score.exp().nan_to_num().double().view(torch.int64)
        packed = torch.stack([tree.tokens, tree.parent, tree.depth, chance], 1)
        if missing := self.trees.size - packed.shape[2]:
            packed = F.pad(packed, (0, missing))
        packed[:, :2].masked_fill_(packed[:, 2:3] == 0, -1)
        return packed

    def _most_nodes(self, requests: int) -> int:
        """What a step can verify of one tree from this batch, whose graph also serves somewhat fewer."""
        graphs = self.vllm_config.compilation_config.decode_cudagraph_capture_request_sizes or range(requests)
        fewest = 1 + max((count for count in graphs if count < requests), default=0)
        return max(1, *(self.ladder.reach(size, requests) for size in self.ladder.sizes_for(fewest)))
