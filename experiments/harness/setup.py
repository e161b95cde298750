"""From a Hydra config to loaded models, engines and token ids. Every study starts here."""

import platform
from collections.abc import Callable
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import torch
from omegaconf import DictConfig, OmegaConf

from ddtree.builders.adaptive import Head, find_head, head_file
from ddtree.drafters import Drafter, load_drafter
from ddtree.engine import Engine, check_sizes
from ddtree.errors import DDTreeError
from ddtree.experiments.data import load_examples
from ddtree.files import sha256_of
from ddtree.hub import CONFIG_FILES, check_weights, fingerprint, locate, read_json, revision
from ddtree.prompts import load_tokenizer
from ddtree.sampling import SamplingParams
from ddtree.target import Target, load_target

from .presets import check_models
from .store import open_run
from .turns import Encoder, Request, with_later_turns


def plain(node: Any) -> Any:
    """A config node as dicts and lists."""
    return OmegaConf.to_container(node, resolve=True) if OmegaConf.is_config(node) else node


def sampling_params(cfg: DictConfig) -> SamplingParams:
    if unknown := sorted(set(cfg.sampling) - {field.name for field in fields(SamplingParams)}):
        raise DDTreeError(f"unknown key 'sampling.{unknown[0]}'; --cfg job lists the keys")
    return SamplingParams(**plain(cfg.sampling))


def revisions(cfg: DictConfig, with_head: bool = True) -> dict[str, str]:
    """Which version of each checkpoint is in use. A missing or truncated one is refused here."""
    found = {}
    for role in ("target", "drafter"):
        if cfg[role].path not in (None, "ngram"):
            check_weights(locate(cfg[role].path, CONFIG_FILES))
            found[role] = revision(cfg[role].path)
    if with_head and (file := head_file(cfg.drafter.path, cfg.drafter.head)):
        found["head"] = fingerprint(file)
    return found


def start_run(cfg: DictConfig, folder: Path, models: Callable[[], "Models"]) -> list[Request]:
    """Check the input, start or resume the run in `folder`, and return a request per row and turn.

    `models` is called only if an earlier turn has to be answered.
    """
    params = sampling_params(cfg)
    check_sizes(batch_size=cfg.batch_size, block_size=cfg.drafter.block_size)
    examples = load_examples(cfg.data)
    encoder = Encoder.load(cfg)
    first = [encoder.request(example) for example in examples]
    content = [(request.ids, example.later_turns) for request, example in zip(first, examples, strict=True)]
    open_run(folder, {**plain(cfg), "prompts": sha256_of(content)}, revisions(cfg))
    return with_later_turns(
        examples, first, encoder, lambda: models().engine("plain"), params, folder / "turns"
    )


def load_requests(cfg: DictConfig) -> list[Request]:
    """The first turn of each row as token ids, for work that has no run folder."""
    examples = load_examples(cfg.data)
    encoder = Encoder.load(cfg)
    return [encoder.request(example) for example in examples]


def load_head(cfg: DictConfig) -> Head:
    """The adaptive tree's head. It loads no model."""
    raw = read_json(locate(cfg.target.path, CONFIG_FILES) / "config.json")
    return find_head(cfg.drafter.path, cfg.drafter.head, (raw.get("text_config") or raw)["vocab_size"])


@dataclass(frozen=True)
class Models:
    """One target and one drafter, shared by every arm of a study."""

    cfg: DictConfig
    target: Target
    tokenizer: Any
    drafter: Drafter | None

    @classmethod
    def load(cls, cfg: DictConfig) -> "Models":
        print(f"memory:  {check_models(cfg, cfg.drafter.path)}")
        target = load_target(cfg.target.path, cfg.target.device, cfg.target.dtype, cfg.target.kernels)
        print(f"target:  {cfg.target.path} on {target.device}, {target.dtype}, {target.kernels.name} kernels")
        drafter = None
        if cfg.drafter.path is not None:
            drafter = load_drafter(
                cfg.drafter.path, target, cfg.drafter.block_size, cfg.drafter.min_confidence
            )
            print(f"drafter: {cfg.drafter.path}: {drafter.describe()}")
        return cls(cfg, target, load_tokenizer(cfg.target.path), drafter)

    def engine(self, arm: str, **overrides: Any) -> Engine:
        """`arm` is "plain" or a tree's name. A chain baseline takes the whole block, whatever the budget."""
        cfg = self.cfg
        options = {"batch_size": cfg.batch_size, "cuda_graphs": cfg.target.cuda_graphs}
        if arm != "plain":
            options |= {"drafter": self.drafter, "tree": arm, "block_size": cfg.drafter.block_size}
        if overrides.get("tree", arm) == "adaptive":
            options["head"] = load_head(cfg)
        if arm == cfg.tree.name:
            options |= {"budget": cfg.tree.budget, "width": plain(cfg.tree.width)}
        elif arm not in ("plain", "chain"):
            options |= {"budget": cfg.tree.budget}
        return Engine(self.target, self.tokenizer, **(options | overrides))


def describe_device(target: Target) -> str:
    if target.device.type == "cuda":
        name = torch.cuda.get_device_name(target.device)
    else:
        name = (
            f"{platform.machine()} CPU, {torch.get_num_threads()} thread{'s' * (torch.get_num_threads() > 1)}"
        )
    return f"{name}, {str(target.dtype).removeprefix('torch.')}, {target.kernels.name} kernels"
