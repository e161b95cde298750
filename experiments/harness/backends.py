"""Which back end runs the models, and what `target.backend=vllm` can't take. It imports no torch."""

from collections.abc import Mapping
from typing import Any

from ddtree.serving.offline.launch import installed_version

# These work from recordings. The others need the target's own weights, or run no target at all.
VLLM_STUDIES = ("compare", "sweep", "fit", "ablation")
# Engine arguments that can't be given, with the reason.
REFUSED_ARGUMENTS = {
    "model": "set target.path",
    "revision": "set target.revision",
    "speculative_config": "set drafter.* and tree.*",
    "worker_cls": "recording needs its own worker",
    "worker_extension_cls": "timing needs its own extension",
    "logits_processors": "recordings are drawn by sampling.* alone",
    "watermark_config": "recordings are drawn by sampling.* alone",
    "enable_batch_sharded_sampling": "every rank draws every token",
    "kv_sharing_fast_prefill": "it skips the positions that the drafter reads",
}
ONE_ONLY = {
    "pipeline_parallel_size": "the drafter needs the embedding and the lm_head on one stage",
    "prefill_context_parallel_size": "the drafter needs a prompt's taps on one rank",
    "data_parallel_size": "sweep.shards shares prompts among processes",
}


def obstacle(study: Any, drafter: Any, device: Any) -> str | None:
    """Why vLLM can't run this, as the end of a sentence."""
    if study not in VLLM_STUDIES:
        return f"is for the main job, sweep, fit and ablation, and not for {study}"
    if drafter in (None, "ngram"):
        return f"needs a block drafter, and drafter.path is {drafter or 'null'}"
    if device not in (None, "auto", "cuda"):
        return f"takes its GPUs from CUDA_VISIBLE_DEVICES, and target.device is {device}"
    return None


def with_backend_chosen(values: Mapping[str, Any]) -> Mapping[str, Any]:
    """A config in which `auto` has become what it stands for, so that a run never resumes on the other."""
    target, drafter = values.get("target"), values.get("drafter")
    if not (isinstance(target, Mapping) and isinstance(drafter, Mapping) and target.get("backend") == "auto"):
        return values
    suits = obstacle(values.get("study"), drafter.get("path"), target.get("device")) is None
    # Engine arguments ask for vLLM, so whatever stands in its way is then an error.
    backend = "vllm" if target.get("vllm") or (suits and installed_version()) else "engine"
    return {**values, "target": {**target, "backend": backend}}


def check_arguments(arguments: Mapping[str, Any]) -> None:
    for name, value in arguments.items():
        if name in REFUSED_ARGUMENTS and value:
            raise ValueError(f"target.vllm.{name} can't be set: {REFUSED_ARGUMENTS[name]}")
        if name in ONE_ONLY and value != 1:
            raise ValueError(f"target.vllm.{name} must be 1: {ONE_ONLY[name]}; use tensor_parallel_size")
    gpus = arguments.get("tensor_parallel_size", 1)
    if type(gpus) is not int or gpus < 1:
        raise ValueError(f"target.vllm.tensor_parallel_size must be a whole number from 1, not {gpus!r}")
