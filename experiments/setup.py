"""From a Hydra config to loaded models, engines and token ids. Every study starts here."""

from dataclasses import dataclass
from typing import Any

from omegaconf import DictConfig, OmegaConf

from ddtree.drafters import Drafter, load_drafter
from ddtree.engine import Engine
from ddtree.errors import DDTreeError
from ddtree.hub import CONFIG_FILES, locate, read_json
from ddtree.prompts import check_ids, encode, load_tokenizer
from ddtree.sampling import SamplingParams
from ddtree.target import Target, load_target
from ddtree.target.load import check_architecture

from .data import load_examples


def plain(node: Any) -> Any:
    """A config node as dicts and lists."""
    return OmegaConf.to_container(node, resolve=True) if OmegaConf.is_config(node) else node


def sampling_params(cfg: DictConfig) -> SamplingParams:
    return SamplingParams(**plain(cfg.sampling))


@dataclass(frozen=True)
class Request:
    source: str  # the data set's name
    ids: list[int]


def load_requests(cfg: DictConfig) -> list[Request]:
    """The prompts as token ids, checked against the target before its weights are fetched."""
    examples = load_examples(cfg.data)
    raw = read_json(locate(cfg.target.path, CONFIG_FILES) / "config.json")
    check_architecture(cfg.target.path, raw)
    text, tokenizer, requests = raw.get("text_config") or raw, load_tokenizer(cfg.target.path), []
    for index, example in enumerate(examples):
        try:
            ids = encode(example.prompt, tokenizer, **plain(cfg.data.chat_template_kwargs))
            check_ids(ids, text["vocab_size"], text["max_position_embeddings"])
        except DDTreeError as error:
            raise DDTreeError(f"prompt {index}: {error}") from None
        requests.append(Request(example.source, ids))
    if not requests:
        raise DDTreeError(f"{cfg.data.path} holds no prompts")
    return requests


@dataclass(frozen=True)
class Models:
    """One target and one drafter, shared by every arm of a study."""

    cfg: DictConfig
    target: Target
    tokenizer: Any
    drafter: Drafter | None

    @classmethod
    def load(cls, cfg: DictConfig) -> "Models":
        target = load_target(cfg.target.path, cfg.target.device, cfg.target.dtype, cfg.target.kernels)
        print(f"target:  {cfg.target.path} on {target.device}, {target.dtype}, {target.kernels.name} kernels")
        drafter = None
        if cfg.drafter.path is not None:
            drafter = load_drafter(cfg.drafter.path, target)
            print(f"drafter: {cfg.drafter.path}: {drafter.describe()}")
        return cls(cfg, target, load_tokenizer(cfg.target.path), drafter)

    def engine(self, arm: str, **overrides: Any) -> Engine:
        """`arm` is "plain" or a tree's name. A chain baseline takes the whole block, whatever the budget."""
        cfg = self.cfg
        options = {"batch_size": cfg.batch_size, "cuda_graphs": cfg.target.cuda_graphs}
        if arm != "plain":
            options |= {"drafter": self.drafter, "tree": arm, "block_size": cfg.drafter.block_size}
        if arm == cfg.tree.name:
            options |= {"budget": cfg.tree.budget, "width": plain(cfg.tree.width)}
        elif arm not in ("plain", "chain"):
            options |= {"budget": cfg.tree.budget}
        return Engine(self.target, self.tokenizer, **(options | overrides))
