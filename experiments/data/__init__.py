"""Prompts from users' files and from the hub's data sets. docs/prompts.md lists the forms."""

from .example import Example
from .load import load_examples, read_examples
from .settings import DataSettings

__all__ = ["DataSettings", "Example", "load_examples", "read_examples"]
