"""From a run's settings to loaded models, engines and token ids. Every study starts here."""

import inspect
import platform
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ddtree.analysis.recordings.backend import Backend, EngineBackend
from ddtree.builders import TREES, TreeSpec
from ddtree.builders.adaptive import AdaptiveHead, find_head, head_file
from ddtree.drafters import Drafter, load_drafter
from ddtree.engine import Engine
from ddtree.experiments.data import Request
from ddtree.hub import CONFIG_FILES, check_weights, fingerprint, locate, read_json, revision
from ddtree.prompts import load_tokenizer
from ddtree.target import Target, load_target

from .presets import check_models
from .settings import Settings
from .store import NO_HEAD, RUN_FILE, open_run
from .turns import Workload
from .vllm_backend import VllmBackend


def revisions(settings: Settings, with_head: bool = True) -> dict[str, str]:
    """Which version of each checkpoint is in use. A missing or truncated one is refused here."""
    found = {}
    for role, name in (("target", settings.target.checkpoint), ("drafter", settings.drafter.checkpoint)):
        if name is not None and name != "ngram":
            check_weights(locate(name, CONFIG_FILES))
            found[role] = revision(name)
    if settings.drafter.shortlist:
        found["shortlist"] = fingerprint(Path(settings.drafter.shortlist).expanduser())
    # The main job reads the head only for an adaptive arm.
    if with_head and (settings.study != "compare" or "adaptive" in (settings.tree.name, *settings.baselines)):
        file = head_file(settings.drafter.checkpoint, settings.drafter.head)
        found["head"] = fingerprint(file) if file else NO_HEAD
    return found | _builder_sources(settings)


def _builder_sources(settings: Settings) -> dict[str, str]:
    """A researcher edits a builder between runs, and its earlier rounds must not pass for the new one's."""
    swept = getattr(getattr(settings, "sweep", None), "trees", ())
    found = {}
    for name in (settings.tree.name, *settings.baselines, *swept):
        if name != "plain" and name not in TREES:
            module = inspect.getmodule(TreeSpec(name).factory())
            if file := getattr(module, "__file__", None):
                found[f"tree {name}"] = fingerprint(Path(file))
    return found


def start_run(
    settings: Settings, folder: Path, models: Callable[[], "Models"], needs_models: bool = True
) -> list[Request]:
    """Check the input, start or resume the run in `folder`, and return a request per row and turn.

    `models` is called only if an earlier turn has to be answered. Work that may need no model, such as
    replaying recordings from a larger machine, passes `needs_models=False`.
    """
    if needs_models and not (folder / RUN_FILE).exists():
        check_models(settings)  # This takes a moment, and fetching data sets can take minutes.
    workload = Workload.read(settings.target.checkpoint, settings.data)
    open_run(folder, settings, revisions(settings), prompts=workload.digest)
    return workload.with_later_turns(
        lambda: backend_of(settings, models), settings.sampling, folder / "turns"
    )


def backend_of(settings: Settings, models: Callable[[], "Models"]) -> Backend:
    """What records. `models` is called only for the standalone engine."""
    if settings.target.backend == "vllm":
        return VllmBackend(settings)
    loaded = models()
    batch_size = settings.recordings.batch_size
    return EngineBackend(
        loaded.target, loaded.drafter, loaded.tokenizer, batch_size, settings.target.cuda_graphs
    )


def vocab_size(settings: Settings) -> int:
    config = read_json(locate(settings.target.checkpoint, CONFIG_FILES) / "config.json")
    return int((config.get("text_config") or config)["vocab_size"])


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
            spec = settings.arm_spec(arm)
            options |= {"drafter": self.drafter, "tree": arm, "block_size": spec.block_size}
            options |= {"budget": spec.budget, "width": spec.width}
        if overrides.get("tree", arm) == "adaptive":
            options["head"] = load_head(settings)
        return Engine(self.target, self.tokenizer, **(options | overrides))


def describe_device(target: Target) -> str:
    if target.device.type == "cuda":
        name = torch.cuda.get_device_name(target.device)
    else:
        threads = torch.get_num_threads()
        name = f"{platform.machine()} CPU, {threads} thread{'s' * (threads > 1)}"
    return f"{name}, {str(target.dtype).removeprefix('torch.')}, {target.kernels.name} kernels"
