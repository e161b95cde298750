"""What to serve: the simplest setting that the fastest one doesn't clearly beat."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ddtree.serving.flags import speculative_flag

from .diagnosis import Verdict
from .points import PLAIN, Setting, Shape
from .prices import Load
from .statistics import DRAWS, Z_95, Estimate

SIMPLEST_FIRST = ("plain", "chain", "fixed", "ddtree", "adaptive")  # A user's tree comes last.
ALWAYS_NOISE, NEVER_NOISE = 1.01, 1.10  # ratios of speed, whatever their interval


@dataclass(frozen=True)
class Prediction(Setting):
    """Speeds leave out prefill."""

    accept_length: float
    ms_per_round: float
    tokens_per_s: float
    speed_up: float  # over plain decoding


@dataclass(frozen=True)
class Rival(Prediction):
    gain: Estimate  # the recommended setting's speed over this one's, paired by prompt


@dataclass(frozen=True)
class Recommendation(Prediction):
    concurrency: int
    context: int
    speculative_config: dict[str, Any] | None = None  # None for plain decoding, or with an `obstacle`
    # Results of version 0.1.0 have none of the rest.
    tokens_per_s_interval: Estimate | None = None
    speed_up_interval: Estimate | None = None
    runner_up: Rival | None = None  # the fastest with another tree or budget; it may be faster, within noise
    served_chain: Rival | None = None
    obstacle: str | None = None  # why the vLLM plugin can't run this drafter as it was measured
    python_path: str | None = None  # for a user's tree that isn't installed
    verdict: Verdict | None = None

    @property
    def flag(self) -> str:
        """For a shell, after `vllm serve TARGET`."""
        config = self.speculative_config
        if not self.nodes:
            return "no speculation: leave out --speculative-config"
        if config is None:
            width = json.dumps(self.width, separators=(",", ":"))
            keys = f"tree.name={self.tree} tree.budget={self.nodes} tree.width={width}"
            obstacle = self.obstacle or "the vLLM plugin takes block drafters only"
            return f"{obstacle}; in ddtree, use {keys} drafter.block_size={self.block_size}"
        return speculative_flag(config)


def recommend(
    lengths: Mapping[Setting, np.ndarray], load: Load, ms: Mapping[Shape, Estimate], chain: Setting | None
) -> Recommendation:
    """At one load. `lengths` are [1 + DRAWS], on the same resamples, and `chain` is served today."""
    concurrency, context = load
    timed = {setting: draws for setting, draws in lengths.items() if setting.nodes and setting.shape in ms}
    lengths = {PLAIN: np.ones(1 + DRAWS), **timed}
    rng = np.random.default_rng(0)
    times = {shape: _timing_draws(spread, rng) for shape, spread in ms.items()}
    # [1 + DRAWS] each, resampled over the prompts and over the noise of timing
    speeds = {
        setting: 1000 * concurrency * draws / times[setting.shape] for setting, draws in lengths.items()
    }
    ranked = sorted(speeds, key=lambda setting: -speeds[setting][0])

    def is_as_good(setting: Setting) -> bool:
        lead = Estimate.of(speeds[ranked[0]] / speeds[setting])
        return lead.value < ALWAYS_NOISE or (lead.value < NEVER_NOISE and lead.low <= 1)

    def predicted(setting: Setting) -> dict[str, Any]:
        return vars(setting) | {
            "accept_length": float(lengths[setting][0]),
            "ms_per_round": ms[setting.shape].value,
            "tokens_per_s": float(speeds[setting][0]),
            "speed_up": float(speeds[setting][0] / speeds[PLAIN][0]),
        }

    # Of equally simple ones, the fastest comes first.
    chosen = min(filter(is_as_good, ranked), key=_complexity)
    rivals = [Rival(**predicted(each), gain=Estimate.of(speeds[chosen] / speeds[each])) for each in ranked]
    others = (each for each in rivals if (each.tree, each.nodes) != (chosen.tree, chosen.nodes))
    return Recommendation(
        **predicted(chosen),
        concurrency=concurrency,
        context=context,
        tokens_per_s_interval=Estimate.of(speeds[chosen]),
        speed_up_interval=Estimate.of(speeds[chosen] / speeds[PLAIN]),
        runner_up=next(others, None),
        served_chain=next((each for each in rivals if chain and each.shape == chain.shape), None),
    )


def _timing_draws(ms: Estimate, rng: np.random.Generator) -> np.ndarray:
    """[1 + DRAWS]. The range of five timings is about a 95% interval for their median."""
    normal = np.append(0, rng.standard_normal(DRAWS)) / Z_95
    return ms.value * np.where(normal < 0, ms.value / ms.low, ms.high / ms.value) ** normal


def _complexity(setting: Setting) -> tuple[int, int, bool]:
    tree = SIMPLEST_FIRST.index(setting.tree) if setting.tree in SIMPLEST_FIRST else len(SIMPLEST_FIRST)
    return tree, setting.nodes, setting.width is not None
