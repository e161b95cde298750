"""The adaptive tree and each of its ingredients against `ddtree`."""

from .study import run

__all__ = ["run"]
