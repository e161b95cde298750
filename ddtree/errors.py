"""The one exception that users are meant to see, and the checks behind its most common messages."""

from numbers import Integral


class DDTreeError(ValueError):
    """Bad input, or something ddtree can't do right. The message names the cause."""


class Misfit(DDTreeError):
    """The drafter doesn't fit the target, or the two don't fit the machine."""


def true_or_false(name: str, value: object) -> bool:
    """`value` as a bool. Text is refused, since "false" would count as true."""
    if value not in (True, False):
        raise DDTreeError(f"{name} must be true or false, not {value!r}")
    return bool(value)


def whole_number(name: str, value: object, least: int = 1, most: int | None = None) -> int:
    """`value` as an int, if it is a whole number within the bounds. NumPy's count, and bools don't."""
    if isinstance(value, Integral) and not isinstance(value, bool):
        number = int(value)
        if least <= number and (most is None or number <= most):
            return number
    span = f"of at least {least}" if most is None else f"from {least} to {most}"
    raise DDTreeError(f"{name} must be a whole number {span}, not {value!r}")
