"""The one exception that users are meant to see."""


class DDTreeError(ValueError):
    """Bad input, or something ddtree can't do right. The message names the cause."""
