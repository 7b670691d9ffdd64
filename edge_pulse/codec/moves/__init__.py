"""Format 3's coding of a block against its old words. These files are the reference for `c/`."""

import os
from typing import Protocol

from edge_pulse.codec import native
from edge_pulse.codec.dtypes import Array
from edge_pulse.codec.moves import block
from edge_pulse.codec.wire import Reader

MOST_WORD_BYTES = 4
CHOICE_VARIABLE = "EDGE_PULSE_CODEC"


class Coder(Protocol):
    def write_moves(
        self, old: Array, new: Array, columns: int, mantissa_bits: int
    ) -> bytes | None: ...

    def read_moves(
        self, reader: Reader, old: Array, new: Array, columns: int, mantissa_bits: int
    ) -> None: ...


def coder() -> Coder:
    """Return the fastest native build, or else the NumPy code."""
    builds = [] if os.environ.get(CHOICE_VARIABLE) == "numpy" else native.builds()
    return builds[-1] if builds else block
