"""Which patch format a release needs."""

from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np

from edge_pulse import codec
from edge_pulse.codec import EMPTY, TensorSet
from edge_pulse.codec.threads import usable_threads
from edge_pulse.errors import PatchError


def least_format_of(content: TensorSet) -> int:
    """The oldest format that can carry it."""
    dtypes = {array.dtype for array in content.values()}
    return max(map(_least_format_for, dtypes), default=codec.OLDEST_FORMAT)


def encode(old: TensorSet, new: TensorSet, newest_format: int) -> bytes:
    """In a later format only if the content leaves no choice."""
    newest_format = max(newest_format, least_format_of(old), least_format_of(new))
    return codec.encode(old, new, threads=usable_threads(), newest_format=newest_format)


@cache
def _least_format_for(dtype: np.dtype[Any]) -> int:
    sample = TensorSet({"": np.zeros(1, dtype)})
    for number in range(codec.OLDEST_FORMAT, codec.NEWEST_FORMAT):
        with suppress(PatchError):
            codec.encode(EMPTY, sample, newest_format=number)
            return number
    return codec.NEWEST_FORMAT
