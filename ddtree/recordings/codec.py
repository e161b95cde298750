"""Arrays as a zlib stream, for both kinds of recording.

An array's lowest bytes come first, then all its second ones, and so on. The bytes of one such plane are much
alike, so each plane gets a code of its own.
"""

import math
import zlib
from collections.abc import Iterable, Sequence

import numpy as np


def deflate(arrays: Iterable[np.ndarray]) -> bytes:
    coder = zlib.compressobj(strategy=zlib.Z_RLE)  # Searching for longer repeats is slow, and gains 1%.
    planes = (plane for array in arrays for plane in array.reshape(-1, 1).view(np.uint8).T)
    coded = b"".join(coder.compress(plane.tobytes()) + coder.flush(zlib.Z_BLOCK) for plane in planes)
    return coded + coder.flush()


def inflate(coded: bytes, layout: Iterable[tuple[str, Sequence[int]]]) -> list[np.ndarray]:
    """The arrays whose types and shapes `layout` gives. A lone array may have the shape [-1]."""
    rest = np.frombuffer(zlib.decompress(coded), np.uint8)
    arrays = []
    for kind, shape in layout:
        item_bytes = np.dtype(kind).itemsize
        planes, rest = np.split(rest, [len(rest) if -1 in shape else item_bytes * math.prod(shape)])
        arrays.append(np.stack(list(planes.reshape(item_bytes, -1)), 1).view(kind).reshape(shape))
    return arrays
