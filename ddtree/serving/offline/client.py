"""What the caller asks of its engines: texts, candidates and predictions, and the time of a step."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from safetensors.torch import load
from torch import Tensor

from ddtree.recordings import DrafterFacts

from ...errors import DDTreeError
from ...sampling import SamplingParams, continuation_settings
from ...tree import Lattice
from . import launch
from .messages import DRAFTER_KEY, DRAW_KEY, HELD_BACK_KEY, READ_KEY, DrafterRequest

RECORDING_WORKER = "ddtree.serving.offline.worker.RecordingWorker"
STEP_TIMER = "ddtree.serving.offline.timer.StepTimer"
STOP_RULES = ("max_tokens", "min_tokens", "stop", "stop_token_ids", "ignore_eos")  # Timed steps have none.
USUAL_STEP_TOKENS = 8192


@dataclass(frozen=True)
class Continuation:
    token_ids: list[int]
    text: str


class RecordingEngine:
    """The engine starts when it is first needed, and again after another has taken its place."""

    def __init__(
        self, arguments: Mapping[str, Any], drafter: DrafterRequest, max_length: int, stop_ids: Sequence[int]
    ) -> None:
        """`max_length` and `stop_ids` are the model's own, with which the standalone engine ends a text."""
        self.max_length = max_length
        self.stop_ids = stop_ids
        self.arguments = {
            **arguments,
            "worker_cls": RECORDING_WORKER,
            "additional_config": {**arguments.get("additional_config", {}), DRAFTER_KEY: asdict(drafter)},
            "enable_batch_sharded_sampling": False,  # Every rank counts every request's tokens.
        }

    @property
    def is_running(self) -> bool:
        return launch.is_running(self.arguments)

    @property
    def _llm(self) -> Any:
        return launch.engine(self.arguments, "record")

    def drafter(self) -> DrafterFacts:
        return DrafterFacts(**self._ask("drafter_facts"))

    def takes_shortlist(self) -> bool:
        return bool(self._ask("takes_shortlist"))

    def continuations(
        self, prompts: Sequence[list[int]], params: Sequence[SamplingParams]
    ) -> Iterator[tuple[int, Continuation]]:
        """Each prompt's index and continuation, as it ends. Every request has a seed."""
        vllm = launch.import_vllm()
        engine = self._llm.llm_engine
        self._check_length(max(len(ids) + own.max_tokens for ids, own in zip(prompts, params, strict=True)))
        with launch.failures_named("decode"):
            for index, (ids, own) in enumerate(zip(prompts, params, strict=True)):
                engine.add_request(str(index), vllm.inputs.tokens_input(ids), self._vllm_params(own))
            while engine.has_unfinished_requests():
                for finished in engine.step():
                    yield int(finished.request_id), _continuation(finished)

    def _vllm_params(self, params: SamplingParams) -> Any:
        """The worker draws by `extra_args`, and vLLM only ends the request, at the tokens that it is told."""
        vllm = launch.import_vllm()
        vocab_size = self._llm.llm_engine.model_config.get_vocab_size()
        own = [token for token in params.stop_token_ids or () if token < vocab_size]
        every = own + [token for token in self.stop_ids if token < vocab_size]
        return vllm.SamplingParams(
            max_tokens=params.max_tokens,
            min_tokens=params.min_tokens,
            stop=params.stop,
            stop_token_ids=own if params.ignore_eos else every,
            ignore_eos=True,
            temperature=0,
            logprobs=0,
            output_kind=vllm.sampling_params.RequestOutputKind.FINAL_ONLY,
            extra_args={DRAW_KEY: continuation_settings(params), HELD_BACK_KEY: every},
        )

    def read(self, tokens: list[int], salt: str | None = None) -> None:
        """Prefill a text, for `candidates` and `predictions`.

        With the `salt` of the text before, what vLLM still has of that in its prefix cache isn't read again.
        """
        self._check_length(len(tokens) + 1)
        asked = launch.import_vllm().SamplingParams(
            max_tokens=1,
            temperature=0,
            detokenize=False,
            skip_reading_prefix_cache=salt is None,
            extra_args={READ_KEY: True},
        )
        llm = self._llm
        with launch.failures_named("read a text"):
            llm.generate({"prompt_token_ids": tokens, "cache_salt": salt}, asked, use_tqdm=False)
        if salt and not self._ask("has_whole_text"):  # The cache had more of it, from an older turn.
            self.read(tokens)

    def candidates(self, first: int, block_size: int, width: int) -> Lattice:
        """With the anchor at each position from `first` to the end of the text."""
        return Lattice(**load(self._ask("candidates", first, block_size, width)))

    def predictions(self, first: int, count: int) -> tuple[Tensor, Tensor]:
        """The target's likeliest tokens after the same positions, and their log-probabilities: [n, count]."""
        top = load(self._ask("predictions", first, count))
        return top["tokens"], top["logp"]

    def _ask(self, method: str, *args: Any) -> Any:
        llm = self._llm
        with launch.failures_named(f"give the {method.replace('_', ' ')}"):
            return llm.collective_rpc(method, args=args)[0]

    def _check_length(self, tokens: int) -> None:
        """vLLM would cut a text short, and the recording would depend on the memory that was free."""
        limit = self._llm.llm_engine.model_config.max_model_len
        if limit < min(tokens, self.max_length):
            raise DDTreeError(
                f"a text may take {tokens} tokens, and vLLM has room for {limit}; lower sampling.max_tokens, "
                "or raise target.vllm.max_model_len, gpu_memory_utilization or tensor_parallel_size"
            )


