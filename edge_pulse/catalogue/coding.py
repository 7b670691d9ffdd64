"""The codec as the catalogue uses it. A lack of memory is a MemoryError, and never damage."""

from edge_pulse import codec
from edge_pulse.codec import TensorSet
from edge_pulse.codec.dtypes import FLOAT8
from edge_pulse.codec.threads import usable_threads
from edge_pulse.errors import NoMemoryError

ANY_SIZE = 2**62  # our own patches; the size was checked when they were published
_FLOAT8_FORMAT = 3


def least_format_of(content: TensorSet) -> int:
    """The oldest patch format that can carry it."""
    has_float8 = any(array.dtype in FLOAT8 for array in content.values())
    return _FLOAT8_FORMAT if has_float8 else codec.OLDEST_FORMAT


def encode(old: TensorSet, new: TensorSet, newest_format: int) -> bytes:
    """In a later format only if the content leaves no choice."""
    newest_format = max(newest_format, least_format_of(new))
    try:
        return codec.encode(old, new, threads=usable_threads(), newest_format=newest_format)
    except NoMemoryError as error:
        raise MemoryError(str(error)) from None


def decode(old: TensorSet, patch: bytearray) -> TensorSet:
    try:
        return codec.decode(old, patch, max_bytes=ANY_SIZE)
    except NoMemoryError as error:
        raise MemoryError(str(error)) from None
