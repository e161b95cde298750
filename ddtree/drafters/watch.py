"""A broken drafter raises no error: the text stays right and only comes slower. This says so, once."""

import warnings

from .base import Drafter
from .ngram import NgramDrafter

ROUNDS_TO_JUDGE = 128
LEAST_SHARE = 0.05  # of rounds that accept a drafted token

NOT_FINITE = (
    "the drafter's output is not finite, so it drafts nothing. The text is still right. Likely causes: "
    "overflow in float16 (use bfloat16 or float32), or NaN in its weights"
)
NOT_ACCEPTED = (
    "almost no drafted token is accepted. The text is still right. Likely causes: a drafter made for another "
    "model or fine-tune; wrong taps, mask token or alignment in its config; or a chat template or thinking "
    "mode that it wasn't trained on"
)
NO_MATCHES = "almost no drafted token is accepted: the ngram drafter needs output that repeats earlier text"


class Watch:
    def __init__(self, drafter: Drafter) -> None:
        self.may_be_empty = isinstance(drafter, NgramDrafter)
        self.rounds = 0
        self.useful = 0
        self.warned = False

    def round(self, emitted: int, empty: bool) -> None:
        """Count one request's round, which the end of its text did not cut short."""
        self.rounds += 1
        self.useful += emitted > 1
        if empty and not self.may_be_empty:
            self._warn(NOT_FINITE)
        elif self.rounds >= ROUNDS_TO_JUDGE and self.useful < LEAST_SHARE * self.rounds:
            self._warn(NO_MATCHES if self.may_be_empty else NOT_ACCEPTED)

    def _warn(self, message: str) -> None:
        if not self.warned:
            self.warned = True
            warnings.warn(message, stacklevel=1)  # With one place and one text, engines don't repeat it.
