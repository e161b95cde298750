"""From a run's settings to models: the check before the download, the loading, and the back end."""

import platform
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import torch
from omegaconf import OmegaConf

from ddtree.builders.adaptive import AdaptiveHead, find_head
from ddtree.drafters import Drafter, load_drafter
from ddtree.engine import Engine
from ddtree.engine.preflight import TooLarge, check_pair
from ddtree.errors import Misfit
from ddtree.experiments.harness.settings import Settings
from ddtree.prompts import load_tokenizer
from ddtree.space import memory
from ddtree.target import Target, load_target
from ddtree.target.load import resolve_device, resolve_dtype

from .backend import Backend, EngineBackend, text_config
from .vllm_backend import VllmBackend, check_vllm_models

PRESETS = Path(__file__).parents[2] / "conf" / "experiment"
# Billions of parameters, target and drafter together, rounded up. Largest first, and first among equals.
SIZES = {
    "qwen3_coder_next": 80.5,
    "qwen36_35b_a3b": 35.1,
    "qwen36_35b_dspark": 35.8,
    "gemma4_31b": 32.3,
    "qwen36_27b": 28.7,
    "qwen36_27b_fp8": 28.7,
    "qwen35_27b_awq": 29.1,
    "qwen38_27b": 28.9,
    "gpt_oss_20b": 21.8,
    "qwen3_8b": 9.3,
    "qwen35_2b": 2.5,
    "smollm2_360m": 0.5,
}
HEADROOM = 1.1  # for caches and activations
IN_VLLM = (
    "For the main job, sweep, fit and ablation, target.backend=vllm keeps quantised weights as they are, "
    "and target.vllm.tensor_parallel_size=N shares them among N GPUs"
)


def backend_of(settings: Settings, models: Callable[[], "Models"]) -> Backend:
    """What records. `models` is called only for the standalone engine."""
    if settings.target.backend == "vllm":
        return VllmBackend(settings)
    loaded = models()
    batch_size, cuda_graphs = settings.recordings.batch_size, settings.target.cuda_graphs
    return EngineBackend(loaded.target, loaded.drafter, loaded.tokenizer, batch_size, cuda_graphs)


def vocab_size(settings: Settings) -> int:
    return int(text_config(settings.target.checkpoint)["vocab_size"])


def load_head(settings: Settings) -> AdaptiveHead:
    """The adaptive tree's head. It loads no model."""
    return find_head(settings.needed_drafter(), settings.drafter.head, vocab_size(settings))


def load_configured_target(settings: Settings) -> Target:
    wanted = settings.target
    target = load_target(wanted.checkpoint, wanted.device, wanted.dtype, wanted.kernels)
    print(f"target:  {wanted.checkpoint} on {target.device}, {target.dtype}, {target.kernels.name} kernels")
    return target


@dataclass(frozen=True)
class Models:
    """One target and one drafter, shared by every arm of a study."""

    settings: Settings
    target: Target
    tokenizer: Any
    drafter: Drafter | None

    @classmethod
    def load(cls, settings: Settings) -> "Models":
        print(f"memory:  {check_models(settings)}")
        target = load_configured_target(settings)
        tokenizer = load_tokenizer(settings.target.checkpoint)
        wanted = settings.drafter
        if wanted.checkpoint is None:
            return cls(settings, target, tokenizer, None)
        drafter = load_drafter(
            wanted.checkpoint, target, wanted.block_size, wanted.min_confidence, shortlist=wanted.shortlist
        )
        print(f"drafter: {wanted.checkpoint}: {drafter.describe()}")
        return cls(settings, target, tokenizer, drafter)

    def engine(self, arm: str, adapter: bool = True, **sizes: Any) -> Engine:
        """`arm` is "plain" or a tree's name. `sizes` replace its `budget`, `width` or `block_size`."""
        settings = self.settings
        options: dict[str, Any] = {"cuda_graphs": settings.target.cuda_graphs}
        if arm != "plain":
            options |= {"drafter": self.drafter, "tree": replace(settings.arm_spec(arm), **sizes)}
        if arm == "adaptive":
            head = load_head(settings)
            options["head"] = head if adapter else replace(head, adapter=None)
        return Engine(self.target, self.tokenizer, batch_size=settings.batch_size, **options)


def lazy_models(settings: Settings) -> Callable[[], Models]:
    return cache(lambda: Models.load(settings))


def describe_device(target: Target) -> str:
    if target.device.type == "cuda":
        name = torch.cuda.get_device_name(target.device)
    else:
        threads = torch.get_num_threads()
        name = f"{platform.machine()} CPU, {threads} thread{'s' * (threads > 1)}"
    return f"{name}, {str(target.dtype).removeprefix('torch.')}, {target.kernels.name} kernels"


def check_models(settings: Settings) -> str:
    """Refuse a pair that can't run here, from its configs alone. Returns a line on memory."""
    target = settings.target
    if target.backend == "vllm":
        return check_vllm_models(settings)
    try:
        return check_pair(
            target.checkpoint,
            settings.drafter.checkpoint,
            target.device,
            target.dtype,
            settings.batch_size,
            settings.sampling.max_tokens,
        )
    except TooLarge as error:
        raise TooLarge(f"{error}. {IN_VLLM}. {_nearest(settings)}") from None
    except Misfit as error:
        raise Misfit(f"{error}. {_nearest(settings)}") from None


def _nearest(settings: Settings) -> str:
    """One for the same target if it fits, else the largest that does."""
    target = settings.target
    device = resolve_device(target.device)
    room = memory(device) / resolve_dtype(target.dtype, device).itemsize / 1e9
    fitting = [name for name, size in SIZES.items() if size * HEADROOM < room]
    if not fitting:
        return "No preset fits here; the default pair, with no +experiment, is the smallest"
    same = [name for name in fitting if OmegaConf.load(PRESETS / f"{name}.yaml").target.path == target.path]
    return f"The nearest preset that would run is +experiment={(same or fitting)[0]}"
