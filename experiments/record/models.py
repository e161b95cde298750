"""From a run's settings to loaded models, engines and the back end that records."""

import platform
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import torch

from ddtree.builders.adaptive import AdaptiveHead, find_head
from ddtree.drafters import Drafter, load_drafter
from ddtree.engine import Engine
from ddtree.experiments.harness.settings import Settings
from ddtree.prompts import load_tokenizer
from ddtree.target import Target, load_target

from .backend import Backend, EngineBackend, text_config
from .presets import check_models
from .vllm_backend import VllmBackend

SIZES = ("budget", "width", "block_size")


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

    def engine(self, arm: str, **overrides: Any) -> Engine:
        """`arm` is "plain" or a tree's name."""
        settings = self.settings
        options: dict[str, Any] = {
            "batch_size": settings.batch_size,
            "cuda_graphs": settings.target.cuda_graphs,
        }
        if arm != "plain":
            sizes = {name: overrides.pop(name) for name in SIZES if name in overrides}
            options |= {"drafter": self.drafter, "tree": replace(settings.arm_spec(arm), **sizes)}
        if arm == "adaptive":
            options["head"] = load_head(settings)
        return Engine(self.target, self.tokenizer, **(options | overrides))


def lazy_models(settings: Settings) -> Callable[[], Models]:
    return cache(lambda: Models.load(settings))


def describe_device(target: Target) -> str:
    if target.device.type == "cuda":
        name = torch.cuda.get_device_name(target.device)
    else:
        threads = torch.get_num_threads()
        name = f"{platform.machine()} CPU, {threads} thread{'s' * (threads > 1)}"
    return f"{name}, {str(target.dtype).removeprefix('torch.')}, {target.kernels.name} kernels"
