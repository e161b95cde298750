"""The standalone engine: requests, the round that advances them, and the time that it takes."""

from .engine import Engine
from .request import Delta, Output

__all__ = ["Delta", "Engine", "Output"]
