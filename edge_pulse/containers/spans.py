"""What a finder reports about a container."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

BYTE = np.dtype(np.uint8)  # also stands for every type that the codec has no model of
MAX_DIMENSIONS = 8


class MalformedError(Exception):
    """The bytes are not a sound container of the kind that they resemble."""


class CutShortError(MalformedError):
    """The bytes are the start of a container."""


class Span(NamedTuple):
    """Where one tensor's bytes are said to lie. Nothing checks that they fit the file."""

    offset: int
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    location: str | None = None  # another file, relative to the container's folder
    name: str = ""  # if the container gives one

    @property
    def end(self) -> int:
        return self.offset + math.prod(self.shape) * self.dtype.itemsize

    def view_of(self, data: bytes) -> NDArray[Any]:
        values = np.frombuffer(memoryview(data)[self.offset : self.end], self.dtype)
        return values.reshape(self.shape)


def is_shape(value: Any) -> bool:
    return (
        isinstance(value, list | tuple)
        and len(value) <= MAX_DIMENSIONS
        and all(type(size) is int and 0 <= size < 2**63 for size in value)
    )


def span_of(offset: int, size_bytes: int, dtype: np.dtype[Any], shape: Any) -> Span:
    """Cover the bytes exactly, with the claimed shape and dtype as far as they agree with that."""
    if size_bytes % dtype.itemsize:
        dtype = BYTE
    count = size_bytes // dtype.itemsize
    fits = is_shape(shape) and math.prod(shape) == count
    return Span(offset, dtype, tuple(shape) if fits else (count,))
