"""Finds the storages of a torch checkpoint or TorchScript archive: `P.pkl` describes `P/KEY`."""

import math
from collections.abc import Iterator
from typing import Any

import ml_dtypes
import numpy as np

from edge_pulse.containers.pickles import Name, Unpickler
from edge_pulse.containers.spans import BYTE, CutShortError, MalformedError, Span, is_shape, span_of

_MAX_PICKLE_BYTES = 16 << 20
# An odd escape in a string gives a warning, which the application may have made an error.
_PICKLE_ERRORS = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError, Warning)

STORAGE_DTYPES: dict[str, Any] = {
    "CharStorage": "i1",
    "ShortStorage": "<i2",
    "IntStorage": "<i4",
    "LongStorage": "<i8",
    "HalfStorage": "<f2",
    "BFloat16Storage": ml_dtypes.bfloat16,
    "FloatStorage": "<f4",
    "DoubleStorage": "<f8",
    "ComplexFloatStorage": "<c8",
    "ComplexDoubleStorage": "<c16",
}
_DTYPES = STORAGE_DTYPES | {"QInt8Storage": "i1", "QInt32Storage": "<i4"}


def find_storages(data: bytes, entries: dict[str, slice]) -> Iterator[Span]:
    """In the pickles' order, since keys may be memory addresses."""
    folders = {name.rpartition("/")[0] for name in entries}
    for folder in sorted(folders):
        pickled = entries.get(f"{folder}.pkl")
        if pickled is None or pickled.stop - pickled.start > _MAX_PICKLE_BYTES:
            continue
        for key, (dtype, shapes) in _mentioned(data[pickled]).items():
            if place := entries.get(f"{folder}/{key}"):
                size_bytes = place.stop - place.start
                count = size_bytes // dtype.itemsize
                shape = next((each for each in shapes if math.prod(each) == count), None)
                yield span_of(place.start, size_bytes, dtype, shape)


def _mentioned(pickled: bytes) -> dict[str, tuple[np.dtype[Any], list[list[int]]]]:
    """By key, in order of first mention: a storage's dtype, and the shapes of its views."""
    reader = Unpickler(pickled)
    try:
        reader.load(max_opcodes=_MAX_PICKLE_BYTES)
    except (CutShortError, *_PICKLE_ERRORS):  # the archive is whole, so waiting will not help
        raise MalformedError from None
    storages: dict[str, tuple[np.dtype[Any], list[list[int]]]] = {}
    for identity in reader.persistent_ids:
        match identity:
            case ("storage", Name(kind), str(key), *_) if key not in storages:
                storages[key] = np.dtype(_DTYPES.get(kind.rpartition(".")[2], BYTE)), []
    for arguments in reader.long_tuples:
        match arguments:  # every torch function that rebuilds a tensor takes these first
            case (("storage", _, str(key), *_), 0, shape, strides, *_) if key in storages:
                if is_shape(shape) and is_shape(strides) and len(shape) == len(strides):
                    axes = sorted(range(len(shape)), key=lambda axis: -strides[axis])
                    storages[key][1].append([shape[axis] for axis in axes])  # in memory order
    return storages
