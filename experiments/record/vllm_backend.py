"""`target.backend=vllm`: from a run's settings to vLLM's engine arguments, and to what recording needs."""

import math
import secrets
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from safetensors.torch import load

from ddtree.drafters.recording import Turn
from ddtree.engine.preflight import check_for_vllm
from ddtree.errors import DDTreeError
from ddtree.experiments.harness.redact import redact
from ddtree.experiments.harness.settings import Settings
from ddtree.hub import locate, revision
from ddtree.prompts import load_tokenizer
from ddtree.recordings import DrafterFacts
from ddtree.sampling import SamplingParams, continuation_settings
from ddtree.serving.flags import absolute, checkpoint_arguments
from ddtree.serving.offline import DRAFTER_KEY, DRAW_KEY, HELD_BACK_KEY, READ_KEY, DrafterRequest, launch
from ddtree.target.config import max_length, stop_ids
from ddtree.training.answers import TOP_TOKENS, Answer
from ddtree.tree import Lattice

from .backend import text_config

if TYPE_CHECKING:
    import vllm

LONGEST_THAT_FITS = -1  # as `max_model_len`
# These decide where and how much an engine runs, and not what it computes, so recordings outlive a change.
PLACEMENT = {"cpu_offload_gb", "distributed_executor_backend", "download_dir", "gpu_memory_utilization"}
PLACEMENT |= {"hf_token", "kv_cache_memory_bytes", "num_gpu_blocks_override"}
PLACEMENT |= {"max_model_len", "max_num_batched_tokens", "max_num_seqs"}


def engine_arguments(settings: Settings) -> dict[str, Any]:
    """What the engine that records and those that are timed have in common."""
    target = settings.target
    defaults = {
        "dtype": target.dtype or "auto",
        "enforce_eager": not target.cuda_graphs,
        "max_model_len": LONGEST_THAT_FITS,
        "max_num_seqs": settings.recordings.batch_size,
    }
    return defaults | target.vllm | checkpoint_arguments(target.path, target.revision)


def vllm_identity(settings: Settings) -> dict[str, Any]:
    """What tells this back end's recordings from our engine's, and from those of other kernels."""
    arguments = {name: value for name, value in settings.target.vllm.items() if name not in PLACEMENT}
    return {"backend": "vllm", "dtype": settings.target.dtype or "auto", "vllm": redact(arguments)}


def check_vllm_models(settings: Settings) -> str:
    """Refuse what can't run, before any weights or data sets are fetched. Returns a line on memory."""
    arguments = settings.target.vllm
    launch.check_names(arguments)
    # Ray's GPUs may be on other machines, and offloaded weights on none.
    is_local = arguments.get("distributed_executor_backend") != "ray" and not arguments.get("cpu_offload_gb")
    is_as_stored = not arguments.get("quantization")
    gpus = arguments.get("tensor_parallel_size", 1) if is_local and is_as_stored else None
    return check_for_vllm(settings.target.checkpoint, settings.needed_drafter(), gpus)


