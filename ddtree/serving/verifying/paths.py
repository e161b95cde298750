"""Penalties, bad words and thinking budgets along each node's own path.

vLLM's kernels take the rows before a draft for that draft's history, which holds only in a chain. These
functions read the same per-request state. None waits for the device, and none adds a pass over the logits.

Shapes: R rows of logits, one for each node; V tokens in the vocabulary; P the deepest path.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor
from vllm.v1.worker.gpu.sample.bad_words import BadWordsState
from vllm.v1.worker.gpu.sample.logits_processor import LogitsContext
from vllm.v1.worker.gpu.sample.penalties import PenaltiesState
from vllm.v1.worker.gpu.sample.sampler import Sampler
from vllm.v1.worker.gpu.sample.thinking_budget import ThinkingBudgetState
from vllm.v1.worker.gpu.states import RequestState

FORCED_LOGIT = 1.0e9  # what vLLM gives the token that ends a spent thinking budget


@dataclass
class Paths:
    """The text that ends at each row: its request's committed tokens, and then the path to its node."""

    context: LogitsContext
    requests: RequestState
    parent: Tensor  # [S, N], by request slot
    depth: Tensor  # [R]
    max_depth: int

    @property
    def slots(self) -> Tensor:
        """[R]"""
        slots: Tensor = self.context.expanded_idx_mapping
        return slots

    @cached_property
    def length(self) -> Tensor:
        """[R]: how many tokens the text has."""
        length: Tensor = self.requests.total_len.gpu[self.slots] + self.depth
        return length

    @cached_property
    def drafted(self) -> Tensor:
        """[R, P]: the path's tokens from the node up, without the root, padded with -1."""
        node = self.context.expanded_local_pos
        row = torch.arange(len(node), device=node.device)
        jump = row - node + self.parent[self.slots, node].clamp(min=0)
        ancestors = row[:, None]
        while ancestors.shape[1] < self.max_depth:  # Each turn doubles how far `jump` leads.
            ancestors = torch.cat([ancestors, jump[ancestors]], 1)
            jump = jump[jump]
        steps_up = torch.arange(ancestors.shape[1], device=node.device)
        tokens = self.context.input_ids[ancestors].long()
        return torch.where(steps_up < self.depth[:, None], tokens, -1)

    def token_before(self, steps_back: Tensor) -> Tensor:
        """[R, n]: the tokens `steps_back` [n] or [R, n] places before the last, or -1 before the start."""
        history = self.requests.all_token_ids.gpu
        position = self.length[:, None] - 1 - steps_back
        committed = history[self.slots[:, None], position.clamp(0, history.shape[1] - 1)]
        column = steps_back.clamp(0, self.drafted.shape[1] - 1).expand_as(position)
        tokens = torch.where(steps_back < self.depth[:, None], self.drafted.gather(1, column), committed)
        return tokens.masked_fill(position < 0, -1)


def process_logits(sampler: Sampler, logits: Tensor, paths: Paths) -> Tensor:
    """The stages of `Sampler.apply_sampling_params`, in its order. `logits` [R, V] stay as they are."""
    context, states = paths.context, sampler.sampling_states
    host_slots = context.idx_mapping_np
    if not sampler.needs_logits_processing[host_slots].any():
        return logits
    bias, penalties, bad_words, *custom = sampler.logits_processors
    thinking = sampler.thinking_budget_state

    logits = bias.apply(logits.to(torch.float32, copy=True), context)
    if penalties.use_penalty[host_slots].any():
        apply_penalties(logits, paths, penalties)
    if bad_words.num_bad_words.np[host_slots].any():
        ban_bad_words(logits, paths, bad_words)
    for processor in custom:  # A request that one of these acts on has a chain.
        logits = processor.apply(logits, context)
    if thinking.enabled and thinking.use_thinking_budget[host_slots].any():
        end_spent_thinking(logits, paths, thinking)
    states.apply_temperature(logits, paths.slots, host_slots)
    states.apply_min_p(logits, paths.slots, host_slots)
    filtered: Tensor = states.apply_top_k_top_p(logits, paths.slots, host_slots)
    return filtered


