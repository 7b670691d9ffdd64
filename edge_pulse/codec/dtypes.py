"""The dtypes that a patch can carry, and how each is seen as unsigned words."""

from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

BLOCK_WORDS = 1 << 19  # the most that are coded together

_BIG_ENDIAN = 32
_FIRST_FLOAT8_CODE = 19
# By mantissa bits. The last has no sign, and is coded as an integer.
_FLOAT8_NAMES = {"e4m3fn": 3, "e5m2": 2, "e4m3fnuz": 3, "e5m2fnuz": 2, "e8m0fnu": 0}
FLOAT8 = {np.dtype(getattr(ml_dtypes, f"float8_{n}")): bits for n, bits in _FLOAT8_NAMES.items()}
# By the name that torch and ml_dtypes share.
NOT_IN_NUMPY = {dtype.name: dtype for dtype in (np.dtype(ml_dtypes.bfloat16), *FLOAT8)}


@dataclass(frozen=True)
class Layout:
    code: int
    dtype: np.dtype[Any]
    word: np.dtype[Any]  # unsigned, in the dtype's byte order
    mantissa_bits: int  # 0 where the words are coded as integers


def _layouts() -> list[Layout]:
    # dtype, bytes in a word, mantissa bits. The position is the wire code.
    rows: list[tuple[Any, int, int]] = [
        ("?", 1, 0),
        *((f"{kind}{size}", size, 0) for kind in "ui" for size in (1, 2, 4, 8)),
        ("f2", 2, 10),
        ("f4", 4, 23),
        ("f8", 8, 52),
        ("c8", 4, 23),
        ("c16", 8, 52),
        (ml_dtypes.bfloat16, 2, 7),
    ]
    coded = dict(enumerate(rows))
    coded |= enumerate(((dtype, 1, bits) for dtype, bits in FLOAT8.items()), _FIRST_FLOAT8_CODE)
    # x86's and ARM's long doubles fill 16 bytes with different formats, so their codes differ.
    long_code = {63: 15, 112: 17}.get(np.finfo(np.longdouble).nmant)
    if long_code and np.dtype(np.longdouble).itemsize == 16:
        coded |= {long_code: (np.longdouble, 8, 0), long_code + 1: (np.clongdouble, 8, 0)}
    layouts = []
    for code, (name, word_bytes, mantissa_bits) in coded.items():
        dtype, word = np.dtype(name), np.dtype(f"u{word_bytes}")
        layouts.append(Layout(code, dtype, word, mantissa_bits))
        if word_bytes > 1 and name is not ml_dtypes.bfloat16:
            swapped = dtype.newbyteorder(), word.newbyteorder()
            layouts.append(Layout(code + _BIG_ENDIAN, *swapped, mantissa_bits))
    return layouts


BY_CODE = {layout.code: layout for layout in _layouts()}
BY_DTYPE = {layout.dtype: layout for layout in BY_CODE.values()}


def words_of(array: Array) -> Array:
    """Return a flat unsigned view of a C-contiguous array."""
    return array.reshape(-1).view(BY_DTYPE[array.dtype].word)