@dataclass(frozen=True)
class VllmBackend:
    """It holds no model. vLLM starts whenever it is needed and isn't running, and `run_job` stops it."""

    settings: Settings

    def facts(self, block_size: int | None) -> DrafterFacts:
        return DrafterFacts(**self._ask("drafter_facts")).at(block_size)

    def takes_shortlist(self) -> bool:
        return bool(self._ask("takes_shortlist"))

    def continuations(
        self, prompts: Sequence[list[int]], params: Sequence[SamplingParams]
    ) -> Iterator[tuple[int, list[int], str]]:
        engine = self._llm.llm_engine
        requests = list(zip(prompts, params, strict=True))
        self._check_length(max(len(ids) + drawn.max_tokens for ids, drawn in requests))
        with launch.failures_named("decode"):
            for index, (ids, drawn) in enumerate(requests):
                prompt = launch.import_vllm().inputs.tokens_input(ids)
                engine.add_request(str(index), prompt, self._ends(drawn))
            while engine.has_unfinished_requests():
                for finished in engine.step():
                    (output,) = finished.outputs
                    if not math.isfinite(output.cumulative_logprob):
                        cause = "the target's logits are non-finite; check its weights, or use a wider dtype"
                        raise DDTreeError(f"prompt {finished.request_id}: {cause}")
                    yield int(finished.request_id), list(output.token_ids), output.text

    def candidates(self, turns: Sequence[Turn]) -> Iterator[dict[int, Lattice]]:
        salt = secrets.token_hex(8)  # So the prefix cache offers only what this conversation has read.
        text: list[int] = []
        for turn in turns:
            text = text[: turn.shared] + turn.tokens.tolist()
            self._read(text, salt if len(turns) > 1 else None)
            sent = {size: self._ask("candidates", turn.first, size, n) for size, n in turn.widths.items()}
            yield {size: Lattice(**load(tensors)) for size, tensors in sent.items()}

    def score(self, prompt: list[int], output: list[int]) -> Answer:
        tokens = prompt + output
        self._read(tokens[:-1])
        top = load(self._ask("predictions", len(prompt) - 1, TOP_TOKENS))
        no_taps = torch.zeros(len(tokens) - 1, 0, dtype=torch.bfloat16)
        return Answer(torch.tensor(tokens).int(), no_taps, top["tokens"].int(), top["logp"].half())

    @property
    def _llm(self) -> "vllm.LLM":
        return launch.engine(self._arguments, "record")

    @cached_property
    def _arguments(self) -> dict[str, Any]:
        memory = check_vllm_models(self.settings)
        locate(self.settings.target.checkpoint)  # A failed download is explained here, and not in a log.
        wanted, checkpoint = self.settings.drafter, self.settings.needed_drafter()
        folder = locate(checkpoint)
        drafter = DrafterRequest(
            checkpoint=absolute(folder) if Path(checkpoint).expanduser().is_dir() else checkpoint,
            revision=revision(checkpoint),
            block_size=wanted.block_size,
            min_confidence=wanted.min_confidence,
            shortlist=wanted.shortlist and absolute(wanted.shortlist),
            kernels=self.settings.target.kernels,
        )
        arguments = engine_arguments(self.settings)
        arguments |= {
            "worker_cls": "ddtree.serving.offline.worker.RecordingWorker",
            "additional_config": {**arguments.get("additional_config", {}), DRAFTER_KEY: asdict(drafter)},
            "enable_batch_sharded_sampling": False,  # Every rank counts every request's tokens.
        }
        if not launch.is_running(arguments):
            print(f"memory:  {memory}")
            facts = launch.engine(arguments, "record").collective_rpc("drafter_facts")[0]
            print(f"drafter: {checkpoint}: {facts['description']}")
        return arguments

    @cached_property
    def _stop_ids(self) -> list[int]:
        """The model's own, with which the standalone engine ends a text."""
        target = self.settings.target.checkpoint
        return stop_ids(locate(target), load_tokenizer(target))

    def _ends(self, params: SamplingParams) -> "vllm.SamplingParams":
        """The worker draws by `extra_args`, and vLLM only ends the request, at the tokens that it is told."""
        vllm = launch.import_vllm()
        vocab_size = self._llm.llm_engine.model_config.get_vocab_size()
        asked = [token for token in params.stop_token_ids or () if token < vocab_size]
        every = asked + [token for token in self._stop_ids if token < vocab_size]
        return vllm.SamplingParams(
            max_tokens=params.max_tokens,
            min_tokens=params.min_tokens,
            stop=params.stop,
            stop_token_ids=asked if params.ignore_eos else every,
            ignore_eos=True,
            temperature=0,
            logprobs=0,
            output_kind=vllm.sampling_params.RequestOutputKind.FINAL_ONLY,
            extra_args={DRAW_KEY: continuation_settings(params), HELD_BACK_KEY: every},
        )

    def _read(self, tokens: list[int], salt: str | None = None) -> None:
        """Prefill a text for the worker. With the last text's `salt`, vLLM skips what it has cached."""
        self._check_length(len(tokens) + 1)
        options = {"detokenize": False, "skip_reading_prefix_cache": not salt, "extra_args": {READ_KEY: True}}
        params = launch.import_vllm().SamplingParams(max_tokens=1, temperature=0, **options)
        with launch.failures_named("read a text"):
            self._llm.generate({"prompt_token_ids": tokens, "cache_salt": salt}, params, use_tqdm=False)
        if salt and not self._ask("has_whole_text"):  # The cache had more of it, from an older turn.
            self._read(tokens)

    def _ask(self, method: str, *args: int) -> Any:
        llm = self._llm
        with launch.failures_named(f"give the {method.replace('_', ' ')}"):
            return llm.collective_rpc(method, args=args)[0]

    def _check_length(self, tokens: int) -> None:
        """vLLM would cut a text short, and the recording would depend on the memory that was free."""
        limit = self._llm.llm_engine.model_config.max_model_len
        if limit < tokens and limit < max_length(text_config(self.settings.target.checkpoint)):
            raise DDTreeError(
                f"a text may take {tokens} tokens, and vLLM has room for {limit}; lower sampling.max_tokens, "
                "or raise target.vllm.max_model_len, gpu_memory_utilization or tensor_parallel_size"
            )
