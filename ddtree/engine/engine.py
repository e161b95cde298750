"""The public engine: it feeds requests through a batch's slots and collects what they emit."""

import secrets
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from numbers import Integral
from pathlib import Path
from typing import Any

import torch

from ..builders import Builder, TreeSpec, raise_if_refused
from ..builders.adaptive import Head, find_head
from ..drafters import Drafter, load_drafter
from ..drafters.watch import Watch
from ..errors import DDTreeError
from ..graphs import capture
from ..prompts import Prompt, check_ids, encode, load_tokenizer
from ..sampling import SamplingParams, Stages
from ..target import Target, load_target
from ..tree import MAX_BUDGET
from .batch import Batch, Speculation
from .preflight import check_pair
from .sizing import fastest

LENGTH_STEP = 256  # caches grow in steps, so that similar requests reuse them and their graph


@dataclass
class Output:
    prompt_token_ids: list[int]
    token_ids: list[int] = field(default_factory=list)  # with the stop token, if one ended it
    text: str = ""
    logprobs: list[float] = field(default_factory=list)  # the target's, before any sampling setting
    accept_lengths: list[int] = field(default_factory=list)  # tokens emitted by each round
    finish_reason: str = "length"  # or "stop"

    @property
    def rounds(self) -> int:
        return len(self.accept_lengths)


