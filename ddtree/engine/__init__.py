"""The standalone engine: requests, the round that advances them, and what a round costs."""

from .engine import Engine
from .request import Delta, Output

__all__ = ["Delta", "Engine", "Output"]
