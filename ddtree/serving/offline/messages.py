"""What passes between the caller and the workers. vLLM carries only plain values and bytes."""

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
