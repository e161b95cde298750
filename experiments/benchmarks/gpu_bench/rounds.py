"""Whole rounds and prefill of one model with random weights."""

import random
import timeit
from collections.abc import Iterator
from functools import partial
from itertools import product
from typing import Any

import torch

from ddtree.analysis.statistics import spread
from ddtree.drafters.block import BlockDrafter
from ddtree.engine import Engine
from ddtree.engine.timing import round_seconds
from ddtree.kernels.backend import load_kernels
from ddtree.sampling import SamplingParams
from ddtree.space import size_text, weight_bytes
from ddtree.target import Target

from ..random_models import SAMPLING, builders_to_compare, random_modules, random_pair
from .part import BenchSection, Row, first_line

SPARE_BYTES = 3 << 30  # one request's caches, activations and graphs
PREFILL_REPEATS = 3


def rounds(name: str, bench: BenchSection, device: torch.device, dtype: torch.dtype) -> Iterator[Row]:
    shapes = bench.models[name] or {}
    model, backbone = random_modules(shapes, torch.device("meta"), dtype)
    needed = weight_bytes(dtype, model, backbone) + SPARE_BYTES
    if device.type == "cuda" and needed > (free := torch.cuda.mem_get_info(device)[0]):
        yield {"skipped": f"needs {size_text(needed)}, and {size_text(free)} are free"}
        return
    target, drafter = random_pair(shapes, load_kernels(bench.kernels, device, dtype), device, dtype)

    yield _prefill(target, drafter, bench)
    if device.type == "cuda":
        yield _graph_against_eager(target, drafter, bench)
    for requests, sampling in product(bench.batches, SAMPLING):
        row: Row = {"requests": requests, "sampling": sampling}
        try:
            row |= _round_times(target, drafter, bench, requests, SAMPLING[sampling])
        except torch.OutOfMemoryError as error:
            yield row | {"skipped": first_line(error)}
            continue
        if requests == 1:
            rate = _bytes_per_token(model) / row["plain, ms"]["value"] / 1e6
            peak = _peak_gb_per_s(device)
            row |= {"plain GB/s": rate, "share of peak bandwidth": peak and rate / peak}
        yield row


def _round_times(
    target: Target, drafter: BlockDrafter, bench: BenchSection, requests: int, params: SamplingParams
) -> Row:
    builders = builders_to_compare(target, drafter, bench.nodes - 1)
    timed = partial(round_seconds, target, drafter, params=params, repeats=bench.repeats)
    seconds = zip(builders, timed([*builders.values()], requests, bench.round_context), strict=True)
    row: Row = {f"{arm}, ms": spread([1000 * run for run in runs]) for arm, runs in seconds}
    for tree in ("ddtree", "adaptive"):
        row[f"{tree} / chain"] = row[f"{tree}, ms"]["value"] / row["chain, ms"]["value"]
    return row


def _prefill(target: Target, drafter: BlockDrafter, bench: BenchSection) -> Row:
    """The time to the first token, so it includes the drafter's share and one round."""
    engine = Engine(target, None, drafter, "ddtree", bench.nodes - 1)
    prompt = random.Random(0).choices(range(target.vocab_size), k=bench.prefill_tokens)
    generate = partial(engine.generate, [prompt], SamplingParams(max_tokens=1, temperature=0))
    seconds = timeit.repeat(generate, number=1, repeat=1 + min(bench.repeats, PREFILL_REPEATS))
    return {"prefill, tokens/s": spread([len(prompt) / run for run in seconds[1:]])}  # The first compiles.


def _graph_against_eager(target: Target, drafter: BlockDrafter, bench: BenchSection) -> Row:
    """A graph splits attention by the cache's size, not the context's, so rounding may differ."""
    params = SamplingParams(max_tokens=12, temperature=0, ignore_eos=True)
    outputs = []
    for cuda_graphs in (False, True):
        engine = Engine(target, None, drafter, "ddtree", bench.nodes - 1, cuda_graphs=cuda_graphs)
        outputs += engine.generate([list(range(10, 50))], params)
    eager, graph = outputs
    return {
        "graph gives eager's tokens": eager.token_ids == graph.token_ids,
        "logprob gap": max(abs(a - b) for a, b in zip(eager.logprobs, graph.logprobs, strict=True)),
    }


def _bytes_per_token(model: Any) -> float:
    """The weights that one plain step reads: no embedding, and only the chosen experts."""
    config = model.config
    chosen = getattr(config, "num_experts_per_tok", 1) / getattr(config, "num_experts", 1)
    return sum(
        weight.nbytes * (chosen if ".experts." in name else 1)
        for name, weight in model.named_parameters(remove_duplicate=False)
        if "embed_tokens" not in name
    )


def _peak_gb_per_s(device: torch.device) -> float | None:
    facts = torch.cuda.get_device_properties(device) if device.type == "cuda" else None
    kilohertz = getattr(facts, "memory_clock_rate", 0)
    bits = getattr(facts, "memory_bus_width", 0)
    return 2 * kilohertz * bits / 8e6 or None
