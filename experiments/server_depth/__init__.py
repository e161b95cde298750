"""Acceptance versus depth from a running server's counters."""

from .study import run

__all__ = ["run"]
