"""Requests from users' files and from the hub's data sets. docs/prompts.md lists the forms."""

from .encoder import Encoder, Request
from .example import Example
from .load import is_request_log, load_examples
from .settings import DataSettings

__all__ = ["DataSettings", "Encoder", "Example", "Request", "is_request_log", "load_examples"]
