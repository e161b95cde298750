"""The adaptive tree, whose nodes each get their own children. docs/adaptive.md explains the method.

Shapes in this package: B requests, W nodes of one level, R proposals per node, S context positions.
"""

from .builder import Adaptive
from .head import HEAD_FILE, AdaptiveHead, find_head, head_file
from .noise import ENGINE_NOISE, VLLM_NOISE, Noise

__all__ = [
    "ENGINE_NOISE",
    "HEAD_FILE",
    "VLLM_NOISE",
    "Adaptive",
    "AdaptiveHead",
    "Noise",
    "find_head",
    "head_file",
]
