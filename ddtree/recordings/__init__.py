"""Record once, replay anything.

Lossless output doesn't depend on the tree. So one continuation per prompt, with the drafter's candidates from
each of its positions, decides every round that any builder would run. A sweep records those (`stored`), and a
server the candidates where its rounds began (`served`). Nothing here loads a model or vLLM.
"""

from .facts import DrafterFacts
from .lazy import LazyTraces
from .stored import RecordedAt, Recording, TraceFiles
from .trace import Rounds, Trace

__all__ = ["DrafterFacts", "LazyTraces", "RecordedAt", "Recording", "Rounds", "Trace", "TraceFiles"]
