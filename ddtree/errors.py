"""The one exception that users are meant to see."""


class DDTreeError(ValueError):
    """Bad input, or something ddtree can't do right. The message names the cause."""


class Misfit(DDTreeError):
    """The drafter doesn't fit the target, or the two don't fit the machine."""
