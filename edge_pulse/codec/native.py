"""The compiled codec, through ctypes. Its calls do not hold the interpreter lock."""

import ctypes
from functools import cache
from pathlib import Path

import numpy as np

from edge_pulse.codec.c import build
from edge_pulse.codec.dtypes import BLOCK_WORDS, Array
from edge_pulse.codec.wire import Reader, damaged

_DOES_NOT_FIT, _NO_MEMORY = -1, -2
_SPARE_BYTES = 16


class Native:
    """Has the two functions of `moves/block.py`, and gives the same results."""

    def __init__(self, variant: str, path: Path) -> None:
        self.variant = variant
        self.library = ctypes.CDLL(str(path))
        block = [ctypes.c_void_p] * 2 + [ctypes.c_uint32] * 4 + [ctypes.c_void_p]
        self._write, self._read = self.library.write_moves, self.library.read_moves
        self._write.argtypes, self._read.argtypes = block, [*block, ctypes.c_uint32]
        self._write.restype = self._read.restype = ctypes.c_int64

    def write_moves(self, old: Array, new: Array, columns: int, mantissa_bits: int) -> bytes | None:
        out = np.empty(new.nbytes + _SPARE_BYTES, np.uint8)
        size = self._write(*_block(old, new, columns, mantissa_bits), out.ctypes.data)
        if size == _NO_MEMORY:
            raise MemoryError
        return None if size == _DOES_NOT_FIT else out[:size].tobytes()

    def read_moves(
        self, reader: Reader, old: Array, new: Array, columns: int, mantissa_bits: int
    ) -> None:
        body = np.frombuffer(reader.peek(new.nbytes), np.uint8)
        size = self._read(*_block(old, new, columns, mantissa_bits), body.ctypes.data, body.size)
        if size == _NO_MEMORY:
            raise MemoryError
        if size == _DOES_NOT_FIT:
            raise damaged("a block's moves do not fit it")
        reader.take(size)


def _block(old: Array, new: Array, columns: int, mantissa_bits: int) -> tuple[int, ...]:
    # C trusts these, so a mistake here must not reach it.
    fits = old.dtype == new.dtype and old.size == new.size and not new.size % columns
    fits = fits and 0 < new.size <= BLOCK_WORDS and new.itemsize in (1, 2, 4)
    if not (fits and old.flags.c_contiguous and new.flags.c_contiguous):
        raise ValueError("the old and new words are not those of one block")
    return old.ctypes.data, new.ctypes.data, new.size, columns, new.itemsize, mantissa_bits


@cache
def builds() -> list[Native]:
    """Return the builds that this processor can run, the fastest last. There may be none."""
    found: list[Native] = []
    for variant in build.variants(build.MACHINE):
        if variant == "avx2" and not found[0].library.has_avx2():
            break
        try:
            found.append(Native(variant, build.library(build.MACHINE, variant)))
        except OSError:
            break
    return found
