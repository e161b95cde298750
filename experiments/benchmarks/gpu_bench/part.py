"""What each part of the GPU benchmark is given, and what it yields."""

from typing import Any

from pydantic import Field

from ddtree.experiments.harness.schema import Count, Section

Row = dict[str, Any]  # of a printed table, by column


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


def first_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
