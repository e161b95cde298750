"""The main job: the chosen tree beside its baselines."""

from .study import run

__all__ = ["run"]
