"""What both kinds of recording are: a sequence of traces that stay on disk until they are asked for."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Generic, TypeVar, overload

from .facts import DrafterFacts
from .splits import Markers
from .trace import Trace

OnDisk = TypeVar("OnDisk")
Read = TypeVar("Read", bound=Trace)
Same = TypeVar("Same", bound="LazyTraces[Any, Any]")


@dataclass(frozen=True)
class LazyTraces(Sequence[Read], Generic[OnDisk, Read]):
    """One drafter at one block size, on some requests."""

    requests: Sequence[OnDisk] = field(repr=False)  # Each one's `read(width)` gives its trace.
    width: int  # the candidates per state that every request has
    facts: DrafterFacts
    markers: Markers = field(default_factory=Markers)

    def __len__(self) -> int:
        return len(self.requests)

    @overload
    def __getitem__(self, index: int) -> Read: ...

    @overload
    def __getitem__(self: Same, index: slice) -> Same: ...

    def __getitem__(self, index: Any) -> Any:
        chosen: Any = self.requests[index]
        return replace(self, requests=chosen) if isinstance(index, slice) else chosen.read(self.width)

    def __iter__(self) -> Iterator[Read]:
        return (self[index] for index in range(len(self)))
