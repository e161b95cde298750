"""The exception of this folder, which imports nothing from the rest of the package."""


class KernelError(ValueError):
    """The kernels can't run as asked, or ran wrongly. The message names the cause."""
