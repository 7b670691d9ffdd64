"""A run of unsigned integers of known length, as plain fields, a Rice code or a pcodec page."""

import math

import numpy as np
from pcodec import ChunkConfig, DeltaSpec, ModeSpec, PagingSpec, wrapped

from edge_pulse.codec import bits
from edge_pulse.codec.dtypes import Array
from edge_pulse.codec.wire import Reader, damaged, varint

# The first byte is twice the method, plus 1 if every value was lowered by 1.
_MOST_FIELD_BITS = 32  # methods 0 to 32: plain fields of that width
_RICE = 33  # methods 33 to 96: Rice codes with 0 to 63 low bits
_PCODEC = 97

_LEAST_PCODEC_COUNT = 160  # below this its table costs more than it saves
_MOST_RICE_COUNT = 1024  # above this the table is nearly free
_MOST_COUNTED_BITS = 8  # a histogram prices values this narrow
_LEAST_PAGE_BITS = 8 * 24  # a page's table and coder states
_PAGE_COUNT = 1 << 16  # keeps each call into pcodec near a millisecond
_PCODEC_FORMAT = b"\x04\x01"
# Classic mode without deltas. Other modes size buffers from the stream, so this byte is never
# sent: the decoder supplies it.
_PCODEC_CLASSIC = b"\x00"
_PCODEC_CONFIG = ChunkConfig(
    mode_spec=ModeSpec.classic(),
    delta_spec=DeltaSpec.no_op(),
    paging_spec=PagingSpec.equal_pages_up_to(_PAGE_COUNT),
)


def write_integers(values: Array) -> bytes:
    count = values.size
    lowered = int(np.count_nonzero(values) == count)
    if lowered:
        values = values - 1
    width = int(values.max()).bit_length()
    best_bits, method = count * width, width
    if width > _MOST_FIELD_BITS:
        best_bits, method = count * (width + 1), _RICE + width - 1
    # Against plain fields of several bits pcodec nearly always wins, so it needs no estimate.
    most_counted = _PAGE_COUNT if width == 1 else _MOST_RICE_COUNT
    is_counted = 0 < width <= _MOST_COUNTED_BITS and _LEAST_PCODEC_COUNT <= count <= most_counted
    histogram = np.bincount(values.astype(np.intp)) if is_counted else None
    if width > 1 and count <= _MOST_RICE_COUNT:
        rice_bits, low_bits = (
            _best_rice(values, width) if histogram is None else _best_counted_rice(histogram)
        )
        if rice_bits + 8 < best_bits:
            best_bits, method = rice_bits, _RICE + low_bits
    if (
        width
        and count >= _LEAST_PCODEC_COUNT
        and (histogram is None or _least_pcodec_bits(histogram, count) < best_bits)
    ):
        pages = b"".join(
            _write_page(values[start : start + _PAGE_COUNT])
            for start in range(0, count, _PAGE_COUNT)
        )
        if 8 * len(pages) < best_bits:
            return bytes([2 * _PCODEC + lowered]) + pages
    head = bytes([2 * method + lowered])
    if method <= _MOST_FIELD_BITS:
        return head + bits.write_even_fields(values, width)
    return head + bits.write_rice(values.astype(np.uint64), method - _RICE)


def _least_pcodec_bits(histogram: Array, count: int) -> float:
    """Return the values' entropy plus a page's overhead, which costs far less than a trial."""
    seen = histogram[histogram > 0]
    return count * math.log2(count) - float((seen * np.log2(seen)).sum()) + _LEAST_PAGE_BITS


def _rice_table() -> Array:
    """Return the bits that a Rice code spends, by its low bits and by value."""
    low_bits = np.arange(_MOST_COUNTED_BITS)[:, None]
    quotients = np.arange(1 << _MOST_COUNTED_BITS) >> low_bits
    escaped = bits.RICE_ESCAPE + _MOST_COUNTED_BITS - low_bits
    return np.where(quotients < bits.RICE_ESCAPE, quotients, escaped) + low_bits + 1


_RICE_BITS = _rice_table()


def _best_counted_rice(histogram: Array) -> tuple[int, int]:
    sizes = (_RICE_BITS[:, : histogram.size] @ histogram).tolist()
    return min(sizes), sizes.index(min(sizes))


def _best_rice(values: Array, width: int) -> tuple[int, int]:
    """Return the size in bits and the low bits of the best Rice code near the median."""
    ordered = np.sort(values)
    low_bits = max(int(ordered[values.size // 2]).bit_length() - 1, 0)
    quotients = ordered >> low_bits
    kept = int(quotients.searchsorted(bits.RICE_ESCAPE))
    unary_bits = int(quotients[:kept].sum())
    escape_bits = (values.size - kept) * (bits.RICE_ESCAPE + width - low_bits)
    # One more low bit about halves the quotients.
    wider_bits = (unary_bits - kept // 2) // 2 + values.size
    if wider_bits < unary_bits and low_bits < 63:
        low_bits, unary_bits = low_bits + 1, wider_bits - values.size
    return values.size * (low_bits + 1) + unary_bits + escape_bits, low_bits


def read_integers(reader: Reader, count: int, dtype: np.dtype[np.generic]) -> Array:
    method, lowered = divmod(reader.byte(), 2)
    if method <= _MOST_FIELD_BITS:
        values = bits.read_even_fields(reader, count, method)
    elif method < _PCODEC:
        values = bits.read_rice(reader, count, method - _RICE)
    elif method == _PCODEC:
        values = np.empty(count, f"u{max(dtype.itemsize, 2)}")
        for start in range(0, count, _PAGE_COUNT):
            _read_page(reader, values[start : start + _PAGE_COUNT])
    else:
        raise damaged("an integer code is unknown")
    if lowered:
        values += 1
    return values.astype(dtype, copy=False)


def _write_page(values: Array) -> bytes:
    values = values.astype(f"u{max(values.itemsize, 2)}", copy=False)
    chunk = wrapped.FileCompressor().chunk_compressor(values, _PCODEC_CONFIG)
    page: bytes = chunk.write_meta()[len(_PCODEC_CLASSIC) :] + chunk.write_page(0)
    return varint(len(page)) + page


def _read_page(reader: Reader, out: Array) -> None:
    data = _PCODEC_CLASSIC + reader.take(reader.varint(2 * out.nbytes + 4096))
    try:
        file, _ = wrapped.FileDecompressor.new(_PCODEC_FORMAT)
        chunk, table_bytes = file.chunk_decompressor(data, f"u{8 * out.itemsize}")
        chunk.read_page_into(data[table_bytes:], out.size, out)
    except BaseException as error:
        # A Rust panic is a BaseException, of a class that cannot be imported.
        if isinstance(error, RuntimeError) or type(error).__name__ == "PanicException":
            raise damaged("pcodec refused a page") from None
        raise
