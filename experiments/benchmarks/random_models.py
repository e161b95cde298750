"""A target and a block drafter with random weights, for measuring the cost of real shapes."""

from dataclasses import replace
from importlib.resources import files
from typing import Any

import torch
import torch.nn.functional as F
import yaml

from ddtree.builders import Builder, TreeSpec
from ddtree.builders.adaptive import AdaptiveHead
from ddtree.drafters.backbone import Backbone
from ddtree.drafters.block import BlockDrafter
from ddtree.drafters.config import parse_config
from ddtree.errors import DDTreeError
from ddtree.hub import locate
from ddtree.kernels.backend import Kernels
from ddtree.sampling import SamplingParams
from ddtree.target import Target

Shapes = dict[str, Any]  # the keys of two config.json files, under "target" and "drafter"

SAMPLING = {
    "greedy": SamplingParams(temperature=0),
    "qwen": SamplingParams(temperature=0.6, top_p=0.95, top_k=20),
}


def real_shapes(name: str) -> Shapes:
    """One of the models that the preset gpu_bench lists."""
    preset = files("ddtree") / "conf" / "experiment" / "gpu_bench.yaml"
    models = yaml.safe_load(preset.read_text())["bench"]["models"]
    if name not in models:
        raise DDTreeError(f"unknown model {name!r}; choose from {', '.join(models)}")
    return dict(models[name])


def random_modules(shapes: Shapes, device: torch.device, dtype: torch.dtype) -> tuple[Any, Backbone]:
    """The target as a transformers model, and the drafter's backbone."""
    from transformers import AutoConfig, AutoModelForCausalLM  # slow to import

    config = AutoConfig.for_model(**shapes["target"])
    shared = {"hidden_size": config.hidden_size, "vocab_size": config.vocab_size, "mask_token_id": 0}
    draft_config = parse_config(shared | shapes["drafter"], {}, config.num_hidden_layers)
    torch.manual_seed(0)
    with device:
        backbone = Backbone(draft_config).to(dtype).requires_grad_(False)
        return AutoModelForCausalLM.from_config(config, dtype=dtype), backbone


def random_pair(
    shapes: Shapes, kernels: Kernels, device: torch.device, dtype: torch.dtype
) -> tuple[Target, BlockDrafter]:
    model, backbone = random_modules(shapes, device, dtype)
    target = Target(model, kernels)
    return target, BlockDrafter(backbone, target.embed, target.lm_head, kernels)


def builders_to_compare(target: Target, drafter: BlockDrafter, budget: int) -> dict[str, Builder | None]:
    """None is plain decoding. `adaptive` gets the shipped head, since a fitted one costs more than none."""
    head = AdaptiveHead.load(locate("shipped:smollm2-135m-dflash") / "adaptive.head")
    if head.sources.vocab_size > target.vocab_size:  # Its table would offer tokens that the target lacks.
        head = replace(head, sources=replace(head.sources, table=None))
    if head.adapter:  # The tokens that it doesn't know share a vector.
        head.adapter.row = F.pad(head.adapter.row, (0, target.vocab_size - head.sources.vocab_size))
    head = replace(head, sources=replace(head.sources, vocab_size=target.vocab_size)).to(target.device)
    depth = drafter.depth(drafter.block_size)
    trees = {tree: TreeSpec(tree, budget).builder(depth, head) for tree in ("chain", "ddtree", "adaptive")}
    return {"plain": None, **trees}