def apply_penalties(logits: Tensor, paths: Paths, state: PenaltiesState) -> None:
    """vLLM's kernel penalises every row as a root. Then the few tokens on each path are done again."""
    slots = paths.slots[:, None]
    tokens = paths.drafted.clamp(min=0)  # [R, P]
    unpenalised = logits.gather(1, tokens)
    as_roots = replace(paths.context, expanded_local_pos=torch.zeros_like(paths.context.expanded_local_pos))
    state.apply(logits, as_roots)

    ordered = paths.drafted.sort().values  # To compare all pairs would take gigabytes for long copies.
    on_path = torch.searchsorted(ordered, tokens, right=True) - torch.searchsorted(ordered, tokens)
    count = state.output_bin_counts[slots, tokens] + on_path
    repetition = state.repetition_penalty.gpu[slots]
    penalised = torch.where(unpenalised > 0, unpenalised / repetition, unpenalised * repetition)
    penalised -= state.frequency_penalty.gpu[slots] * count
    penalised -= state.presence_penalty.gpu[slots]
    # Padding stands for token 0, which keeps its value unless it is on the path too.
    logits.scatter_(1, tokens, torch.where(on_path > 0, penalised, logits.gather(1, tokens)))


def ban_bad_words(logits: Tensor, paths: Paths, state: BadWordsState) -> None:
    """Ban a word's last token where the output ends with its others.

    vLLM keeps a request's W words end to end, in a row of T tokens.
    """
    most_words = int(state.num_bad_words.np[paths.context.idx_mapping_np].max())
    tokens = state.bad_word_token_ids.gpu[paths.slots].long()  # [R, T]
    index = torch.arange(tokens.shape[1], device=logits.device).repeat(len(tokens), 1)
    is_word = index[:, :most_words] < state.num_bad_words.gpu[paths.slots, None]  # [R, W]
    ends = state.bad_word_offsets.gpu[paths.slots, 1 : most_words + 1].long()
    ends = torch.where(is_word, ends, tokens.shape[1])

    word = torch.searchsorted(ends, index, right=True).clamp(max=most_words - 1)  # [R, T]
    steps_back = ends.gather(1, word) - 2 - index  # negative from each word's last token on
    output_length = paths.length - paths.requests.prompt_len.gpu[paths.slots]
    matches = (paths.token_before(steps_back) == tokens) & (steps_back < output_length[:, None])
    differs = (steps_back >= 0) & ~matches
    differences = torch.zeros_like(ends).scatter_add(1, word, differs.long())

    last_tokens = torch.where(is_word, tokens.gather(1, ends - 1), 0)
    logits.scatter_add_(1, last_tokens, torch.where(is_word & (differences == 0), -torch.inf, 0.0))


def end_spent_thinking(logits: Tensor, paths: Paths, state: ThinkingBudgetState) -> None:
    """Force the next token of the end marker where a path has reasoned for as long as its budget allows."""
    state.apply(logits[:0], paths.context)  # Given no rows, it only finds the markers in committed text.
    start, forced_end = state.reasoning_start_token_ids, state.reasoning_end_token_ids
    last_start = _find_last(paths, start, state.cached_last_start)
    last_end = _find_last(paths, state.natural_reasoning_end_token_ids, state.cached_last_end)
    budget = state.thinking_token_budget.gpu[paths.slots]
    spent = (budget >= 0) & (last_start > last_end) & (paths.length - last_start - len(start) >= budget)

    recent = paths.token_before(torch.arange(len(forced_end), device=logits.device))
    written = torch.zeros_like(paths.length)  # how much of the marker the text already ends with
    for count in range(1, len(forced_end)):
        written.masked_fill_((recent[:, :count].flip(1) == forced_end[:count]).all(1), count)
    token = forced_end[written, None].long()
    logits.scatter_(1, token, logits.gather(1, token).masked_fill(spent[:, None], FORCED_LOGIT))


def _find_last(paths: Paths, marker: Tensor, committed: Tensor) -> Tensor:
    """[R]: where the text's last `marker` begins, or -1. `committed` [S] says so for the committed text."""
    steps_back = torch.arange(paths.max_depth + len(marker) - 1, device=marker.device)
    windows = paths.token_before(steps_back).unfold(1, len(marker), 1)  # [R, P, marker length]
    begins = paths.length[:, None] - len(marker) - steps_back[: paths.max_depth]
    on_path = torch.where((windows == marker.flip(0)).all(2), begins, -1).amax(1)
    return torch.maximum(on_path, committed[paths.slots])
