"""Distilling a block drafter from a target's own answers."""

from .loop import run

__all__ = ["run"]
