"""An output's text as its tokens arrive, and the stop strings in it."""

from collections.abc import Sequence
from typing import Any

from tokenizers.decoders import DecodeStream

PROMPT_TAIL = 16  # tokens that tell how the output's first one decodes, as with a leading space or without


def output_text(tokenizer: Any, prompt: Sequence[int], tokens: Sequence[int]) -> str:
    """The whole text of tokens that are known already."""
    stream = TextStream(tokenizer, (), prompt)
    for token in tokens:
        stream.append(token, may_stop=False)
    return stream.text


class TextStream:
    """vLLM's text for the tokens that follow a prompt. It leaves out an unfinished character at the end."""

    def __init__(self, tokenizer: Any, stop: Sequence[str], prompt: Sequence[int] = ()) -> None:
        self.text = ""
        self._tokenizer = tokenizer.backend_tokenizer
        # With no decoder, a space is put between any two tokens, and belongs to neither.
        tail = list(prompt[-PROMPT_TAIL:]) if self._tokenizer.decoder else []
        self._stream = DecodeStream(tail or None, skip_special_tokens=True)
        self._stop = stop

    @property
    def settled(self) -> str:
        """The text without an end that may yet turn out to begin a stop string."""
        held_back = max(map(len, self._stop), default=1) - 1
        return self.text[: max(len(self.text) - held_back, 0)]

    def append(self, token: int, may_stop: bool) -> str | None:
        """If the token completes a stop string, cut the text before that string and return it."""
        searched = len(self.text)
        self.text += self._decode(token)
        if not may_stop:
            return None
        starts = {stop: self.text.find(stop, max(searched - len(stop) + 1, 0)) for stop in self._stop}
        present = [stop for stop, start in starts.items() if start >= 0]
        if not present:
            return None
        first_to_end = min(present, key=lambda stop: starts[stop] + len(stop))
        self.text = self.text[: starts[first_to_end]]
        return first_to_end

    def _decode(self, token: int) -> str:
        """Empty while the token leaves a character unfinished."""
        try:
            return self._stream.step(self._tokenizer, token) or ""
        except Exception as error:  # `tokenizers` raises the base class.
            # A sampled byte that is not valid UTF-8 can change how the bytes before it decode.
            if not str(error).startswith("Invalid prefix"):
                raise
            self._stream = DecodeStream(skip_special_tokens=True)
            return self._stream.step(self._tokenizer, token) or ""
