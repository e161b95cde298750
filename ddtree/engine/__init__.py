"""The standalone engine: requests, the round that advances them, and what a round costs."""

from .engine import Engine, check_sizes
from .request import Delta, Output

__all__ = ["Delta", "Engine", "Output", "check_sizes"]
