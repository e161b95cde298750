"""The adaptive tree, whose nodes each get their own children. docs/adaptive.md explains the method.

Shapes in this package: B requests, W nodes of one level, R proposals per node, S context positions.
"""

from .builder import Adaptive
from .head import HEAD_FILE, AdaptiveHead, find_head, head_file

__all__ = ["HEAD_FILE", "Adaptive", "AdaptiveHead", "find_head", "head_file"]

Head = AdaptiveHead
