"""Finds the tensors in a zip's uncompressed entries."""

import io
import struct
import zipfile
from collections.abc import Iterable
from contextlib import suppress

from edge_pulse.containers import hdf5
from edge_pulse.containers.spans import CutShortError, MalformedError, Span
from edge_pulse.containers.torch_zip import find_storages

_MAGIC = b"PK\x03\x04"
_LOCAL_HEADER = struct.Struct("<26xHH")  # ends with the lengths of the name and the extra field


def resembles(data: bytes) -> bool:
    return data.startswith(_MAGIC)


def find_spans(data: bytes) -> list[Span]:
    entries = _stored_entries(data)
    spans = list(find_storages(data, entries))
    for _, place in sorted(entries.items()):
        with suppress(MalformedError):
            spans += [s._replace(offset=place.start + s.offset) for s in _inside(data, place)]
    return spans


def _inside(data: bytes, place: slice) -> Iterable[Span]:
    """Stable-Baselines3 keeps torch archives inside a plain zip, and Keras an HDF5 file."""
    if data.startswith(_MAGIC, place.start, place.stop):
        inner = data[place]
        return find_storages(inner, _stored_entries(inner))
    if data.startswith(hdf5.MAGIC, place.start, place.stop):
        return hdf5.find_spans(memoryview(data)[place])
    return ()


def _stored_entries(data: bytes) -> dict[str, slice]:
    """Return where the uncompressed entries lie. They do not overlap, so work stays linear."""
    try:
        if not zipfile.is_zipfile(io.BytesIO(data)):
            raise CutShortError
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            infos = sorted(archive.infolist(), key=lambda info: info.header_offset)
    except (zipfile.BadZipFile, NotImplementedError, ValueError, OverflowError, struct.error):
        raise MalformedError from None
    if infos and infos[0].header_offset > 0:
        raise CutShortError  # the directory that was found is that of an archive inside
    entries, end = {}, 0
    for info in infos:
        if not end <= info.header_offset <= len(data) - _LOCAL_HEADER.size:
            raise MalformedError
        lengths = _LOCAL_HEADER.unpack_from(data, info.header_offset)
        start = info.header_offset + _LOCAL_HEADER.size + sum(lengths)
        end = start + info.compress_size
        if end > len(data):
            raise MalformedError
        if info.compress_type == zipfile.ZIP_STORED:
            entries[info.filename] = slice(start, end)
    return entries
