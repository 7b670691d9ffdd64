"""Finds NaN and infinities in blocks, so that no temporary is large and other threads run."""

from collections.abc import Callable
from functools import cache
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

_BLOCK_VALUES = 2**17
# NumPy tests floats of 16 bits or fewer one at a time, and their bits many at a time.
_INFINITY_BITS = {np.dtype(ml_dtypes.bfloat16): 0x7F80, np.dtype(np.float16): 0x7C00}

_Test = Callable[[NDArray[Any]], NDArray[np.bool_]]


def has_nan(array: NDArray[Any]) -> bool:
    if infinity := _INFINITY_BITS.get(array.dtype):
        return _any(lambda block: block & 0x7FFF > infinity, array.view(np.uint16))
    return _any_value(np.isnan, array)


def all_finite(array: NDArray[Any]) -> bool:
    if infinity := _INFINITY_BITS.get(array.dtype):
        return not _any(lambda block: block & infinity == infinity, array.view(np.uint16))
    return not _any_value(_is_not_finite, array)


def _is_not_finite(block: NDArray[Any]) -> NDArray[np.bool_]:
    return np.asarray(~np.isfinite(block))


def _any_value(test: _Test, array: NDArray[Any]) -> bool:
    if array.dtype.kind in "biu":
        return False
    if array.itemsize > 1:
        return _any(test, array)
    words = array.view(np.uint8)
    return any(_any(code.__eq__, words) for code in _codes(test, array.dtype))


@cache
def _codes(test: _Test, dtype: np.dtype[Any]) -> list[NDArray[np.uint8]]:
    """The few values of a float8 type that pass the test. Each type has its own."""
    codes = np.arange(256, dtype=np.uint8)
    with np.errstate(invalid="ignore"):
        return list(codes[test(codes.view(dtype).astype(np.float32))].reshape(-1, 1))


def _any(test: _Test, array: NDArray[Any]) -> bool:
    flat = array.reshape(-1)
    with np.errstate(invalid="ignore"):
        return any(
            test(flat[start : start + _BLOCK_VALUES]).any()
            for start in range(0, flat.size, _BLOCK_VALUES)
        )
