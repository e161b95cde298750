"""The keys of training. The defaults made the shipped drafter."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeInt, ValidationInfo, field_validator, model_validator

from ddtree.drafters.config import DraftConfig
from ddtree.drafters.keys import MARKOV_KINDS
from ddtree.experiments.harness.schema import Count, OneOrMore, Section
from ddtree.experiments.harness.settings import Settings
from ddtree.experiments.record.mix import PromptMix
from ddtree.target import Target
from ddtree.training.drafter.loop import Schedule
from ddtree.training.drafter.loss import Weighting

Auto = Literal["auto"]

# What `auto` stands for. Where it stays, the value follows from the drafter and the texts once they are read.
LONG_PROMPTS = {"max_prompt_tokens": 32768, "context_tokens": 4096}
GIVEN_ANSWERS = LONG_PROMPTS | {"max_tokens": 2048}
FINE_TUNING = LONG_PROMPTS | {
    "learning_rate": 0.003,
    "weighting": "reach",
    "held_out": "auto",
    "steps": "auto",
    "block_mix": "auto",
    "shortlist": "auto",
}
AUTO_KEYS = {*GIVEN_ANSWERS, *FINE_TUNING}
SHORT_BLOCKS = (4, 6, 4, 8, 4, 6, 3)  # rows
PASSES = 12  # With `steps: auto`, training has this many rows for each token of the answers.
FEWEST_STEPS = 50
MOST_STEPS = 4000


class ModelSection(Section):
    layers: Count
    heads: Count
    kv_heads: Count
    head_dim: Count
    mlp_size: Count
    window: NonNegativeInt | None
    block_size: Count
    rope_theta: float = Field(gt=0)
    taps: list[int] = Field(min_length=1)
    mask_token_id: NonNegativeInt

    def config_for(self, target: Target) -> DraftConfig:
        return DraftConfig(
            hidden_size=target.hidden_size,
            mlp_size=self.mlp_size,
            heads=self.heads,
            kv_heads=self.kv_heads,
            head_dim=self.head_dim,
            vocab_size=target.vocab_size,
            taps=tuple(self.taps),
            mask_id=self.mask_token_id,
            block_size=self.block_size,
            windows=(self.window or 0,) * self.layers,
            causal=(bool(self.window),) * self.layers,
            rope_theta=self.rope_theta,
            embedding_scale=float(getattr(target.embed, "embed_scale", 1)),
        )


class TrainSection(PromptMix):
    """A key that may be `auto` has here what that stands for with a new drafter."""

    recording: str | None = None
    max_prompt_tokens: Count = 192
    max_tokens: Count = 256
    context_tokens: Count | None = None
    held_out: NonNegativeInt | Auto = 0
    test_sources: OneOrMore[str] = Field(default=[])
    test_prompts: Count = 64
    generation_batch: Count
    init: str | None = None
    markov_head: str | None = None
    markov_rank: Count | None = None
    model: ModelSection
    steps: NonNegativeInt | Auto = 800
    answers_per_step: Count
    rows_per_answer: Count
    block_mix: Annotated[list[Count], Field(min_length=1)] | Auto = Field(default=[4, 6, 4, 8, 4, 6, 3, 16])
    weighting: Weighting = "decay"
    learning_rate: float = Field(default=0.012, ge=0)
    weight_decay: float = Field(ge=0)
    shortlist: NonNegativeInt | Auto | None = 12288
    save_every: Count

    @field_validator("markov_head")
    @classmethod
    def _check_markov_head(cls, kind: str | None) -> str | None:
        if kind not in (None, *MARKOV_KINDS):
            raise ValueError(f"must be null or one of {', '.join(MARKOV_KINDS)}")
        return kind

    @model_validator(mode="after")
    def _check_markov_rank(self) -> "TrainSection":
        if self.markov_rank and not self.markov_head:
            raise ValueError("train.markov_rank needs train.markov_head")
        return self

    @model_validator(mode="after")
    def _check_recording(self) -> "TrainSection":
        if self.recording is not None and self.sources:
            raise ValueError("train.recording takes the place of train.sources; give one or the other")
        return self

    def schedule(self, config: DraftConfig, answer_tokens: int) -> Schedule:
        """For this drafter and this many tokens to learn from, which settle the last `auto`s."""
        mix, steps = self.block_mix, self.steps
        if mix == "auto":  # A short block is the start of a whole one only if no layer looks ahead.
            mix = [*SHORT_BLOCKS, config.block_size] if all(config.causal) else [config.block_size]
        if steps == "auto":
            steps = math.ceil(PASSES * answer_tokens / (self.answers_per_step * self.rows_per_answer))
            steps = min(max(steps, FEWEST_STEPS), MOST_STEPS)
        all_rows = [min(rows, config.block_size) for rows in mix]
        shapes = [(max(self.rows_per_answer // rows, 1), rows) for rows in all_rows]
        same = {"weight_decay", "answers_per_step", "rows_per_answer", "weighting", "save_every", "seed"}
        return Schedule(steps, shapes, self.learning_rate, **self.model_dump(include=same))


class TrainSettings(Settings):
    train: TrainSection

    @field_validator("train", mode="before")
    @classmethod
    def _fill_in_auto(cls, train: Any, info: ValidationInfo) -> Any:
        """An `auto` that no rule claims is dropped, which leaves the default for a new drafter."""
        if not isinstance(train, Mapping):
            return train
        rules: dict[str, Any] = {}
        if train.get("init"):
            rules |= FINE_TUNING
        if train.get("recording") or ("data" in info.data and info.data["data"].answers == "logged"):
            rules |= GIVEN_ANSWERS
        autos = {key for key in AUTO_KEYS if train.get(key) == "auto"}
        given = {key: value for key, value in train.items() if key not in autos}
        return given | {key: rules[key] for key in autos & rules.keys()}


class TrainRecord(Section):
    """What a run of training depends on. It may resume on another device, or with other kernels."""

    target: str
    dtype: str | None
    train: TrainSection
