"""The keys of the GPU benchmark."""

from typing import Any

from pydantic import Field

from ddtree.experiments.harness.schema import Count, Section
from ddtree.experiments.harness.settings import Settings


class BenchSection(Section):
    seconds: float = Field(450, ge=0)
    repeats: Count = 20
    nodes: int = Field(64, ge=2)
    contexts: list[Count] = Field([1024, 4096, 16384, 32768], min_length=1)
    round_context: Count = 1024
    kernels: str = "triton"
    kernel_shape: dict[str, Any] = Field({})
    models: dict[str, dict[str, Any] | None] = Field({})  # the preset has the real shapes


class GpuBenchSettings(Settings):
    bench: BenchSection = BenchSection()
