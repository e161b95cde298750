"""numba's decorators, cached on disk where that is possible."""

from collections.abc import Callable
from typing import Any


def cached(decorator: Callable[..., Any], *args: Any, **options: Any) -> Callable[[Any], Any]:
    def compile_function(function: Any) -> Any:
        try:
            return decorator(*args, cache=True, error_model="numpy", **options)(function)
        except RuntimeError:  # numba can write neither beside the source nor under the home folder
            return decorator(*args, error_model="numpy", **options)(function)

    return compile_function
