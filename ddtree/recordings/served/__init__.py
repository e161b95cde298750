"""What a server recorded of its own traffic."""

from .folder import ServedRecording, is_served, served_recording
from .start import LoggedRequest
from .trace import ServedTrace

AS_SERVED = "served"  # in place of a tree's name: the rounds that the server ran

__all__ = ["AS_SERVED", "LoggedRequest", "ServedRecording", "ServedTrace", "is_served", "served_recording"]
