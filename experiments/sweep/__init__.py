"""The cliff study: a sweep by replay, a diagnosis by depth and a recommendation."""

from .study import run, sweep

__all__ = ["run", "sweep"]
