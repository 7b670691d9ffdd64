"""The names, dtypes and shapes of a patch's result, written as edits to those of its base."""

import math
from typing import NamedTuple

import numpy as np

from edge_pulse.codec.dtypes import BY_CODE, BY_DTYPE, Array, Layout
from edge_pulse.codec.tensors import MAX_NAME_BYTES, MAX_TENSORS, TensorSet
from edge_pulse.codec.wire import Reader, damaged, varint
from edge_pulse.errors import PatchError

MAX_DIMENSIONS = 32 if np.__version__.startswith("1.") else 64  # what NumPy can hold
_MAX_EXTENT_BYTES = 2**63 - 1
_REMOVED = 255


class Entry(NamedTuple):
    layout: Layout
    shape: tuple[int, ...]

    @classmethod
    def of(cls, array: Array) -> "Entry":
        return cls(BY_DTYPE[array.dtype], array.shape)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.layout.dtype.itemsize


def write_directory(old: TensorSet, new: TensorSet) -> bytes:
    edits = []
    for number, name in enumerate(old, start=1):
        if name not in new:
            edits.append(varint(number) + bytes([_REMOVED]))
        elif Entry.of(old[name]) != Entry.of(new[name]):
            edits.append(varint(number) + _describe(new[name]))
    for name in new:
        if name not in old:
            text = name.encode()
            edits.append(varint(0) + varint(len(text)) + text + _describe(new[name]))
    return varint(len(edits)) + b"".join(edits)


def _describe(array: Array) -> bytes:
    return b"".join(map(varint, (BY_DTYPE[array.dtype].code, array.ndim, *array.shape)))


def read_directory(reader: Reader, old: TensorSet) -> dict[str, Entry]:
    """Return the result's entries in order of name."""
    old_names = list(old)
    entries = {name: Entry.of(old[name]) for name in old_names}
    for _ in range(reader.varint(len(old) + MAX_TENSORS)):
        number = reader.varint(len(old))
        name = old_names[number - 1] if number else _read_name(reader)
        code = reader.byte()
        if code == _REMOVED:
            entries.pop(name, None)
        else:
            entries[name] = _read_entry(reader, name, code)
    if len(entries) > MAX_TENSORS:
        raise damaged(f"more than {MAX_TENSORS} tensors")
    return {name: entries[name] for name in sorted(entries)}


def _read_name(reader: Reader) -> str:
    try:
        return str(reader.take(reader.varint(MAX_NAME_BYTES)), "utf-8")
    except UnicodeDecodeError:
        raise damaged("a name is not UTF-8") from None


def _read_entry(reader: Reader, name: str, code: int) -> Entry:
    if code not in BY_CODE:
        raise PatchError(
            f"tensor {name!r} has dtype code {code}, which this machine lacks: the patch is "
            "damaged, or holds another processor's longdouble; publish float64 in its place"
        )
    layout = BY_CODE[code]
    shape = tuple(reader.varint(_MAX_EXTENT_BYTES) for _ in range(reader.varint(MAX_DIMENSIONS)))
    # NumPy refuses such a shape even when a zero makes the tensor empty.
    if math.prod(filter(None, shape)) * layout.dtype.itemsize > _MAX_EXTENT_BYTES:
        raise damaged("a shape is impossible")
    return Entry(layout, shape)
