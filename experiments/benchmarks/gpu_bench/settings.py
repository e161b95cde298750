"""The keys of the GPU benchmark."""

from typing import Any

from pydantic import Field

from ddtree.experiments.harness.schema import Count, Section
from ddtree.experiments.harness.settings import Settings


class BenchSection(Section):
    seconds: float = Field(ge=0)
    repeats: Count
    nodes: int = Field(ge=2)
    contexts: list[Count] = Field(min_length=1)
    round_context: Count
    batches: list[Count] = Field(min_length=1)
    prefill_tokens: Count
    kernels: str
    kernel_shape: dict[str, Any]
    models: dict[str, dict[str, Any] | None]


class GpuBenchSettings(Settings):
    bench: BenchSection
