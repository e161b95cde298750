"""Why acceptance falls with depth: counts per prompt, intervals over prompts, and a verdict."""

from .summary import diagnose
from .tally import tally
from .verdict import judge

__all__ = ["diagnose", "judge", "tally"]
