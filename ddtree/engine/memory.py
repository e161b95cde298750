"""Which setting to lower when a call runs out of memory."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch

from .request import Request


@contextmanager
def advice_on_memory(running: Mapping[int, Request], batch_size: int) -> Iterator[None]:
    """Add the advice to torch's own error, whose type programs may be catching."""
    try:
        yield
    except RuntimeError as error:
        if isinstance(error, torch.OutOfMemoryError) or "allocate memory" in str(error):
            error.args = (f"{error} To use less memory, {_advice(list(running.values()), batch_size)}.",)
        raise


def _advice(running: list[Request], batch_size: int) -> str:
    """`max_tokens` costs nothing until the tokens exist, so it is named only if they fill the cache."""
    prompt_tokens = sum(len(request.prompt) for request in running)
    output_tokens = sum(len(request.output.token_ids) for request in running)
    steps = []
    if batch_size > 1:
        steps.append(f"lower batch_size from {batch_size}")
    if output_tokens > prompt_tokens:
        steps.append("lower max_tokens")
    else:
        steps.append("shorten the longest prompt")
    if not output_tokens:
        steps.append("lower prefill_chunk or budget")
    return ", or ".join(steps)
