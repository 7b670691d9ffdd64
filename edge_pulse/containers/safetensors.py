"""Finds the tensors of a safetensors file: a u64 length, a JSON header, then the data."""

import json
from typing import Any

import ml_dtypes
import numpy as np

from edge_pulse.containers.spans import BYTE, CutShortError, MalformedError, Span, is_shape, span_of

MAX_HEADER_BYTES = 100_000_000  # the format's own limit
# Without float8, so that a shipped file holds it as bytes, which every device can read.
DTYPES: dict[str, np.dtype[Any]] = {
    **{
        f"{kind}{8 * size}": np.dtype(f"<{kind.lower()}{size}")
        for kind in "FIU"
        for size in (2, 4, 8)
    },
    "I8": np.dtype(np.int8),
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "C64": np.dtype("<c8"),
}


def resembles(data: bytes) -> bool:
    return data[8:10] == b'{"' and int.from_bytes(data[:8], "little") <= MAX_HEADER_BYTES


def find_spans(data: bytes) -> list[Span]:
    """Return the tensors in order of name, which does not depend on how they were laid out."""
    return [span for _, span in sorted(read_header(data).items())]


def read_header(data: bytes, file_bytes: int | None = None) -> dict[str, Span]:
    """Return the tensors by name, in the header's order. Given the size, the header is enough."""
    start = 8 + int.from_bytes(data[:8], "little")
    if start > len(data):
        raise CutShortError
    try:
        header = json.loads(data[8:start])
    except (ValueError, RecursionError) as error:
        raise MalformedError(error) from None
    if not isinstance(header, dict):
        raise MalformedError("its header is not a JSON object")
    header.pop("__metadata__", None)
    spans = {name: _span(name, entry, start)._replace(name=name) for name, entry in header.items()}
    if any(span.end > (file_bytes or len(data)) for span in spans.values()):
        raise CutShortError
    return spans


def _span(name: str, entry: object, start: int) -> Span:
    match entry:
        case {"dtype": str(dtype), "shape": shape, "data_offsets": [first, last]}:
            if is_shape((first, last)) and first <= last:
                return span_of(start + first, last - first, DTYPES.get(dtype, BYTE), shape)
    raise MalformedError(f"{name!r:.80} has no valid dtype, shape and data_offsets")
