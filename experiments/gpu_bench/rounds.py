"""Whole rounds of one model with random weights."""

from collections.abc import Iterator
from typing import Any

import torch

from ddtree.analysis.statistics import spread
from ddtree.builders import make_builder
from ddtree.builders.adaptive import AdaptiveHead
from ddtree.drafters.backbone import Backbone
from ddtree.drafters.block import BlockDrafter
from ddtree.drafters.config import parse_config
from ddtree.engine import Engine
from ddtree.engine.cost import round_seconds
from ddtree.kernels.backend import load_kernels
from ddtree.sampling import SamplingParams
from ddtree.target import Target

from .settings import BenchSection

SPARE_BYTES = 3 << 30  # caches, activations and graphs


def rounds(
    name: str, bench: BenchSection, device: torch.device, dtype: torch.dtype
) -> Iterator[dict[str, Any]]:
    spec = bench.models[name] or {}
    model, backbone = _random_pair(spec, torch.device("meta"), dtype)
    needed = sum(p.nbytes for part in (model, backbone) for p in part.parameters()) + SPARE_BYTES
    if device.type == "cuda" and needed > (free := torch.cuda.mem_get_info(device)[0]):
        yield {"model": name, "skipped": f"needs {needed >> 30} GiB, and {free >> 30} are free"}
        return
    model, backbone = _random_pair(spec, device, dtype)
    target = Target(model, load_kernels(bench.kernels, device, dtype))
    drafter = BlockDrafter(backbone, target.embed, target.head, target.kernels)

    depth, head = drafter.depth(drafter.block_size), AdaptiveHead.unfitted(target.vocab_size)
    builders = {
        tree: make_builder(tree, depth, bench.nodes - 1, None, head)
        for tree in ("chain", "ddtree", "adaptive")
    }
    seconds = round_seconds(
        target, drafter, [None, *builders.values()], 1, bench.round_context, repeats=bench.repeats
    )
    ms = {
        arm: spread([1000 * t for t in runs]) for arm, runs in zip(["plain", *builders], seconds, strict=True)
    }
    rate, peak = _bytes_per_token(model) / ms["plain"]["value"] / 1e6, _peak_gb_per_s(device)
    row = {f"{arm}, ms": found for arm, found in ms.items()}
    ratios = {f"{tree} / chain": ms[tree]["value"] / ms["chain"]["value"] for tree in ("ddtree", "adaptive")}
    yield {
        "model": name,
        **row,
        **ratios,
        "plain GB/s": rate,
        "share of peak bandwidth": peak and rate / peak,
    }

    if device.type == "cuda":
        params, prompt = SamplingParams(max_tokens=12, temperature=0, ignore_eos=True), list(range(10, 50))
        eager, graph = (
            Engine(target, None, drafter, "ddtree", bench.nodes - 1, cuda_graphs=on).generate(
                [prompt], params
            )[0]
            for on in (False, True)
        )
        gap = max(abs(a - b) for a, b in zip(eager.logprobs, graph.logprobs, strict=True))
        # A graph splits attention by the cache's size, not the context's, so rounding may differ.
        yield {
            "model": name,
            "graph gives eager's tokens": eager.token_ids == graph.token_ids,
            "logprob gap": gap,
        }


def _random_pair(spec: dict[str, Any], device: torch.device, dtype: torch.dtype) -> tuple[Any, Backbone]:
    from transformers import AutoConfig, AutoModelForCausalLM  # slow to import

    config = AutoConfig.for_model(**spec["target"])
    sizes = {"hidden_size": config.hidden_size, "vocab_size": config.vocab_size, "mask_token_id": 0}
    torch.manual_seed(0)
    with device:
        backbone = Backbone(parse_config(sizes | spec["drafter"], {}, config.num_hidden_layers)).to(dtype)
        return AutoModelForCausalLM.from_config(config, dtype=dtype), backbone.requires_grad_(False)


def _bytes_per_token(model: Any) -> float:
    """The weights that one plain step reads: no embedding, and only the chosen experts."""
    config = model.config
    chosen = getattr(config, "num_experts_per_tok", 1) / getattr(config, "num_experts", 1)
    return sum(
        p.nbytes * (chosen if ".experts." in name else 1)
        for name, p in model.named_parameters(remove_duplicate=False)
        if "embed_tokens" not in name
    )


def _peak_gb_per_s(device: torch.device) -> float | None:
    facts = torch.cuda.get_device_properties(device) if device.type == "cuda" else None
    kilohertz, bits = getattr(facts, "memory_clock_rate", 0), getattr(facts, "memory_bus_width", 0)
    return 2 * kilohertz * bits / 8e6 or None