def _continuation(finished: Any) -> Continuation:
    (output,) = finished.outputs
    if not math.isfinite(output.cumulative_logprob):
        raise DDTreeError(
            f"prompt {finished.request_id}: the target's logits are non-finite; "
            "check its weights for NaN, or use a wider dtype"
        )
    return Continuation(list(output.token_ids), output.text)


class TimingEngine:
    """An engine as it would serve: plainly, or with the plugin at some sizes of one tree."""

    def __init__(
        self,
        arguments: Mapping[str, Any],
        speculation: Mapping[str, Any] | None,
        sizes: Sequence[int],
        most_requests: int,
        purpose: str,
    ) -> None:
        """`speculation` is the tree's `--speculative-config`, whose sizes are replaced."""
        self.sizes = list(sizes)
        self.purpose = purpose
        # The plugin has graphs for a size up to the largest batch that takes it. So each size gets a batch
        # size of its own, none of them below `most_requests`.
        largest, *smaller = sorted(sizes, reverse=True)
        table = [(1, most_requests, largest)]
        table += [(batch, batch, size) for batch, size in enumerate(smaller, start=most_requests + 1)]
        batch = table[-1][1]
        self.arguments = {
            "max_num_batched_tokens": max(USUAL_STEP_TOKENS, batch * (largest + 1)),
            **arguments,
            "max_num_seqs": batch,
            "worker_extension_cls": STEP_TIMER,
        }
        if speculation is not None:
            self.arguments["speculative_config"] = {
                **speculation,
                "num_speculative_tokens": largest,
                "num_speculative_tokens_per_batch_size": table,
            }

    def step_seconds(
        self, requests: int, context: int, params: SamplingParams, repeats: int
    ) -> dict[int, list[float]] | None:
        """By size, a time for each repeat. None if that load doesn't fit."""
        llm = launch.engine(self.arguments, self.purpose)
        sampling = {name: value for name, value in asdict(params).items() if name not in STOP_RULES}
        with launch.failures_named(self.purpose):
            asked = self.sizes, requests, context, sampling, repeats
            seconds = llm.collective_rpc("step_seconds", args=asked)[0]
        return seconds and dict(zip(self.sizes, seconds, strict=True))

    def describe(self) -> str:
        llm = launch.engine(self.arguments, self.purpose)
        devices = llm.collective_rpc("device_name")
        dtype = str(llm.llm_engine.model_config.dtype).removeprefix("torch.")
        return f"vLLM {launch.installed_version()} on {len(devices)} x {devices[0]}, {dtype}"
