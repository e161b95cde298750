"""The target's side of a round: lay the trees out before the pass, and commit the paths after it.

Whatever a layer reads lives in buffers that are allocated once and refilled on the device, so vLLM's full
CUDA graphs replay correctly. The refill and the commit have graphs of their own.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.v1.worker.utils import AttentionGroup

from ddtree.errors import DDTreeError
from ddtree.graphs import capture
from ddtree.kernels.backend import Kernels
from ddtree.kernels.layered import Scattered
from ddtree.kernels.nodes import Nodes

from ..drafting.trees import Trees
from .attention import TreeAttention
from .deltanet import TreeDeltaNet
from .states import States

if TYPE_CHECKING:
    from ..runner import TreeRunner


@dataclass(frozen=True)
class SharedTable:
    """The attention layers that share one block table."""

    group: AttentionGroup
    source: Tensor  # [R, blocks]: vLLM's table
    table: Tensor  # [R, pages]: a copy, because vLLM maps the other requests' pages into its own buffer
    caches: Scattered | None  # None if all of them read other layers' caches


class Verifier:
    """Buffers have a row for each of the R requests that can have trees in one batch, in batch order."""

    def __init__(
        self, runner: "TreeRunner", layers: dict[str, AttentionLayerBase], trees: Trees, kernels: Kernels
    ) -> None:
        self.runner = runner
        self.trees = trees
        self.kernels = kernels
        self.deltanets = {name: layer for name, layer in layers.items() if isinstance(layer, TreeDeltaNet)}
        others = (name for name in layers if name not in self.deltanets)
        self.attentions = {name: TreeAttention(layers[name], kernels) for name in others}
        self.capacity = runner.ladder.most_drafted
        self.slots = torch.full((self.capacity,), trees.spare, device=runner.device)  # request slots
        self.context = torch.zeros_like(self.slots, dtype=torch.int32)
        self.states = States(runner, self.deltanets, kernels) if self.deltanets else None
        # Each step's trees are the first rows and nodes of these.
        self.parent = trees.parent[self.slots]  # [R, N]
        self.depth = trees.depth[self.slots]  # [R, N]
        self.visible = self.slots.new_zeros(self.capacity, trees.size, trees.size, dtype=torch.bool)
        self.tables: list[SharedTable] = []
        self.graphs: dict[tuple[object, ...], Callable[[], object]] = {}  # by a method and its arguments

    def bind(self) -> None:
        """Call whenever vLLM has built its caches and block tables."""
        self.unbind()
        groups = [group for groups in self.runner.attn_groups for group in groups]
        for group in groups:
            if attentions := [self.attentions[name] for name in group.layer_names if name in self.attentions]:
                self.tables.append(self._table_of(group, attentions))
        if self.states:
            self.states.bind(groups)
            if 0 < self.states.block_size < self.trees.size:  # The scheduler would skip a path's last block.
                raise DDTreeError(
                    f"a tree of {self.trees.size} nodes is longer than a cache block of "
                    f"{self.states.block_size} tokens: lower num_speculative_tokens, raise --block-size or "
                    "pass --no-enable-prefix-caching"
                )

    def unbind(self) -> None:
        """Let go of vLLM's caches, so that their memory can be freed."""
        self.tables = []
        self.graphs = {}
        if self.states:
            self.states.commits = []

    def _table_of(self, group: AttentionGroup, attentions: list[TreeAttention]) -> SharedTable:
        source = self.runner.block_tables.input_block_tables[group.kv_cache_group_id][: self.capacity]
        table = torch.zeros_like(group.map_to_kernel_block_table(source))
        for attention in attentions:
            attention.table = table
        # A cache that several layers read must move only once.
        layers = [attention.layer for attention in attentions]
        caches = [layer.kv_cache for layer in layers if not layer.kv_sharing_target_layer_name]
        return SharedTable(group, source, table, Scattered(caches) if caches else None)

    def capture(self) -> None:
        """Call while no request is running."""
        self.slots.fill_(self.trees.spare)
        batches = sorted({self._padded(batch) for batch in range(1, self.capacity + 1)})
        forks = (False, True) if self.states and self.states.block_size else (False,)
        jobs = [partial(self._refill, batch) for batch in batches]
        jobs += [partial(self._commit, batch, may_fork) for batch in batches for may_fork in forks]
        self.graphs = {(job.func, *job.args): capture(job, self.runner.device) for job in jobs}

    def lay_out(self, slots: Tensor, requests: int, reach: int, max_context: int) -> Nodes:
        """Fill the buffers for the batch's leading `requests`, which have up to `reach` drafted nodes each.

        `slots` are theirs, or empty for a dummy batch.
        """
        self.slots.fill_(self.trees.spare)
        self.slots[: len(slots)] = slots
        self._run(self._refill, self._padded(requests))
        return self._nodes(requests, reach + 1, max_context)

    def commit(self, context_bounds: np.ndarray) -> None:
        """Keep the accepted paths of the trees last laid out, whose contexts the host can only bound."""
        may_fork = False
        if self.states and (block_size := self.states.block_size):
            # A bound still counts the rejected drafts of the steps in flight.
            lowest = context_bounds - self.trees.size * self.runner.vllm_config.max_concurrent_batches
            highest = context_bounds + self.trees.max_depth
            may_fork = bool((lowest.clip(0) // block_size != highest // block_size).any())
        self._run(self._commit, self._padded(len(context_bounds)), may_fork)

    def _run(self, method: Callable[..., None], *arguments: object) -> None:
        """Replay the call's graph, if it has one."""
        self.graphs.get((method, *arguments), partial(method, *arguments))()

    def _padded(self, batch: int) -> int:
        return int(min(1 << (batch - 1).bit_length(), self.capacity))

    def _nodes(self, requests: int, size: int, max_context: int) -> Nodes:
        return Nodes(
            parent=self.parent[:requests, :size],
            depth=self.depth[:requests, :size],
            visible=self.visible[:requests, :size, :size],
            context=self.context[:requests],
            max_context=max_context,
            starts=self.runner.input_buffers.query_start_loc[: requests + 1],
        )

    def _refill(self, batch: int) -> None:
        """vLLM gives the rows past its batch no tokens and the null block, so they need no special case."""
        slots = self.slots[:batch]
        self.parent[:batch] = self.trees.parent[slots]
        self.depth[:batch] = self.trees.depth[slots]
        self.visible[:batch] = self.kernels.ancestor_mask(self.parent[:batch], self.trees.max_depth)
        buffers = self.runner.input_buffers
        lengths = buffers.seq_lens[: self.capacity]
        torch.sub(lengths, buffers.query_start_loc[: self.capacity + 1].diff(), out=self.context)
        for shared in self.tables:
            shared.table.copy_(shared.group.map_to_kernel_block_table(shared.source))
        if self.states:
            self.states.locate(lengths)

    def _commit(self, batch: int, may_fork: bool) -> None:
        """It reads only the paths, so one graph serves trees of every size."""
        slots = self.slots[:batch]
        path = self.trees.path[slots]
        count = self.trees.count[slots]
        nodes = self._nodes(batch, self.trees.size, self.runner.max_model_len)
        for shared in self.tables:
            if shared.caches:
                self.kernels.move_kv(shared.caches, replace(nodes, table=shared.table[:batch]), path, count)
        if self.states:
            self.states.commit(slots, nodes, path, count, may_fork)
