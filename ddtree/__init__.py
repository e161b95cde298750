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
    from .analysis.api import compare, diagnose, load_recording, replay
    from .analysis.report.depth import plot_depth
    from .analysis.report.tables import to_latex
    from .builders import Builder
    from .engine import Delta, Engine, Output
    from .recordings import Trace
    from .sampling import SamplingParams
    from .tree import History, Lattice, Tree

# Imported on first use: every vLLM process imports this package, and `--help` should not wait for torch.
_MODULES = {
    "Builder": ".builders",
    "Delta": ".engine",
    "Engine": ".engine",
    "History": ".tree",
    "Lattice": ".tree",
    "Output": ".engine",
    "SamplingParams": ".sampling",
    "Trace": ".recordings",
    "Tree": ".tree",
    "compare": ".analysis.api",
    "diagnose": ".analysis.api",
    "load_recording": ".analysis.api",
    "plot_depth": ".analysis.report.depth",
    "replay": ".analysis.api",
    "to_latex": ".analysis.report.tables",
}
__all__ = ["DDTreeError", *_MODULES]


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'ddtree' has no attribute {name!r}")
    return getattr(import_module(_MODULES[name], __name__), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
