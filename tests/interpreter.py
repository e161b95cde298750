"""Triton's interpreter without the work that changes no result, which is about half of its time."""

from dataclasses import replace
from functools import cache


@cache
def speed_up():
    from triton.runtime import interpreter

    # It computes each integer's overflow for an assertion that runs only when debugging.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)

    numpy_dtype, dtypes = interpreter._get_np_dtype, {}

    def remembered(dtype):
        name = dtype.scalar.name
        if name not in dtypes:
            dtypes[name] = numpy_dtype(dtype)
        return dtypes[name]

    interpreter._get_np_dtype = remembered

    # Each call of one kernel function from another patches the language again.
    launch, call = interpreter.GridExecutor.__call__, interpreter.InterpretedFunction.__call__
    patched = set()

    def launch_anew(*args, **kwargs):
        patched.clear()
        return launch(*args, **kwargs)

    def call_patched(function, *args, **kwargs):
        if function.fn.__module__ in patched:
            return function.rewrite()(*args, **kwargs)
        patched.add(function.fn.__module__)
        return call(function, *args, **kwargs)

    interpreter.GridExecutor.__call__, interpreter.InterpretedFunction.__call__ = launch_anew, call_patched
