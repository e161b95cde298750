"""Tree speculative decoding with block drafters."""

import sys
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .errors import DDTreeError

if not (Path(__file__).parent / "kernels").is_dir():
    # A program that imports ddtree gets an exception; `python -m ddtree.run` ends with the line alone.
    raise (SystemExit if sys.argv[:1] == ["-m"] else ImportError)(
        "ddtree/kernels should be a link to the top-level kernels folder, but this checkout has no symlinks. "
        "Clone again with `git clone -c core.symlinks=true`."
    )

if TYPE_CHECKING:
    from .engine import Engine, Output
    from .sampling import SamplingParams

__all__ = ["DDTreeError", "Engine", "Output", "SamplingParams"]


def __getattr__(name: str) -> Any:
    # Imported on first use: every vLLM process imports this package, and `--help` should not wait for torch.
    homes = {"Engine": ".engine", "Output": ".engine", "SamplingParams": ".sampling"}
    if name not in homes:
        raise AttributeError(f"module 'ddtree' has no attribute {name!r}")
    return getattr(import_module(homes[name], __name__), name)