class Engine:
    """Lossless tree speculation. Engines can share a target and a drafter; one engine serves one thread."""

    def __init__(
        self,
        target: Target,
        tokenizer: Any = None,
        drafter: Drafter | None = None,
        tree: str | Builder = "adaptive",
        budget: int | None = None,
        width: int | Sequence[int] | None = None,
        block_size: int | None = None,
        batch_size: int = 8,
        prefill_chunk: int = 256,
        cuda_graphs: bool = True,
        head: Head | None = None,
    ) -> None:
        spec = TreeSpec.of(tree, budget, width, block_size)
        check_sizes(batch_size=batch_size, prefill_chunk=prefill_chunk)
        self.target, self.tokenizer, self.drafter = target, tokenizer, drafter
        self.batch_size, self.prefill_chunk, self.cuda_graphs = batch_size, prefill_chunk, cuda_graphs
        self.speculation = None
        if drafter is not None and budget != 0:
            block_size = block_size or drafter.block_size
            if (depth := drafter.depth(block_size)) < 1:
                raise DDTreeError(f"block_size {block_size} leaves this drafter no position to draft")
            if head and head.sources.vocab_size < target.vocab_size:
                raise DDTreeError(
                    f"the head is for a vocabulary of {head.sources.vocab_size}, not {target.vocab_size}"
                )
            head = (
                (head or Head.unfitted(target.vocab_size)).to(target.device) if tree == "adaptive" else None
            )
            self.speculation = Speculation(drafter, spec.builder(depth, head, target.vocab_size), block_size)
        self._unsized = self.speculation if tree == "adaptive" and budget is None else None
        self._sized: dict[tuple[int, Stages], Speculation | None] = {}
        self._watch = Watch(self.speculation.drafter) if self.speculation else None
        self._batch: Batch | None = None
        self._replay: Callable[[], object] | None = None

    @classmethod
    def from_pretrained(
        cls,
        target: str | Path,
        drafter: str | Path | None = None,
        tree: str | Builder = "adaptive",
        budget: int | None = None,
        *,
        width: int | Sequence[int] | None = None,
        block_size: int | None = None,
        min_confidence: float = 0.0,
        head: str | Path | None = None,
        device: str | torch.device | None = None,
        dtype: str | torch.dtype | None = None,
        kernels: str = "auto",
        batch_size: int = 8,
        prefill_chunk: int = 256,
        cuda_graphs: bool = True,
    ) -> "Engine":
        """`target` and `drafter` are hub ids or folders. docs/api.md describes the options."""
        options = tree, budget, width, block_size, batch_size, prefill_chunk
        TreeSpec.of(tree, budget, width, block_size).factory()
        check_sizes(batch_size=batch_size, prefill_chunk=prefill_chunk)
        check_pair(target, drafter, device, dtype)
        model = load_target(target, device, dtype, kernels)
        loaded = None if drafter is None else load_drafter(drafter, model, block_size, min_confidence)
        fitted = find_head(drafter, head, model.vocab_size) if drafter and tree == "adaptive" else None
        return cls(model, load_tokenizer(target), loaded, *options, cuda_graphs, fitted)

    @property
    def budget(self) -> int:
        """Drafted nodes per round. If it is chosen by cost, this is the last call's choice."""
        return self.speculation.builder.budget if self.speculation else 0

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        params: SamplingParams | Sequence[SamplingParams] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[Output]:
        """One output per prompt, in order. `params` is shared, or given per prompt."""
        finished = dict(self.as_completed(prompts, params, chat_template_kwargs))
        return [finished[index] for index in range(len(finished))]

    def as_completed(
        self,
        prompts: Prompt | Sequence[Prompt],
        params: SamplingParams | Sequence[SamplingParams] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> Iterator[tuple[int, Output]]:
        """Like `generate`, but yields (prompt index, output) as each request ends."""
        ids = self._encode(prompts, chat_template_kwargs or {})
        each = list(params) if isinstance(params, Sequence) else [params or SamplingParams()] * len(ids)
        if not all(isinstance(p, SamplingParams) for p in each):
            raise DDTreeError("params must be SamplingParams, or a list with one for each prompt")
        if len(each) != len(ids):
            raise DDTreeError(f"got {len(ids)} prompts but {len(each)} SamplingParams")
        return self._decode(ids, each) if ids else iter(())

    @torch.inference_mode()
    def warm_up(self, prompts: Sequence[Prompt], params: SamplingParams) -> None:
        """Allocate, compile and capture for requests like these, so that a timed call does none of that."""
        if not (ids := self._encode(prompts, {})):
            return
        self._batch, self._replay = self._take_batch(ids, [params] * len(ids))
        self.generate(ids[: self.batch_size], replace(params, max_tokens=2))

    def _encode(self, prompts: Any, template_kwargs: Mapping[str, Any]) -> list[list[int]]:
        if not isinstance(prompts, Sequence):
            raise DDTreeError(f"expected a prompt or a list of prompts, not {type(prompts).__name__}")
        if isinstance(prompts, str) or (len(prompts) and isinstance(prompts[0], (Integral, Mapping))):
            prompts = [prompts]
        encoded = []
        for index, prompt in enumerate(prompts):
            try:
                encoded.append(encode(prompt, self.tokenizer, self.target.max_length, **template_kwargs))
                check_ids(encoded[-1], self.target.vocab_size, self.target.max_length)
            except DDTreeError as error:
                raise DDTreeError(f"prompt {index}: {error}") from None
        return encoded

    @torch.inference_mode()
    def _decode(self, prompts: list[list[int]], params: list[SamplingParams]) -> Iterator[tuple[int, Output]]:
        batch, replay = self._take_batch(prompts, params)
        waiting, running = deque(range(len(prompts))), dict[int, tuple[int, Output]]()
        positions = [0] * batch.size
        while waiting or running:
            for slot in range(batch.size):
                if waiting and slot not in running:
                    index = waiting.popleft()
                    seed = params[index].seed
                    seed = secrets.randbits(63) if seed is None else seed
                    batch.admit(slot, prompts[index], params[index], seed, self.prefill_chunk)
                    running[slot], positions[slot] = (index, Output(prompts[index])), len(prompts[index]) - 1
            if replay:
                replay()
            else:
                batch.round(max(positions))
            emitted, remaining, empty = batch.report.tolist()  # the one wait for the device, between rounds
            raise_if_refused(batch.speculation and batch.speculation.builder)
            for slot, (index, output) in list(running.items()):
                output.accept_lengths.append(emitted[slot])
                positions[slot] += emitted[slot]
                if self._watch and batch.speculation and remaining[slot]:
                    self._watch.round(emitted[slot], empty[slot])
                if not remaining[slot]:
                    del running[slot]
                    yield index, self._finish(batch, slot, index, output)
        self._batch, self._replay = batch, replay

    def _take_batch(
        self, prompts: list[list[int]], params: list[SamplingParams]
    ) -> tuple[Batch, Callable[[], object] | None]:
        """The last call's buffers if they fit. A call owns them until it ends; a failed one leaves none."""
        batch, replay, self._batch, self._replay = self._batch, self._replay, None, None
        size, stages = min(self.batch_size, len(prompts)), Stages.needed_by(params)
        longest = max(len(ids) + p.max_tokens for ids, p in zip(prompts, params, strict=True))
        length = min(-(-longest // LENGTH_STEP) * LENGTH_STEP, self.target.max_length)
        if batch and batch.size == size and batch.length >= length and batch.sampler.stages == stages:
            batch.position.zero_()
            return batch, replay
        batch = replay = None  # free the old buffers first
        if self._unsized:
            if (size, stages) not in self._sized:
                self._sized[size, stages] = fastest(
                    self.target, self._unsized, prompts, params[0], size, self.cuda_graphs
                )
            self.speculation = self._sized[size, stages]
        batch = Batch(self.target, self.speculation, size, length, stages)
        if self.cuda_graphs and self.target.device.type == "cuda":
            replay = capture(partial(batch.round, length), self.target.device)
        return batch, replay

    def _finish(self, batch: Batch, slot: int, index: int, output: Output) -> Output:
        tokens, logprobs = batch.output(slot, len(output.prompt_token_ids), sum(output.accept_lengths))
        if not logprobs.isfinite().all():
            at = int(logprobs.isfinite().int().argmin())
            raise DDTreeError(
                f"prompt {index}: the target's logits are non-finite ({logprobs[at]}) at output token {at}; "
                "check its weights for NaN, or use a wider dtype"
            )
        output.token_ids, output.logprobs = tokens.tolist(), logprobs.tolist()
        if batch.is_stop[slot, output.token_ids[-1]]:
            output.finish_reason = "stop"
        if self.tokenizer is not None:
            output.text = self.tokenizer.decode(output.token_ids, skip_special_tokens=True)
        return output


def check_sizes(**sizes: int | None) -> None:
    for name, value in sizes.items():
        if (value is not None or name != "block_size") and not (
            type(value) is int and 1 <= value <= MAX_BUDGET
        ):
            raise DDTreeError(f"{name} must be a whole number from 1 to {MAX_BUDGET}, not {value!r}")
