"""The keys of the GPU benchmark."""

from typing import Any

from pydantic import Field

from ddtree.experiments.harness.schema import Count, Section
from ddtree.experiments.harness.settings import Settings


class BenchSection(Section):
    seconds: float = Field(default=900, ge=0)
    repeats: Count = 20
    nodes: int = Field(default=64, ge=2)
    contexts: list[Count] = Field(default=[1024, 4096, 16384, 32768], min_length=1)
    round_context: Count = 1024
    batches: list[Count] = Field(default=[1, 4, 16], min_length=1)
    prefill_tokens: Count = 8192
    kernels: str = "triton"
    kernel_shape: dict[str, Any] = Field(default={})
    models: dict[str, dict[str, Any] | None] = Field(default={})  # the preset has the real shapes


class GpuBenchSettings(Settings):
    bench: BenchSection = BenchSection()
