"""Distilling a block drafter from a target's own answers."""

from .study import run

__all__ = ["run"]
