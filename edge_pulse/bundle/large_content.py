"""A content that a device cannot afford to hold twice."""

from types import SimpleNamespace

import numpy as np

from edge_pulse.bundle.memory import Headroom, trim_heap
from edge_pulse.codec import TensorSet
from edge_pulse.codec.dtypes import Array
from edge_pulse.codec.tensors import bytes_of
from edge_pulse.containers.file_names import check_file_names
from edge_pulse.containers.layout import SplitFile, read_layout

LARGE_BYTES = 16 * 2**20
_TRIM_EVERY_BYTES = 8 * 2**20


class LargeContent(TensorSet):
    """Its owner can free its tensors, or have them share memory with the files that they make."""

    def __init__(self, content: TensorSet) -> None:
        super().__init__({})
        self._arrays, self.hashes = dict(content), content.hashes

    def clear(self) -> None:
        vars(self).clear()  # with what was known of the tensors
        super().__init__({})

    def joined_files(self, whole: str, piece: str, layout: Array | None) -> dict[str, bytes]:
        """Like `join_files`, given the prefixes of the parts' names. Each part is then a view."""
        split = read_layout(layout, named(self, piece))
        wholes = list(named(self, whole))
        check_file_names([*wholes, *(file.name for file in split)])
        headroom = Headroom()
        files = {name: self._whole_file(whole + name, headroom) for name in wholes}
        files |= {file.name: self._split_file(file, piece, headroom) for file in split}
        return dict(sorted(files.items()))

    def _whole_file(self, name: str, headroom: Headroom) -> bytes:
        owner: object = self[name]
        while isinstance(owner, np.ndarray):
            owner = owner.base
        if isinstance(owner, bytes) and len(owner) == self[name].nbytes:
            return owner  # the release before had the same file
        file = _Joiner(self[name].nbytes, headroom)
        self._arrays[name] = file.add(self[name])
        return file.data

    def _split_file(self, layout: SplitFile, prefix: str, headroom: Headroom) -> bytes:
        rest = bytes_of(self[prefix + layout.rest])
        size = rest.size + sum(self[prefix + cut.piece].nbytes for cut in layout.cuts)
        file = _Joiner(size, headroom)
        for gap_bytes, piece in layout.cuts:
            file.add(rest[:gap_bytes])
            self._arrays[prefix + piece] = file.add(self[prefix + piece])
            rest = rest[gap_bytes:]
        file.add(rest)
        return file.data


def named(content: TensorSet, prefix: str) -> dict[str, Array]:
    """The tensors whose names have this prefix, without it."""
    return {name.removeprefix(prefix): content[name] for name in content if name.startswith(prefix)}


class _Joiner:
    """Fills new bytes, whose pages cost nothing until they are written, without the GIL."""

    def __init__(self, size: int, headroom: Headroom) -> None:
        self.data, self._end, self._headroom = bytes(size), 0, headroom
        self._readable = np.frombuffer(self.data, np.uint8)
        self._writable = writable_view(self._readable)  # nobody else has these bytes yet

    def add(self, part: Array) -> Array:
        """Copy it in, and return the copy."""
        span = slice(self._end, self._end + part.nbytes)
        if span.stop // _TRIM_EVERY_BYTES > span.start // _TRIM_EVERY_BYTES:
            trim_heap()  # of the parts that were moved
        self._headroom.require(part.nbytes)  # the release before may keep the part
        self._writable[span], self._end = bytes_of(part), span.stop
        return self._readable[span].view(part.dtype).reshape(part.shape)


def writable_view(array: Array) -> Array:
    """Of a plain NumPy dtype only. Whoever takes it must keep the array's promises."""
    address, _ = array.__array_interface__["data"]
    interface = array.__array_interface__ | {"data": (address, False)}
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=array))
