"""The supported models. Each file here describes one family as its `FAMILY`, and is found by being here."""

from functools import cache
from importlib import import_module
from pkgutil import iter_modules

from ..family import Family


@cache
def families() -> dict[str, Family]:
    """By `model_type`."""
    described = [import_module(f"{__name__}.{module.name}").FAMILY for module in iter_modules(__path__)]
    return {model_type: family for family in described for model_type in family.model_types}
