"""What to serve: the simplest setting that the fastest one doesn't clearly beat."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ddtree.serving.flags import speculative_config, speculative_flag

from .diagnosis import Verdict
from .speeds import PLAIN, Cost, Load, PointResult, Prediction, Setting, loads, predict
from .statistics import DRAWS, Z_95, Estimate

SIMPLEST_FIRST = ("plain", "chain", "fixed", "ddtree", "adaptive")  # A user's tree comes last.
ALWAYS_NOISE, NEVER_NOISE = 1.01, 1.10  # ratios of speed, whatever their interval


@dataclass(frozen=True)
class Deployment:
    """How a server in any folder finds what was measured."""

    drafter: str  # a hub id, "shipped:NAME" or a folder
    revision: str | None = None
    head: str | None = None  # a file or "unfitted", if the sweep named one
    shortlist: str | bool | None = None  # a file if one was named, or False for none
    python_paths: dict[str, str] = field(default_factory=dict)  # for users' trees that aren't installed
    options: dict[str, dict[str, Any]] = field(default_factory=dict)  # by tree
    obstacle: str | None = None  # why the vLLM plugin can't run this drafter as it was measured

    def speculative_config(self, setting: Setting) -> dict[str, Any] | None:
        if self.obstacle or not setting.nodes:
            return None
        config = speculative_config(
            self.drafter,
            self.revision,
            setting.nodes,
            tree=setting.tree,
            size="fixed",
            width=setting.width,
            block_size=setting.block_size,
            shortlist=self.shortlist,
            head=self.head,
            options=self.options.get(setting.tree) or None,
        )
        if self.drafter.startswith("shipped:"):
            config["model"] = self.drafter  # Results outlive this installation's path.
        return config


@dataclass(frozen=True)
class Rival(Prediction):
    gain: Estimate  # the recommended setting's speed over this one's, paired by prompt


@dataclass(frozen=True)
class Recommendation(Prediction):
    concurrency: int
    context: int
    speculative_config: dict[str, Any] | None  # None for plain decoding, or where there is an `obstacle`
    # Results of version 0.1.0 have none of the rest.
    tokens_per_s_interval: Estimate | None = None
    speed_up_interval: Estimate | None = None
    runner_up: Rival | None = None  # the fastest with another tree or budget; it may be faster, within noise
    served_chain: Rival | None = None
    obstacle: str | None = None
    python_path: str | None = None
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


class _Speeds:
    """Speeds at one load, resampled over the prompts and over the noise of timing."""

    def __init__(
        self, points: Sequence[PointResult], draws: np.ndarray, costs: Sequence[Cost], load: Load
    ) -> None:
        self._concurrency, _ = load
        self._accept_lengths = {point.label: own for point, own in zip(points, draws.T, strict=True)}
        self._accept_lengths[PLAIN.label] = np.ones(1 + DRAWS)
        rng = np.random.default_rng(0)
        self._ms = {cost.shape: _timing_draws(cost.ms, rng) for cost in costs if cost.load == load}

    def tokens_per_s(self, setting: Setting) -> np.ndarray:
        """[1 + DRAWS]"""
        return 1000 * self._concurrency * self._accept_lengths[setting.label] / self._ms[setting.shape]

    def gain(self, setting: Setting, over: Setting) -> Estimate:
        return Estimate.of(self.tokens_per_s(setting) / self.tokens_per_s(over))

    def is_noise(self, faster: Prediction, slower: Prediction) -> bool:
        ratio = faster.tokens_per_s / slower.tokens_per_s
        return ratio < ALWAYS_NOISE or (ratio < NEVER_NOISE and self.gain(faster, slower).low <= 1)


def _timing_draws(ms: Estimate, rng: np.random.Generator) -> np.ndarray:
    """[1 + DRAWS]. The range of five timings is about a 95% interval for their median."""
    normal = np.append(0, rng.standard_normal(DRAWS)) / Z_95
    return ms.value * np.where(normal < 0, ms.value / ms.low, ms.high / ms.value) ** normal


def _complexity(setting: Prediction) -> tuple[int, int, bool, float]:
    tree = SIMPLEST_FIRST.index(setting.tree) if setting.tree in SIMPLEST_FIRST else len(SIMPLEST_FIRST)
    return tree, setting.nodes, setting.width is not None, -setting.tokens_per_s


def recommend(
    points: Sequence[PointResult],
    draws: np.ndarray,
    costs: Sequence[Cost],
    deployment: Deployment,
    served_chain: Setting | None,
) -> list[Recommendation]:
    """One for each load. `draws` [1 + DRAWS, points] are accept lengths on the same resamples of prompts."""
    return [
        _recommend(
            predict(points, costs, load), _Speeds(points, draws, costs, load), load, deployment, served_chain
        )
        for load in loads(costs)
    ]


def _recommend(
    ranked: Sequence[Prediction], speeds: _Speeds, load: Load, deployment: Deployment, chain: Setting | None
) -> Recommendation:
    chosen = min((row for row in ranked if speeds.is_noise(ranked[0], row)), key=_complexity)
    others = [row for row in ranked if (row.tree, row.nodes) != (chosen.tree, chosen.nodes)]
    served = [row for row in ranked if chain and row.shape == chain.shape]

    def rival(rows: Sequence[Prediction]) -> Rival | None:
        return Rival(**vars(rows[0]), gain=speeds.gain(chosen, rows[0])) if rows else None

    concurrency, context = load
    return Recommendation(
        **vars(chosen),
        concurrency=concurrency,
        context=context,
        speculative_config=deployment.speculative_config(chosen),
        tokens_per_s_interval=Estimate.of(speeds.tokens_per_s(chosen)),
        speed_up_interval=speeds.gain(chosen, PLAIN),
        runner_up=rival(others),
        served_chain=rival(served),
        obstacle=deployment.obstacle,
        python_path=deployment.python_paths.get(chosen.tree),
    )
