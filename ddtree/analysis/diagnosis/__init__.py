"""Why acceptance falls with depth: counts per prompt, intervals over prompts, and a verdict."""

from .judge import judge
from .summary import Diagnosis, summarise
from .tally import Tally, tally
from .verdict import Verdict

__all__ = ["Diagnosis", "Tally", "Verdict", "judge", "summarise", "tally"]
