"""The keys of training. The defaults made the shipped drafter."""

from pydantic import Field, NonNegativeInt, field_validator, model_validator

from ddtree.drafters.config import MARKOV_KINDS
from ddtree.experiments.harness.mix import PromptMix
from ddtree.experiments.harness.schema import Count, Section
from ddtree.experiments.harness.settings import Settings


class ModelSection(Section):
    layers: Count = 3
    heads: Count = 8
    kv_heads: Count = 8
    head_dim: Count = 64
    mlp_size: Count = 640
    window: NonNegativeInt | None = 384
    block_size: Count = 16
    rope_theta: float = Field(default=10000.0, gt=0)
    taps: list[int] = Field(default=[1, 9, 17, 23, 28], min_length=1)
    mask_token_id: NonNegativeInt = 16


class TrainSection(PromptMix):
    prompts: Count = 1536
    generation_batch: Count = 64
    init: str | None = None
    markov_head: str | None = None
    markov_rank: Count | None = None
    model: ModelSection = ModelSection()
    steps: NonNegativeInt = 800
    answers_per_step: Count = 8
    rows_per_answer: Count = 256
    block_mix: list[Count] = Field(default=[4, 6, 4, 8, 4, 6, 3, 16], min_length=1)
    learning_rate: float = Field(default=0.012, ge=0)
    weight_decay: float = Field(default=0.05, ge=0)
    shortlist: NonNegativeInt | None = 12288
    save_every: Count = 25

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


class TrainSettings(Settings):
    train: TrainSection = TrainSection()


class TrainRecord(Section):
    """What a run of training depends on. It may resume on another device, or with other kernels."""

    target: str
    dtype: str | None
    train: TrainSection
