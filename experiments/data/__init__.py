"""Requests from users' files and from the hub's data sets. docs/prompts.md lists the forms."""

from .encoder import Encoder, Request
from .example import Example
from .load import load_examples
from .settings import DataSettings

__all__ = ["DataSettings", "Encoder", "Example", "Request", "load_examples"]
