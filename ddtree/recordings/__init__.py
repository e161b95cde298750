"""Record once, replay anything.

Lossless output doesn't depend on the tree. So one continuation per prompt, with the drafter's candidates from
each of its positions, decides every round that any builder would run.
"""

from .facts import DrafterFacts
from .stored import Recording, TraceFiles
from .trace import Rounds, Trace

__all__ = ["DrafterFacts", "Recording", "Rounds", "Trace", "TraceFiles"]
