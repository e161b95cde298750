"""The public engine: it feeds requests through a batch's slots and collects what they emit."""

from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from heapq import nlargest
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from ..builders import Builder, TreeSpec
from ..builders.adaptive import AdaptiveHead, find_head
from ..drafters import Drafter, load_drafter
from ..drafters.watch import Watch
from ..errors import DDTreeError, true_or_false, whole_number
from ..hub import pinned
from ..prompts import Prompt, load_tokenizer
from ..sampling import Stages
from ..target import Target, load_target
from .batch import Batch, Speculation
from .intake import Params, Prompts, Tools, make_requests
from .preflight import check_pair
from .request import Delta, EngineRequest, Output
from .sizing import BudgetChooser

# Prompt tokens per pass. A GPU would finish a smaller chunk before the host had launched the next.
CPU_PREFILL_CHUNK = 256
GPU_PREFILL_CHUNK = 2048


class Engine:
    """Lossless tree speculation. Engines can share a target and a drafter; one engine serves one thread."""

    def __init__(
        self,
        target: Target,
        tokenizer: Any = None,
        drafter: Drafter | None = None,
        tree: str | Builder | TreeSpec = "adaptive",
        budget: int | None = None,
        width: int | Sequence[int] | None = None,
        block_size: int | None = None,
        batch_size: int = 8,
        prefill_chunk: int | None = None,
        cuda_graphs: bool = True,
        head: AdaptiveHead | None = None,
    ) -> None:
        spec = TreeSpec.of(tree, budget, width, block_size)
        if prefill_chunk is None:
            prefill_chunk = CPU_PREFILL_CHUNK if target.device.type == "cpu" else GPU_PREFILL_CHUNK
        self.target = target
        self.tokenizer = tokenizer
        self.drafter = drafter
        self.batch_size = whole_number("batch_size", batch_size)
        self.prefill_chunk = whole_number("prefill_chunk", prefill_chunk)
        self.cuda_graphs = true_or_false("cuda_graphs", cuda_graphs)
        self.speculation = None
        if drafter is not None and spec.budget != 0:
            self.speculation = _speculation(target, drafter, spec, head)
        self._chooser = None
        if self.speculation and spec.is_adaptive and spec.budget is None:
            self._chooser = BudgetChooser(target, self.speculation, cuda_graphs)
        self._watch = Watch(self.speculation.drafter) if self.speculation else None
        self._batch: Batch | None = None  # the last call's, for the next to reuse
        self._warmed_up = False  # whether that batch is one that `warm_up` promised to keep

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
        revision: str | None = None,
        drafter_revision: str | None = None,
        device: str | torch.device | None = None,
        dtype: str | torch.dtype | None = None,
        kernels: str = "auto",
        batch_size: int = 8,
        prefill_chunk: int | None = None,
        cuda_graphs: bool = True,
    ) -> "Engine":
        """`target` and `drafter` are hub ids or folders. docs/api.md describes the options."""
        # Whatever can be refused is refused before the weights are fetched.
        spec = TreeSpec.of(tree, budget, width, block_size)
        spec.factory()
        true_or_false("cuda_graphs", cuda_graphs)
        whole_number("batch_size", batch_size)
        if prefill_chunk is not None:
            whole_number("prefill_chunk", prefill_chunk)
        if drafter_revision is not None and drafter in (None, "ngram"):
            raise DDTreeError(f"drafter_revision needs a drafter from the hub, not {drafter!r}")
        target = pinned(target, revision)
        drafter = None if drafter is None else pinned(drafter, drafter_revision)
        check_pair(target, drafter, device, dtype)

        model = load_target(target, device, dtype, kernels)
        loaded = None if drafter is None else load_drafter(drafter, model, spec.block_size, min_confidence)
        return cls(
            model,
            tokenizer=load_tokenizer(target),
            drafter=loaded,
            tree=spec,
            batch_size=batch_size,
            prefill_chunk=prefill_chunk,
            cuda_graphs=cuda_graphs,
            head=find_head(drafter, head, model.vocab_size) if drafter and spec.is_adaptive else None,
        )

    @property
    def budget(self) -> int:
        """Drafted nodes per round. If it is chosen by cost, this is the last call's choice."""
        return self.speculation.builder.budget if self.speculation else 0

    def generate(
        self,
        prompts: Prompts,
        params: Params = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        *,
        tools: Tools = None,
        use_tqdm: bool = False,
    ) -> list[Output]:
        """One output per prompt, in order. `params` is shared, or given per prompt."""
        completed = self.as_completed(prompts, params, chat_template_kwargs, tools=tools, use_tqdm=use_tqdm)
        finished = dict(completed)
        return [finished[index] for index in range(len(finished))]

    def as_completed(
        self,
        prompts: Prompts,
        params: Params = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        *,
        tools: Tools = None,
        use_tqdm: bool = False,
    ) -> Iterator[tuple[int, Output]]:
        """Like `generate`, but yields (prompt index, output) as each prompt's last continuation ends."""
        requests = make_requests(self.target, self.tokenizer, prompts, params, chat_template_kwargs, tools)
        return _by_prompt(requests, self._decode(requests), use_tqdm)

    def stream(
        self,
        prompts: Prompts,
        params: Params = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        *,
        tools: Tools = None,
    ) -> Iterator[Delta]:
        """Like `generate`, but yields what each round adds to each continuation."""
        requests = make_requests(self.target, self.tokenizer, prompts, params, chat_template_kwargs, tools)
        return self._decode(requests)

    def warm_up(self, prompts: Sequence[Prompt], params: Params) -> None:
        """Allocate, compile and capture for requests like these, so that a timed call does none of that."""
        if not (requests := make_requests(self.target, self.tokenizer, prompts, params)):
            return
        first = list(islice(requests, self.batch_size))
        brief = [replace(request.params, max_tokens=2, min_tokens=0, n=1) for request in first]
        trials = make_requests(self.target, self.tokenizer, [request.prompt for request in first], brief)
        list(self._decode(trials, sized_for=requests))
        self._warmed_up = True

    @torch.inference_mode()
    def _decode(
        self, waiting: deque[EngineRequest], sized_for: deque[EngineRequest] | None = None
    ) -> Iterator[Delta]:
        """Fill the free slots, run a round, and hand on what it emitted, until no request is left."""
        if not waiting:
            return
        running: dict[int, EngineRequest] = {}  # by slot
        with _advice_on_memory(running, min(self.batch_size, len(waiting))):
            batch = self._take_batch(sized_for or waiting)
            while waiting or running:
                for slot in range(batch.size):
                    if waiting and slot not in running:
                        request = running[slot] = waiting.popleft()
                        batch.admit(slot, request.prompt, request.params, request.seed, self.prefill_chunk)
                for slot, report in batch.step().items():
                    delta = running[slot].take(report)
                    if delta.finished:
                        batch.release(slot)
                        del running[slot]
                    elif self._watch and batch.speculation:
                        self._watch.round(len(delta.token_ids), report.drafted_nothing)
                    yield delta
        self._batch = batch

    def _take_batch(self, requests: deque[EngineRequest]) -> Batch:
        """The last call's buffers if they suit. A call owns them until it ends; a failed one leaves none."""
        batch, self._batch = self._batch, None
        size = min(self.batch_size, len(requests))
        stages = Stages.needed_by([request.params for request in requests])
        # Whichever requests come to run together, they start within the room of the longest ones.
        lengths = nlargest(size, (request.extent.reservation(self.target.device) for request in requests))
        limit = max(request.extent.limit for request in requests)
        wasteful = batch and batch.room.dwarfs(lengths) and not self._warmed_up
        if batch and batch.serves(lengths, limit, stages) and not wasteful:
            return batch
        del batch  # The old buffers are freed first.
        self._warmed_up = False
        if self._chooser:
            self.speculation = self._chooser.fastest(requests, size, stages)
        return Batch(
            self.target, self.speculation, size, lengths, stages, limit=limit, cuda_graphs=self.cuda_graphs
        )


