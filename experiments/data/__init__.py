"""Prompts from users' files and from the hub's data sets. docs/prompts.md lists the forms."""

from .example import Example
from .load import load_examples, read_examples

__all__ = ["Example", "load_examples", "read_examples"]
