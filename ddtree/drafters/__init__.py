"""Drafters: each turns a request's history into a lattice of candidates."""

from .base import Drafter, DraftState
from .load import load_drafter

__all__ = ["DraftState", "Drafter", "load_drafter"]
