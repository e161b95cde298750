"""The DeltaNet layers' states: where vLLM keeps them, and one commit for all layers."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from vllm.v1.worker.utils import AttentionGroup

from ddtree.kernels.backend import Kernels
from ddtree.kernels.deltanet.replay import Replay
from ddtree.kernels.layered import Scattered
from ddtree.kernels.nodes import Nodes
from ddtree.target.deltanet import commit_deltanet

from .deltanet import TreeDeltaNet

if TYPE_CHECKING:
    from ..runner import TreeRunner


@dataclass(frozen=True)
class StateSlots:
    """For the layers that share one block table, and the R requests that can have trees in one batch."""

    table: Tensor  # [R, blocks]: vLLM's
    running: Tensor  # [R]
    block_end: Tensor  # [R]: where prefix caching wants the state at the end of a block


class States:
    def __init__(self, runner: "TreeRunner", layers: dict[str, TreeDeltaNet], kernels: Kernels) -> None:
        self.runner = runner
        self.layers = layers
        self.kernels = kernels
        self.capacity = runner.ladder.most_drafted
        self.block_size = 0  # tokens between the states that prefix caching keeps, if it is on
        self.column = torch.zeros(self.capacity, dtype=torch.int64, device=runner.device)  # of `running`
        self.groups: list[StateSlots] = []
        self.commits: list[Callable[..., None]] = []  # to the running states, and to those at a block's end

        weights = next(iter(layers.values())).delta_weights()
        # It has the rows of the step's trees, so its memory doesn't depend on how they are shared out.
        self.replay = Replay.empty(len(layers), runner.ladder.max_rows, weights, runner.dtype, runner.device)
        for index, layer in enumerate(layers.values()):
            layer.kernels = kernels
            layer.replay = self.replay.select(index)

    def bind(self, groups: list[AttentionGroup]) -> None:
        """Call whenever vLLM has built its caches and block tables. `groups` are its groups of layers."""
        self.groups = []
        by_layer: dict[str, StateSlots] = {}
        for group in groups:
            if names := self.layers.keys() & group.layer_names:
                table = self.runner.block_tables.input_block_tables[group.kv_cache_group_id][: self.capacity]
                slots = StateSlots(table, table.new_zeros(self.capacity), table.new_zeros(self.capacity))
                self.groups.append(slots)
                by_layer |= dict.fromkeys(names, slots)
                if self.runner.cache_config.enable_prefix_caching:
                    self.block_size = group.kv_cache_spec.block_size
        for name, layer in self.layers.items():
            layer.slots = by_layer[name].running
        tails = Scattered([layer.tail for layer in self.layers.values()])
        states = Scattered([layer.state for layer in self.layers.values()])
        running = Scattered([by_layer[name].running for name in self.layers])
        block_end = Scattered([by_layer[name].block_end for name in self.layers])
        commit = partial(commit_deltanet, self.kernels, self.replay, tails, states)
        self.commits = [partial(commit, running), partial(commit, block_end)]

    def locate(self, lengths: Tensor) -> None:
        """Find the running states of requests whose scheduled tokens end at lengths [R]."""
        if self.block_size:  # vLLM moves the state to the block of the last scheduled token.
            self.column.copy_((lengths - 1).clamp(min=0) // self.block_size)
        for group in self.groups:
            torch.gather(group.table, 1, self.column[:, None], out=group.running[:, None])

    def commit(self, slots: Tensor, nodes: Nodes, path: Tensor, count: Tensor, may_fork: bool) -> None:
        """Advance the state of the request in slots[b] by count[b] nodes of path [B, P]."""
        to_running, to_block_end = self.commits
        if may_fork:
            to_block_end(nodes, path, self._fork(slots, nodes.context, count))
        to_running(nodes, path, count)

    def _fork(self, slots: Tensor, context: Tensor, count: Tensor) -> Tensor:
        """Where a path runs past the end of a block, copy the old state into that block, for prefix caching.

        Returns how many nodes bring each copy to its block's end, else 0. vLLM itself saves a state that
        stops exactly there.
        """
        batch = len(slots)
        column = context.long() // self.block_size
        steps = (column + 1) * self.block_size - context
        crosses = steps < count
        for group in self.groups:
            ending = group.table[:batch].gather(1, column[:, None])[:, 0]
            group.block_end[:batch] = torch.where(crosses, ending, group.running[:batch])
        self.runner.model_state.copy_states(slots, torch.where(crosses, self.column[:batch], -1), column)
        return steps * crosses
