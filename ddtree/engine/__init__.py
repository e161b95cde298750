"""The standalone engine: requests, the round that advances them, and what a round costs."""

from .engine import Engine, Output, check_sizes

__all__ = ["Engine", "Output", "check_sizes"]
