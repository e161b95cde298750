"""The error that the readers raise."""

from ddtree.errors import DDTreeError


class Fault(DDTreeError):
    """What is wrong with a file or a row. `load` adds the file's name, and the row's place if it has none."""

    def __init__(self, cause: str, line: int | None = None) -> None:
        super().__init__(cause)
        self.line = line
