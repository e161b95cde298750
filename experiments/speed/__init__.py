"""The speed benchmark: our engine beside its peers, on the clock."""

from .study import run

__all__ = ["run"]
