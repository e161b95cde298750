"""Redrawing a folder of results."""

from .study import run

__all__ = ["run"]
