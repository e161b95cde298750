"""Fitting the adaptive tree's head to a drafter, whose own weights stay as they are."""

from .study import run

__all__ = ["run"]
