"""The layout, which says where pieces go back into files. It knows nothing of containers.

Each piece is used exactly once, so files are never larger than their parts.
"""

import io
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from edge_pulse.codec.dtypes import Array
from edge_pulse.codec.tensors import bytes_of
from edge_pulse.codec.wire import Reader, varint
from edge_pulse.containers.file_names import MAX_FILES, MAX_PATH_BYTES, check_file_names
from edge_pulse.errors import EdgePulseError, PatchError

_VERSION = 1


class Cut(NamedTuple):
    gap_bytes: int  # of the rest, since the piece before
    piece: str


class SplitFile(NamedTuple):
    name: str
    rest: str  # the piece that holds whatever lies between the others
    cuts: list[Cut]


class Parts(NamedTuple):
    wholes: Mapping[str, Array]  # by file name
    pieces: Mapping[str, Array]
    layout: Array | None  # None if every file is whole


def write_layout(files: Sequence[SplitFile], pieces: Mapping[str, Array]) -> Array:
    numbers = {piece: varint(number) for number, piece in enumerate(sorted(pieces))}
    out = [bytes([_VERSION]), varint(len(files))]
    for name, rest, cuts in files:
        out += varint(len(name.encode())), name.encode(), numbers[rest], varint(len(cuts))
        out += (varint(cut.gap_bytes) + numbers[cut.piece] for cut in cuts)
    return np.frombuffer(b"".join(out), np.uint8)


def join_files(parts: Parts) -> dict[str, bytes]:
    """Return the files in order of name. Names and layout are checked before any is allocated."""
    split = read_layout(parts.layout, parts.pieces)
    check_file_names([*parts.wholes, *(file.name for file in split)])
    stretches = {name: [bytes_of(array)] for name, array in parts.wholes.items()}
    stretches |= {file.name: list(_stretches(file, parts.pieces)) for file in split}
    try:
        return {name: _joined(stretches[name]) for name in sorted(stretches)}
    except MemoryError:
        raise EdgePulseError("there is no memory for the release's files") from None


def read_layout(layout: Array | None, pieces: Mapping[str, Array]) -> list[SplitFile]:
    if layout is None:
        if pieces:
            raise _damaged("it is missing")
        return []
    reader, labels, unused = Reader(bytes_of(layout).data), sorted(pieces), set(pieces)

    def read_piece() -> str:
        piece = labels[reader.varint(len(labels) - 1)]
        if piece not in unused:
            raise _damaged("it uses a piece twice")
        unused.remove(piece)
        return piece

    def read_file() -> SplitFile:
        name = str(reader.take(reader.varint(MAX_PATH_BYTES)), "utf-8")
        file = SplitFile(name, read_piece(), [])
        left_bytes = pieces[file.rest].nbytes
        for _ in range(reader.varint(len(unused))):
            file.cuts.append(Cut(reader.varint(left_bytes), read_piece()))
            left_bytes -= file.cuts[-1].gap_bytes
        return file

    try:
        if (version := reader.byte()) != _VERSION:
            raise EdgePulseError(
                f"the release's files have layout format {version}, and this edge-pulse reads "
                f"{_VERSION}; upgrade edge-pulse"
            )
        files = [read_file() for _ in range(reader.varint(MAX_FILES))]
    except PatchError:
        raise _damaged("it ends early, or a number is out of range") from None
    except UnicodeDecodeError:
        raise _damaged("a name is not UTF-8") from None
    if unused or not reader.at_end:
        raise _damaged("something is left over")
    return files


def _stretches(file: SplitFile, pieces: Mapping[str, Array]) -> Iterator[Array]:
    rest = bytes_of(pieces[file.rest])
    for gap_bytes, piece in file.cuts:
        yield rest[:gap_bytes]
        yield bytes_of(pieces[piece])
        rest = rest[gap_bytes:]
    yield rest


def _joined(stretches: list[Array]) -> bytes:
    """NumPy copies without the GIL, which `tobytes` and `join` hold throughout."""
    # BytesIO lends out its bytes for writing, and then hands them over without a copy.
    out = io.BytesIO(bytes(sum(stretch.size for stretch in stretches)))
    np.concatenate(stretches, out=np.frombuffer(out.getbuffer(), np.uint8))
    return out.getvalue()


def _damaged(detail: str) -> EdgePulseError:
    return EdgePulseError(
        f"the layout of the release's files is damaged ({detail}); publish the files again"
    )
