"""One forward pass for every family: verify a tree, then commit a path."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..kernels.backend import Kernels
from ..kernels.deltanet.replay import Replay
from ..kernels.nodes import Nodes
from ..tree import Tree
from .attention import Attention
from .cache import Cache
from .config import max_length
from .deltanet import commit_deltanet
from .families import families
from .layers import DeltaNet
from .pages import Pages
from .projection import LMHead
from .step import Pass


@dataclass(frozen=True)
class Verified:
    hidden: Tensor  # [B, N, hidden], after the final norm
    taps: Tensor  # [B, N, taps x hidden]
    step: Pass


class Target:
    """Holds weights only. Each engine brings its own cache."""

    def __init__(self, model: Any, kernels: Kernels) -> None:
        """`model` is a transformers causal LM. It may no longer run once the target has its weights."""
        model.requires_grad_(False)
        self.kernels = kernels
        self.config = model.config.get_text_config()
        family = families()[self.config.model_type]
        decoder = family.describe(model.get_decoder(), self.config, kernels)
        self.layers = decoder.layers
        self.norm = decoder.norm
        self.embed = model.get_input_embeddings()
        self.device: torch.device = self.embed.weight.device
        self.dtype: torch.dtype = self.embed.weight.dtype
        self.hidden_size: int = self.config.hidden_size
        self.vocab_size: int = self.config.vocab_size
        self.max_length = max_length(self.config.to_dict())
        self.eps: float = self.config.rms_norm_eps

        generation = model.generation_config
        suppressed = (generation.suppress_tokens or ()) if family.suppresses_tokens else ()
        self.lm_head = LMHead(model.lm_head, kernels, decoder.logit_softcap, suppressed)
        stop = generation.eos_token_id
        self.stop_ids: tuple[int, ...] = (stop,) if isinstance(stop, int) else tuple(stop or ())

        mixers = [layer.mixer for layer in self.layers]
        self.kv_shapes = _assign_stacks([mixer for mixer in mixers if isinstance(mixer, Attention)])
        self.deltanets = [mixer for mixer in mixers if isinstance(mixer, DeltaNet)]
        for index, deltanet in enumerate(self.deltanets):
            deltanet.index = index

    def new_cache(self, batch: int, capacity: int) -> Cache:
        """`capacity` counts the context and the nodes of the largest tree after it."""
        return self.new_paged_cache(Pages.dense(batch, capacity, self.device))

    def new_paged_cache(self, pages: Pages) -> Cache:
        return Cache.allocate(pages, self.dtype, self.kv_shapes, *self._recurrent_shapes())

    def verify(
        self, tree: Tree, cache: Cache, context: Tensor, max_context: int, taps: tuple[int, ...] = ()
    ) -> Verified:
        """Run every node after `context` [B] committed tokens. Nothing that is committed changes.

        Tap i is the residual stream leaving layer i, with no norm; -1 is the embedding.
        """
        visible = self.kernels.ancestor_mask(tree.parent, tree.max_depth)
        nodes = Nodes(tree.parent, tree.depth, visible, context, max_context, cache.table)
        replay = self._new_replay(tree.tokens.numel()) if self.deltanets else None
        return self._forward(tree.tokens, cache, nodes, taps, replay)

    def commit(self, verified: Verified, path: Tensor, count: Tensor, in_place: bool = False) -> None:
        """Keep the first count[b] nodes of path [B, P]. `in_place` promises that path[b, j] is j."""
        step = verified.step
        if not in_place:
            for stack in step.cache.kv:
                self.kernels.move_kv(stack.flatten(0, 1), step.nodes, path, count)
        if step.replay is not None:
            slots = step.slots.expand(len(self.deltanets), -1)
            tails, states = step.cache.conv, step.cache.state
            commit_deltanet(self.kernels, step.replay, tails, states, slots, step.nodes, path, count)

    def prefill(self, tokens: Tensor, cache: Cache, start: int, taps: tuple[int, ...] = ()) -> Verified:
        """Consume one chunk of text [B, n] from position `start`. It needs no commit."""
        chain = Nodes.chain(torch.full_like(tokens[:, 0], start), tokens.shape[1], start, cache.table)
        return self._forward(tokens, cache, chain, taps)

    def read(
        self,
        tokens: Tensor,
        taps: tuple[int, ...] = (),
        chunk: int = 256,
        cache: Cache | None = None,
        first: int = 0,
    ) -> tuple[Tensor, Tensor]:
        """The final hidden states [S, hidden] and the taps [S, taps x hidden] of a whole text [S].

        A `cache` is filled with the text. If it holds the positions before `first`, only the rest are read.
        """
        cache = cache or self.new_cache(1, len(tokens))
        hidden, tapped = [], []
        for start in range(first, len(tokens), chunk):
            verified = self.prefill(tokens[None, start : start + chunk], cache, start, taps)
            hidden.append(verified.hidden[0])
            tapped.append(verified.taps[0])
        return torch.cat(hidden), torch.cat(tapped)

    def _forward(
        self, tokens: Tensor, cache: Cache, nodes: Nodes, taps: tuple[int, ...], replay: Replay | None = None
    ) -> Verified:
        x = self.embed(tokens)
        step = Pass(self.kernels, cache, nodes, (tokens, x), replay)
        update = None  # the last branch's output, which the next norm's launch adds to x
        tapped = {}
        for index, layer in enumerate(self.layers):
            x, normed = self.kernels.add_norm(x, update, layer.mixer_norm, self.eps)
            if index - 1 in taps:
                tapped[index - 1] = x
            x, update = layer(x, normed, step)
        tapped[len(self.layers) - 1], hidden = self.kernels.add_norm(x, update, self.norm, self.eps)
        return Verified(hidden, torch.cat([tapped[i] for i in taps], -1) if taps else x[..., :0], step)

    def _recurrent_shapes(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """One request's tails [L, C, W - 1] and states [L, Hv, K, V]."""
        if not self.deltanets:
            return (0,), (0,)
        layers = len(self.deltanets)
        first = self.deltanets[0]
        channels, taps = first.weights.conv.shape
        state = (len(first.weights.a_log), first.weights.key_dim, len(first.norm))
        return (layers, channels, taps - 1), (layers, *state)

    def _new_replay(self, rows: int) -> Replay:
        return Replay.empty(len(self.deltanets), rows, self.deltanets[0].weights, self.dtype, self.device)


def _assign_stacks(attentions: list[Attention]) -> list[tuple[int, int, int]]:
    """Put layers with the same heads in one stack of the cache. Returns each stack's (layers, G, D)."""
    stacks: Counter[tuple[int, int]] = Counter()
    for attention in attentions:
        if attention.source is None:
            heads = (attention.kv_heads, attention.head_dim)
            stacks[heads] += 1
            attention.cache_index = (list(stacks).index(heads), stacks[heads] - 1)
    return [(layers, *heads) for heads, layers in stacks.items()]
