"""The speed of a vLLM server with each speculative method."""

from .study import run

__all__ = ["run"]
