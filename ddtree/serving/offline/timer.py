"""Timing steps on request, in the workers of an engine with or without trees."""

import torch
from vllm.platforms import current_platform

from ..startup.costs import Trial


class StepTimer:
    """vLLM mixes this into its worker class, as `worker_extension_cls`."""

    @torch.inference_mode()
    def step_seconds(
        self, sizes: list[int], requests: int, context: int, sampling: dict[str, object], repeats: int
    ) -> list[list[float]] | None:
        """For each size, a time for each repeat. None if that many requests of that context don't fit."""
        trials = [Trial(self, size, context, sampling) for size in sizes]
        if any(trial.most_requests < requests for trial in trials):
            return None
        # Sizes take turns, so that a slow spell hits them alike. The first turn may compile kernels.
        _, *turns = ([trial.seconds(requests) for trial in trials] for _ in range(repeats + 1))
        return [list(times) for times in zip(*turns, strict=True)]

    def device_name(self) -> str:
        return str(current_platform.get_device_name())
