"""Record once, replay anything.

Lossless output doesn't depend on the tree. So one continuation per prompt, with the drafter's candidates from
each of its positions, decides every round that any builder would run.
"""

from .record import DrafterFacts, Recorder
from .replay import Rounds, replay, tree_at
from .trace import Recording, Trace

__all__ = ["DrafterFacts", "Recorder", "Recording", "Rounds", "Trace", "replay", "tree_at"]
