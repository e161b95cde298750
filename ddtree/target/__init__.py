"""The target model: transformers' weights under our own layer loop and caches."""

from .cache import Cache
from .load import load_target
from .model import Target, Verified

__all__ = ["Cache", "Target", "Verified", "load_target"]
