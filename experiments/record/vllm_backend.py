"""`target.backend=vllm`: from a run's settings to vLLM's engine arguments, and to what recording needs."""

import secrets
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from ddtree.drafters.recording import Turn
from ddtree.engine.preflight import check_for_vllm
from ddtree.experiments.harness.redact import redact
from ddtree.experiments.harness.settings import Settings
from ddtree.hub import locate, read_json, revision
from ddtree.prompts import load_tokenizer
from ddtree.recordings import DrafterFacts
from ddtree.sampling import SamplingParams
from ddtree.serving.flags import absolute, checkpoint_arguments
from ddtree.serving.offline import launch
from ddtree.serving.offline.client import RecordingEngine
from ddtree.serving.offline.messages import DrafterRequest
from ddtree.target.config import max_length, stop_ids
from ddtree.training.answers import TOP_TOKENS, Answer
from ddtree.tree import Lattice

from .backend import Continued

LONGEST_THAT_FITS = -1  # as `max_model_len`
# These decide where and how much an engine runs, and not what it computes, so recordings outlive a change.
PLACEMENT = (
    "cpu_offload_gb",
    "distributed_executor_backend",
    "download_dir",
    "gpu_memory_utilization",
    "hf_token",
    "kv_cache_memory_bytes",
    "max_model_len",
    "max_num_batched_tokens",
    "max_num_seqs",
    "num_gpu_blocks_override",
)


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
    """It holds no model. vLLM starts when one is first needed, and `run_job` stops it."""

    settings: Settings

    @cached_property
    def _engine(self) -> RecordingEngine:
        settings = self.settings
        memory = check_vllm_models(settings)
        target = locate(settings.target.checkpoint)  # A failed download is explained here, and not in a log.
        wanted = settings.drafter
        checkpoint = settings.needed_drafter()
        folder = locate(checkpoint)
        drafter = DrafterRequest(
            checkpoint=absolute(folder) if Path(checkpoint).expanduser().is_dir() else checkpoint,
            revision=revision(checkpoint),
            block_size=wanted.block_size,
            min_confidence=wanted.min_confidence,
            shortlist=wanted.shortlist and absolute(wanted.shortlist),
            kernels=settings.target.kernels,
        )
        config = read_json(target / "config.json")
        limit = max_length(config.get("text_config") or config)
        engine = RecordingEngine(engine_arguments(settings), drafter, limit, stop_ids(target, self.tokenizer))
        if not engine.is_running:
            print(f"memory:  {memory}")
            print(f"drafter: {checkpoint}: {engine.drafter().description}")
        return engine

    @cached_property
    def tokenizer(self) -> Any:
        return load_tokenizer(self.settings.target.checkpoint)

    def facts(self, block_size: int | None) -> DrafterFacts:
        return self._engine.drafter().at(block_size)

    def takes_shortlist(self) -> bool:
        return self._engine.takes_shortlist()

    def continuations(
        self, prompts: Sequence[list[int]], params: Sequence[SamplingParams]
    ) -> Iterator[tuple[int, Continued]]:
        for index, output in self._engine.continuations(prompts, params):
            yield index, Continued(output.token_ids, output.text)

    def candidates(self, turns: Sequence[Turn]) -> Iterator[dict[int, Lattice]]:
        salt = secrets.token_hex(8)  # So the prefix cache offers only what this conversation has read.
        text: list[int] = []
        for turn in turns:
            text[turn.shared :] = turn.tokens.tolist()
            self._engine.read(list(text), salt if len(turns) > 1 else None)
            yield {
                size: self._engine.candidates(turn.first, size, width) for size, width in turn.widths.items()
            }

    def score(self, prompt: list[int], output: list[int]) -> Answer:
        tokens = prompt + output
        self._engine.read(tokens[:-1])
        top_tokens, top_logp = self._engine.predictions(len(prompt) - 1, TOP_TOKENS)
        no_taps = torch.zeros(len(tokens) - 1, 0, dtype=torch.bfloat16)
        return Answer(torch.tensor(tokens, dtype=torch.int32), no_taps, top_tokens.int(), top_logp.half())
