"""vLLM engines that ddtree starts itself, to record and to time steps, and what it tells their workers.

`launch` runs in the caller's process, and imports vLLM only when an engine starts. The other modules run in
vLLM's workers, which may be on other machines, so only plain values and bytes reach them.
"""

from dataclasses import dataclass

DRAFTER_KEY = "ddtree_drafter"  # of `additional_config`: a `DrafterRequest`
DRAW_KEY = "ddtree_draw"  # of a request's `extra_args`: our `SamplingParams`, with a seed
HELD_BACK_KEY = "ddtree_held_back"  # beside it: the tokens that `min_tokens` holds back
READ_KEY = "ddtree_read"  # of a request's `extra_args`: keep the target's states along this prompt


@dataclass(frozen=True)
class DrafterRequest:
    checkpoint: str
    revision: str  # vLLM keeps compiled models by a hash of this, and the taps are compiled in.
    block_size: int | None
    min_confidence: float
    shortlist: str | None
    kernels: str
