"""The target's side of a round: lay the trees out before the pass, and commit the paths after it.

Whatever a layer reads lives in buffers that are allocated once and refilled on the device, so vLLM's full
CUDA graphs replay correctly. The refill and the commit have graphs of their own.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..errors import DDTreeError
from ..graphs import capture
from ..kernels.backend import Kernels
from ..kernels.nodes import Nodes
from .attention import TreeAttention
from .deltanet import TreeDeltaNet
from .step import Run, equal_runs
from .trees import Trees


class Verifier:
    """Buffers have a row for each of the R requests that a batch can hold, in batch order."""

    def __init__(self, runner: Any, layers: dict[str, Any], trees: Trees, kernels: Kernels) -> None:
        self.runner, self.trees, self.kernels = runner, trees, kernels
        self.deltanets = {name: layer for name, layer in layers.items() if isinstance(layer, TreeDeltaNet)}
        self.attentions = {
            name: TreeAttention(layer, kernels)
            for name, layer in layers.items()
            if name not in self.deltanets
        }
        self.capacity = capacity = runner.max_num_reqs
        for layer in self.deltanets.values():
            layer.allocate(kernels, capacity, trees.size)
        with runner.device:
            self.slots = torch.full((capacity,), trees.spare)  # request slots
            self.parent = torch.full((capacity, trees.size), -1)
            self.depth = torch.zeros_like(self.parent)
            self.visible = torch.zeros(capacity, trees.size, trees.size, dtype=torch.bool)
            self.context = torch.zeros_like(self.slots)
            self.column = torch.zeros_like(self.slots)  # of the running state in a DeltaNet block table
        self.tables: list[tuple[Any, Tensor, Tensor]] = []  # attention group, vLLM's block table, ours
        self.state_slots: list[tuple[Tensor, Tensor, Tensor]] = []  # block table, running, block end
        self.state_block = 0  # tokens between the DeltaNet states that prefix caching keeps, if any
        self.graphs: dict[tuple[Any, ...], Callable[[], object]] = {}

    def bind(self) -> None:
        """Call whenever vLLM has built its caches and block tables."""
        self.tables, self.state_slots, self.graphs = [], [], {}
        for group in (group for groups in self.runner.attn_groups for group in groups):
            source = self.runner.block_tables.input_block_tables[group.kv_cache_group_id]
            if names := self.attentions.keys() & group.layer_names:
                # A copy, because vLLM maps the other requests' pages into the same buffer.
                table = torch.zeros_like(group.map_to_kernel_block_table(source))
                self.tables.append((group, source, table))
                for name in names:
                    self.attentions[name].table = table
            elif names := self.deltanets.keys() & group.layer_names:
                running, block_end = (source.new_zeros(self.capacity) for _ in range(2))
                self.state_slots.append((source, running, block_end))
                for name in names:
                    self.deltanets[name].slots, self.deltanets[name].block_end_slots = running, block_end
                if self.runner.cache_config.enable_prefix_caching:
                    self.state_block = group.kv_cache_spec.block_size
        if 0 < self.state_block < self.trees.size:  # the scheduler would skip a block that a path ends in
            raise DDTreeError(
                f"a tree of {self.trees.size} nodes is longer than a cache block of {self.state_block} "
                "tokens: lower num_speculative_tokens, raise --block-size or pass --no-enable-prefix-caching"
            )

    def capture(self) -> None:
        """Call while no request is running."""
        self.slots.fill_(self.trees.spare)
        batches = sorted({self._padded(batch) for batch in range(1, self.capacity + 1)})
        jobs: list[tuple[Any, ...]] = [(self._refill,)]
        jobs += [(self._commit, batch, saves) for batch in batches for saves in {False, self.state_block > 0}]
        self.graphs = {job: capture(partial(job[0], *job[1:]), self.runner.device) for job in jobs}

    def lay_out(self, slots: Tensor, sizes: list[int], max_context: int) -> list[Run]:
        """Fill the buffers for the batch's leading trees. `slots` are theirs, or empty for a dummy batch."""
        self.slots.fill_(self.trees.spare)
        self.slots[: len(slots)] = slots
        self._run(self._refill)
        return [
            Run(requests, tokens, self._nodes(requests, size, max_context))
            for requests, tokens, size in equal_runs(sizes)
        ]

    def clear_state(self, request: int) -> None:
        for layer in self.deltanets.values():
            layer.clear(request)

    def commit(self, context_bounds: np.ndarray) -> None:
        """Keep the accepted paths of the trees last laid out, whose contexts the host can only bound."""
        saves = False
        if self.state_block:
            # A bound still counts the rejected drafts of the steps in flight.
            lowest = context_bounds - self.trees.size * self.runner.vllm_config.max_concurrent_batches
            highest = context_bounds + self.trees.max_depth
            saves = bool((lowest.clip(0) // self.state_block != highest // self.state_block).any())
        self._run(self._commit, self._padded(len(context_bounds)), saves)

    def _run(self, *job: Any) -> None:
        self.graphs.get(job, partial(job[0], *job[1:]))()

    def _padded(self, batch: int) -> int:
        return min(1 << (batch - 1).bit_length(), self.capacity)

    def _nodes(self, requests: slice, size: int, max_context: int) -> Nodes:
        """Whole trees are views of the buffers. Cut ones, which no full graph holds, are copies."""
        parent, depth = (x[requests, :size].contiguous() for x in (self.parent, self.depth))
        visible = self.visible[requests, :size, :size].contiguous()
        return Nodes(parent, depth, visible, self.context[requests], max_context)

    def _refill(self) -> None:
        """vLLM gives the rows past its batch no tokens and the null block, so they need no special case."""
        trees, buffers = self.trees, self.runner.input_buffers
        self.parent.copy_(trees.parent[self.slots])
        self.depth.copy_(trees.depth[self.slots])
        self.visible.copy_(self.kernels.ancestor_mask(self.parent, trees.max_depth))
        self.context.copy_(buffers.seq_lens - buffers.query_start_loc.diff())
        for group, source, table in self.tables:
            table.copy_(group.map_to_kernel_block_table(source))
        if self.state_block:  # vLLM moves the state to the block of the last scheduled token
            self.column.copy_((buffers.seq_lens - 1).clamp(min=0) // self.state_block)
        for source, running, _ in self.state_slots:
            torch.gather(source, 1, self.column[:, None], out=running[:, None])

    def _commit(self, batch: int, saves_block_ends: bool) -> None:
        slots = self.slots[:batch]
        path, count = self.trees.path[slots], self.trees.count[slots]
        nodes = self._nodes(slice(batch), self.trees.size, self.runner.max_model_len)
        for attention in self.attentions.values():
            attention.commit(nodes, path, count)
        to_block_end = self._fork_states(slots, count) if saves_block_ends else None
        for layer in self.deltanets.values():
            layer.commit(nodes.parent, path, count, to_block_end)

    def _fork_states(self, slots: Tensor, count: Tensor) -> Tensor:
        """Where a path runs past the end of a block, copy the old state into that block, for prefix caching.

        Returns how many nodes bring each copy to its block's end, else 0. vLLM itself saves a state that
        stops exactly there.
        """
        batch = len(slots)
        context = self.context[:batch]
        column = context // self.state_block
        steps = (column + 1) * self.state_block - context
        crosses = steps < count
        source = torch.where(crosses, self.column[:batch], -1)
        for table, running, block_end in self.state_slots:
            block_end[:batch] = torch.where(crosses, table.gather(1, column[:, None])[:, 0], running[:batch])
        # vLLM's copy takes its columns by request slot, and covers all layers in one launch.
        offset = slots.new_zeros(self.trees.spare + 1, dtype=torch.int32)
        to_column, from_column = (offset.scatter(0, slots, x.int()) for x in (column, source))
        self.runner.model_state._mamba_ctx.run_fused_precopy(batch, to_column, from_column, offset, slots)
        return steps * crosses
