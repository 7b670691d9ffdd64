"""A run of consecutive observations, in the form in which it is uploaded and stored."""

import struct

import numpy as np
from numpy.typing import NDArray

from edge_pulse.errors import MessageError

RUN_FORMAT = 1
MAX_RUN_STEPS = 32
MAX_RUN_VALUES = 4096

_MAGIC = b"EPOB"
_HEADER = struct.Struct("<4sBBH")  # magic, format, steps, values in each
MAX_RUN_BYTES = _HEADER.size + 4 * MAX_RUN_VALUES

Run = NDArray[np.float32]  # one row for each step


def encode_run(run: Run) -> bytes:
    return _HEADER.pack(_MAGIC, RUN_FORMAT, *run.shape) + run.astype("<f4").tobytes()


def decode_run(data: bytes) -> Run:
    """Return finite values, or raise MessageError."""
    if len(data) < _HEADER.size or not data.startswith(_MAGIC):
        raise MessageError("it is not a run of observations")
    _, found, steps, size = _HEADER.unpack_from(data)
    if found != RUN_FORMAT:
        raise MessageError(
            f"it has format {found} and this edge-pulse reads {RUN_FORMAT}; upgrade edge-pulse"
        )
    if steps > MAX_RUN_STEPS or not 0 < steps * size <= MAX_RUN_VALUES:
        raise MessageError(f"it claims {steps} observations of {size} values, which no run has")
    if len(data) != _HEADER.size + 4 * steps * size:
        raise MessageError("its length does not match its sizes")
    run = np.frombuffer(data, "<f4", offset=_HEADER.size).astype(np.float32).reshape(steps, size)
    if not np.isfinite(run).all():
        raise MessageError("one of its values is not finite")
    return run
