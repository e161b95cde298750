"""Why acceptance falls with depth: counts per prompt, intervals over prompts, and a verdict."""

from .judge import Findings, judge
from .summary import Diagnosis, summarise
from .tally import Tally, tally
from .verdict import Verdict

__all__ = ["Diagnosis", "Findings", "Tally", "Verdict", "judge", "summarise", "tally"]
