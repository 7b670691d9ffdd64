"""What an update would cost in other formats, to compare with a patch."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import zstandard
from numpy.typing import NDArray

Weights = Mapping[str, NDArray[Any]]


def dense_bytes(weights: Weights) -> int:
    """Every tensor as it is, with no header and no compression."""
    return sum(tensor.nbytes for tensor in weights.values())


def dense_float32_bytes(weights: Weights) -> int:
    """Like `dense_bytes`, with 16-bit floats widened to the float32 that they were trained in."""
    return sum(
        4 * tensor.size if tensor.dtype.name in ("bfloat16", "float16") else tensor.nbytes
        for tensor in weights.values()
    )


def pulse_patch(old: Weights, new: Weights) -> bytes:
    """The update in the format of the PULSE paper (arXiv 2602.03839), as one zstd-1 frame.

    The frame opens with a line of JSON that lists, per changed tensor, its name, its shape, the
    number of changes and the two gap types. Then come each one's row gaps, column gaps and new
    values. A column gap counts from the last change in the same row, or from column 0. Both
    mappings must have the same names, shapes and dtypes.
    """
    header = []
    sections: list[NDArray[Any]] = []
    for name, tensor in new.items():
        values = _rows_of_bytes(tensor)
        rows, columns = np.nonzero((values != _rows_of_bytes(old[name])).any(axis=2))
        if rows.size == 0:
            continue
        row_gaps = np.diff(rows, prepend=0)
        column_gaps = columns - np.where(row_gaps == 0, np.append(0, columns[:-1]), 0)
        gaps = [_narrowest(row_gaps), _narrowest(column_gaps)]
        header.append([name, tensor.shape, rows.size, *(part.dtype.str for part in gaps)])
        sections += [*gaps, values[rows, columns]]
    line = json.dumps(header, separators=(",", ":")).encode() + b"\n"
    return zstandard.compress(line + b"".join(part.tobytes() for part in sections), level=1)


def _rows_of_bytes(tensor: NDArray[Any]) -> NDArray[np.uint8]:
    """Shaped (rows, columns, bytes of an element), so that bits are compared and never floats."""
    rows = tensor.shape[0] if tensor.ndim > 1 and tensor.size else 1
    flat = np.ascontiguousarray(tensor).reshape(-1).view(np.uint8)
    return flat.reshape(rows, tensor.size // rows, tensor.itemsize)


def _narrowest(gaps: NDArray[np.intp]) -> NDArray[Any]:
    return gaps.astype(np.min_scalar_type(gaps.max()))
