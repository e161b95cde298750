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
from .step import Run, equal_runs

if TYPE_CHECKING:
    from ..runner import TreeRunner


@dataclass(frozen=True)
class Shapes:
    """The first N nodes of B trees, as `Nodes` describes them."""

    parent: Tensor  # [B, N]
    depth: Tensor  # [B, N]
    visible: Tensor  # [B, N, N]


@dataclass(frozen=True)
class Pages:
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
        self.attentions = {
            name: TreeAttention(layer, kernels)
            for name, layer in layers.items()
            if name not in self.deltanets
        }
        self.capacity = runner.ladder.most_drafted
        self.slots = torch.full((self.capacity,), trees.spare, device=runner.device)  # request slots
        self.context = torch.zeros_like(self.slots, dtype=torch.int32)
        self.states = States(runner, self.deltanets, kernels) if self.deltanets else None
        # By node count. A graph needs dense tensors, which a prefix of the largest trees' buffer is not.
        self.shapes = {
            size + 1: self._shapes_of(self.slots[:most], size + 1)
            for size, most in runner.ladder.most_requests.items()
            if size
        }
        self.pages: list[Pages] = []
        self.graphs: dict[tuple[object, ...], Callable[[], object]] = {}  # by a method and its arguments

    def bind(self) -> None:
        """Call whenever vLLM has built its caches and block tables."""
        self.unbind()
        groups = [group for groups in self.runner.attn_groups for group in groups]
        for group in groups:
            if attentions := [self.attentions[name] for name in group.layer_names if name in self.attentions]:
                self.pages.append(self._pages_of(group, attentions))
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
        self.pages = []
        self.graphs = {}
        if self.states:
            self.states.bound = None

    def _pages_of(self, group: AttentionGroup, attentions: list[TreeAttention]) -> Pages:
        source = self.runner.block_tables.input_block_tables[group.kv_cache_group_id][: self.capacity]
        table = torch.zeros_like(group.map_to_kernel_block_table(source))
        for attention in attentions:
            attention.table = table
        # A cache that several layers read must move only once.
        layers = [attention.layer for attention in attentions]
        caches = [layer.kv_cache for layer in layers if not layer.kv_sharing_target_layer_name]
        return Pages(group, source, table, Scattered(caches) if caches else None)

    def capture(self) -> None:
        """Call while no request is running."""
        self.slots.fill_(self.trees.spare)
        batches = sorted({self._padded(batch) for batch in range(1, self.capacity + 1)})
        forks = (False, True) if self.states and self.states.block_size else (False,)
        jobs = [partial(self._refill, nodes) for nodes in (None, *self.shapes)]
        jobs += [partial(self._commit, batch, may_fork) for batch in batches for may_fork in forks]
        self.graphs = {(job.func, *job.args): capture(job, self.runner.device) for job in jobs}

    def lay_out(self, slots: Tensor, sizes: list[int], max_context: int) -> list[Run]:
        """Fill the buffers for the batch's leading trees. `slots` are theirs, or empty for a dummy batch.

        A full graph holds one run of a size from the ladder, so only the first run needs fixed buffers.
        """
        self.slots.fill_(self.trees.spare)
        self.slots[: len(slots)] = slots
        spans = equal_runs(sizes)
        first_requests, _, first_size = spans[0]
        fixed = self.shapes.get(first_size)
        if fixed and first_requests.stop > len(fixed.parent):
            fixed = None
        self._run(self._refill, first_size if fixed else None)

        runs: list[Run] = []
        for requests, tokens, size in spans:
            shapes = fixed if fixed and not runs else self._shapes_of(self.slots[requests], size)
            count = requests.stop - requests.start
            nodes = Nodes(
                parent=shapes.parent[:count],
                depth=shapes.depth[:count],
                visible=shapes.visible[:count],
                context=self.context[requests],
                max_context=max_context,
            )
            runs.append(Run(requests, tokens, nodes))
        return runs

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

    def _shapes_of(self, slots: Tensor, nodes: int) -> Shapes:
        parent = self.trees.parent[slots, :nodes]
        visible = self.kernels.ancestor_mask(parent, min(self.trees.max_depth, nodes - 1))
        return Shapes(parent, self.trees.depth[slots, :nodes], visible)

    def _refill(self, nodes: int | None) -> None:
        """vLLM gives the rows past its batch no tokens and the null block, so they need no special case."""
        if nodes is not None:
            fixed = self.shapes[nodes]
            shapes = self._shapes_of(self.slots[: len(fixed.parent)], nodes)
            fixed.parent.copy_(shapes.parent)
            fixed.depth.copy_(shapes.depth)
            fixed.visible.copy_(shapes.visible)
        buffers = self.runner.input_buffers
        lengths = buffers.seq_lens[: self.capacity]
        torch.sub(lengths, buffers.query_start_loc[: self.capacity + 1].diff(), out=self.context)
        for pages in self.pages:
            pages.table.copy_(pages.group.map_to_kernel_block_table(pages.source))
        if self.states:
            self.states.locate(lengths)

    def _commit(self, batch: int, may_fork: bool) -> None:
        """It reads only the paths, so one graph serves trees of every size."""
        slots = self.slots[:batch]
        path = self.trees.path[slots]
        count = self.trees.count[slots]
        context = self.context[:batch]
        # Moving keys and values needs no more of a tree than where its root is.
        roots = Nodes(path[:, :0], path[:, :0], path[:, :0, None], context, self.runner.max_model_len)
        for pages in self.pages:
            if pages.caches:
                self.kernels.move_kv(pages.caches, replace(roots, table=pages.table[:batch]), path, count)
        if self.states:
            self.states.commit(slots, context, path, count, may_fork)
