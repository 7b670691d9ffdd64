"""A whole patch: a header, a directory, then one record for each tensor that changed."""

import io
from collections.abc import Mapping

import numpy as np

from edge_pulse.codec.blocks import Mode, read_blocks, write_blocks
from edge_pulse.codec.directory import Entry, read_directory, write_directory
from edge_pulse.codec.dtypes import Array
from edge_pulse.codec.tensors import MAX_TENSORS, TensorSet
from edge_pulse.codec.wire import Bytes, Reader, damaged, varint
from edge_pulse.errors import NoMemoryError, PatchError, TooLargeError

DEFAULT_MAX_BYTES = 4 << 30

_MAGIC = 0xED
_VERSION = 1
_BASE_CHECK_BYTES = 4
_RESULT_CHECK_BYTES = 16
_MODES = 16


def encode_patch(old: Mapping[str, object], new: Mapping[str, object]) -> bytes:
    """Return a patch that turns `old` into `new` bit for bit. With `old={}` it is a snapshot.

    Values are NumPy arrays or scalars, or torch tensors on any device.
    """
    return encode(TensorSet(old), TensorSet(new))


def apply_patch(
    old: Mapping[str, object], patch: Bytes, *, max_bytes: int = DEFAULT_MAX_BYTES
) -> dict[str, Array]:
    """Return the patched tensors as new, writable arrays in order of name. `old` is left alone.

    Raises PatchError if the patch is damaged, was made for another base, or would give more than
    `max_bytes` of tensors.
    """
    new, unshared = _decode(TensorSet(old), patch, max_bytes)
    return {name: unshared[name] if name in unshared else new[name].copy() for name in new}


def encode(old: TensorSet, new: TensorSet) -> bytes:
    """Return the patch from `old` to `new`. The same sets always give the same bytes."""
    # A join would hold the patch twice, and a growing buffer is copied with the GIL held.
    # Reserved pages cost nothing until they are written.
    out = io.BytesIO(bytes(new.nbytes))
    out.write(bytes([_MAGIC, _VERSION]))
    out.write(old.digest[:_BASE_CHECK_BYTES] + new.digest[:_RESULT_CHECK_BYTES])
    out.write(write_directory(old, new))
    sources = {old.hash_of(name): (Mode.SAME_AS_BASE, index) for index, name in enumerate(old)}
    skipped = 0
    for index, (name, array) in enumerate(new.items()):
        content = new.hash_of(name)
        if not array.size or (name in old and old.hash_of(name) == content):
            skipped += 1
            continue
        if content in sources:
            mode, source = sources[content]
            out.write(varint(skipped * _MODES + mode) + varint(source))
        else:
            sources[content] = Mode.SAME_AS_EARLIER, index
            for mode, body in write_blocks(old.get(name), array):
                out.write(varint(skipped * _MODES + mode))
                out.write(body)
                skipped = 0
        skipped = 0
    out.truncate()
    return out.getvalue()


def decode(old: TensorSet, patch: Bytes, *, max_bytes: int = DEFAULT_MAX_BYTES) -> TensorSet:
    """Return the verified result of a patch. It shares its unchanged tensors with `old`."""
    return _decode(old, patch, max_bytes)[0]


def _decode(old: TensorSet, patch: Bytes, max_bytes: int) -> tuple[TensorSet, dict[str, Array]]:
    """Return the result, and writable views of the arrays that were allocated for it."""
    if not isinstance(patch, Bytes):
        raise PatchError(f"got a {type(patch).__name__} for a patch; pass encode_patch's bytes")
    reader = Reader(patch)
    result_check = _read_header(reader, old)
    entries = read_directory(reader, old)
    claimed_bytes = sum(entry.nbytes for entry in entries.values())
    if claimed_bytes > max_bytes:
        raise TooLargeError(
            f"the patch is too large: it decodes to {claimed_bytes} bytes, and the limit is "
            f"{max_bytes}; raise max_bytes if that size is expected"
        )
    try:
        new, allocated = _read_records(reader, old, entries)
    except MemoryError:
        raise NoMemoryError(
            f"the patch is too large: there is no memory for its {claimed_bytes} bytes"
        ) from None
    if new.digest[:_RESULT_CHECK_BYTES] != result_check:
        raise damaged("the result has the wrong digest")
    return new, allocated


def _read_header(reader: Reader, old: TensorSet) -> bytes:
    magic, version = reader.take(2)
    if magic != _MAGIC or not version:
        raise damaged("it does not start like a patch")
    if version > _VERSION:
        raise PatchError(
            f"the patch has the newer format {version}, and this edge-pulse reads {_VERSION}; "
            "upgrade edge-pulse"
        )
    if reader.take(_BASE_CHECK_BYTES) != old.digest[:_BASE_CHECK_BYTES]:
        raise PatchError(
            "the patch was made for another base; apply it to the tensors that it was encoded "
            "from, or use a snapshot"
        )
    return bytes(reader.take(_RESULT_CHECK_BYTES))


def _read_records(
    reader: Reader, old: TensorSet, entries: dict[str, Entry]
) -> tuple[TensorSet, dict[str, Array]]:
    names, old_names = list(entries), list(old)
    allocated: dict[str, Array] = {}
    arrays: dict[str, Array] = {}
    from_base: dict[str, str] = {}
    index = -1
    while not reader.at_end:
        skipped, mode = divmod(reader.varint(MAX_TENSORS * _MODES), _MODES)
        index += skipped + 1
        if index >= len(names) or not entries[names[index]].nbytes:
            raise damaged("a record has no tensor")
        name = names[index]
        entry = entries[name]
        if mode == Mode.SAME_AS_BASE:
            from_base[name] = old_names[reader.varint(len(old) - 1)]
            arrays[name] = _reinterpret(old[from_base[name]], entry)
        elif mode == Mode.SAME_AS_EARLIER:
            arrays[name] = _reinterpret(allocated.get(names[reader.varint(index - 1)]), entry)
        else:
            arrays[name] = allocated[name] = np.empty(entry.shape, entry.layout.dtype)
            read_blocks(reader, mode, old.get(name), arrays[name])
    for name, entry in entries.items():
        if not entry.nbytes:
            arrays[name] = np.empty(entry.shape, entry.layout.dtype)
        elif name not in arrays:
            from_base[name] = name
            arrays[name] = _reinterpret(old.get(name), entry)
    new = TensorSet(arrays)
    for name, old_name in from_base.items():
        if Entry.of(old[old_name]) == entries[name]:
            new.share(name, old, old_name)
    return new, allocated


def _reinterpret(source: Array | None, entry: Entry) -> Array:
    if source is None or source.nbytes != entry.nbytes:
        raise damaged("a tensor has no source of its size")
    return source.reshape(-1).view(np.uint8).view(entry.layout.dtype).reshape(entry.shape)