def _speculation(target: Target, drafter: Drafter, spec: TreeSpec, head: AdaptiveHead | None) -> Speculation:
    block_size = spec.block_size or drafter.block_size
    if (depth := drafter.depth(block_size)) < 1:
        raise DDTreeError(f"block_size {block_size} leaves this drafter no position to draft")
    if head and head.sources.vocab_size < target.vocab_size:
        raise DDTreeError(
            f"the head is for a vocabulary of {head.sources.vocab_size}, not {target.vocab_size}"
        )
    if spec.is_adaptive:
        head = (head or AdaptiveHead.unfitted(target.vocab_size)).to(target.device)
    return Speculation(drafter, spec.builder(depth, head, target.vocab_size), block_size)


@contextmanager
def _advice_on_memory(running: Mapping[int, EngineRequest], batch_size: int) -> Iterator[None]:
    """Add which setting to lower to torch's own error, whose type programs may be catching."""
    try:
        yield
    except RuntimeError as error:
        if isinstance(error, torch.OutOfMemoryError) or "allocate memory" in str(error):
            prompt_tokens = sum(len(request.prompt) for request in running.values())
            output_tokens = sum(len(request.output.token_ids) for request in running.values())
            steps = [f"lower batch_size from {batch_size}"] if batch_size > 1 else []
            # `max_tokens` costs nothing until the tokens exist, so it is named only if they fill the cache.
            steps.append(
                "lower max_tokens" if output_tokens > prompt_tokens else "shorten the longest prompt"
            )
            if not output_tokens:
                steps.append("lower prefill_chunk or budget")
            error.args = (f"{error} To use less memory, {', or '.join(steps)}.",)
        raise


def _by_prompt(
    requests: deque[EngineRequest], deltas: Iterator[Delta], use_tqdm: bool
) -> Iterator[tuple[int, Output]]:
    """Each prompt's output, once all of its continuations have ended."""
    samples = {request.index: request.params.n for request in requests}
    finished: dict[int, dict[int, Output]] = defaultdict(dict)
    tokens = 0
    with tqdm(total=len(samples), desc="prompts", disable=not use_tqdm, miniters=0) as progress:
        for delta in deltas:
            tokens += len(delta.token_ids)
            if delta.finished:
                finished[delta.index][delta.sample] = delta.output
            complete = delta.finished and len(finished[delta.index]) == samples[delta.index]
            progress.set_postfix_str(f"{tokens} tokens", refresh=False)
            progress.update(complete)
            if complete:
                first, *others = (output for _, output in sorted(finished.pop(delta.index).items()))
                first.others = others
                yield delta.index, first
