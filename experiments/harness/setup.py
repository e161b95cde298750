"""From a run's settings to loaded models, engines and token ids. Every study starts here."""

import platform
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from omegaconf import OmegaConf

from ddtree.builders.adaptive import AdaptiveHead, find_head, head_file
from ddtree.drafters import Drafter, load_drafter
from ddtree.engine import Engine
from ddtree.experiments.data import load_examples
from ddtree.files import sha256_of
from ddtree.hub import CONFIG_FILES, check_weights, fingerprint, locate, read_json, revision
from ddtree.prompts import load_tokenizer
from ddtree.target import Target, load_target

from .presets import check_models
from .settings import Settings
from .store import NO_HEAD, open_run
from .turns import Encoder, Request, with_later_turns


def revisions(settings: Settings, with_head: bool = True) -> dict[str, str]:
    """Which version of each checkpoint is in use. A missing or truncated one is refused here."""
    found = {}
    for role, name in (("target", settings.target.checkpoint), ("drafter", settings.drafter.checkpoint)):
        if name is not None and name != "ngram":
            check_weights(locate(name, CONFIG_FILES))
            found[role] = revision(name)
    # The main job reads the head only for an adaptive arm.
    if with_head and (settings.study != "compare" or "adaptive" in (settings.tree.name, *settings.baselines)):
        file = head_file(settings.drafter.checkpoint, settings.drafter.head)
        found["head"] = fingerprint(file) if file else NO_HEAD
    return found


def start_run(settings: Settings, folder: Path, models: Callable[[], "Models"]) -> list[Request]:
    """Check the input, start or resume the run in `folder`, and return a request per row and turn.

    `models` is called only if an earlier turn has to be answered.
    """
    examples = load_examples(settings.data)
    encoder = load_encoder(settings)
    first = [encoder.request(example) for example in examples]
    content = [(request.ids, example.later_turns) for request, example in zip(first, examples, strict=True)]
    open_run(folder, settings, revisions(settings), prompts=sha256_of(content))
    return with_later_turns(
        examples, first, encoder, lambda: models().engine("plain"), settings.sampling, folder / "turns"
    )


def load_encoder(settings: Settings) -> Encoder:
    config = {"target": {"path": settings.target.checkpoint}, "data": settings.data.model_dump()}
    return Encoder.load(OmegaConf.create(config))


def load_requests(settings: Settings) -> list[Request]:
    """The first turn of each row as token ids, for work that has no run folder."""
    examples = load_examples(settings.data)
    encoder = load_encoder(settings)
    return [encoder.request(example) for example in examples]


def load_head(settings: Settings) -> AdaptiveHead:
    """The adaptive tree's head. It loads no model."""
    raw = read_json(locate(settings.target.checkpoint, CONFIG_FILES) / "config.json")
    return find_head(
        settings.drafter.checkpoint, settings.drafter.head, (raw.get("text_config") or raw)["vocab_size"]
    )


@dataclass(frozen=True)
class Models:
    """One target and one drafter, shared by every arm of a study."""

    settings: Settings
    target: Target
    tokenizer: Any
    drafter: Drafter | None

    @classmethod
    def load(cls, settings: Settings) -> "Models":
        print(f"memory:  {check_models(settings, settings.drafter.checkpoint)}")
        wanted = settings.target
        target = load_target(wanted.checkpoint, wanted.device, wanted.dtype, wanted.kernels)
        print(f"target:  {wanted.path} on {target.device}, {target.dtype}, {target.kernels.name} kernels")
        drafter = None
        if settings.drafter.checkpoint is not None:
            drafter = load_drafter(
                settings.drafter.checkpoint,
                target,
                settings.drafter.block_size,
                settings.drafter.min_confidence,
            )
            print(f"drafter: {settings.drafter.path}: {drafter.describe()}")
        return cls(settings, target, load_tokenizer(settings.target.checkpoint), drafter)

    def engine(self, arm: str, **overrides: Any) -> Engine:
        """`arm` is "plain" or a tree's name. A chain baseline takes the whole block, whatever the budget."""
        settings = self.settings
        options: dict[str, Any] = {
            "batch_size": settings.batch_size,
            "cuda_graphs": settings.target.cuda_graphs,
        }
        if arm != "plain":
            options |= {"drafter": self.drafter, "tree": arm, "block_size": settings.drafter.block_size}
        if overrides.get("tree", arm) == "adaptive":
            options["head"] = load_head(settings)
        if arm == settings.tree.name:
            options |= {"budget": settings.tree.budget, "width": settings.tree.width}
        elif arm not in ("plain", "chain"):
            options |= {"budget": settings.tree.budget}
        return Engine(self.target, self.tokenizer, **(options | overrides))


def describe_device(target: Target) -> str:
    if target.device.type == "cuda":
        name = torch.cuda.get_device_name(target.device)
    else:
        name = (
            f"{platform.machine()} CPU, {torch.get_num_threads()} thread{'s' * (torch.get_num_threads() > 1)}"
        )
    return f"{name}, {str(target.dtype).removeprefix('torch.')}, {target.kernels.name} kernels"
