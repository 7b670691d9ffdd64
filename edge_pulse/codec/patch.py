"""A whole patch: a header, a directory, then one record for each tensor that changed."""

import io
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import IO, NamedTuple, TypeVar

import numpy as np

from edge_pulse.codec import gpu
from edge_pulse.codec.blocks import Coded, Mode, Tensor, block_writers, read_blocks
from edge_pulse.codec.directory import Entry, read_directory, write_directory
from edge_pulse.codec.dtypes import FLOAT8, Array
from edge_pulse.codec.formats import MOVES_FORMAT, NEWEST_FORMAT, OLDEST_FORMAT
from edge_pulse.codec.tensors import EMPTY, MAX_TENSORS, Hashes, TensorSet, bytes_of
from edge_pulse.codec.threads import Background, usable_threads
from edge_pulse.codec.trees import named_tensors
from edge_pulse.codec.wire import Bytes, Reader, damaged, varint
from edge_pulse.errors import NoMemoryError, PatchError, TooLargeError

DEFAULT_MAX_BYTES = 4 << 30

_MAGIC = 0xED
_BASE_CHECK_BYTES = 4
_RESULT_CHECK_BYTES = 16
_HEADER_BYTES = 2 + _BASE_CHECK_BYTES + _RESULT_CHECK_BYTES
_MODES = 16
_LEAST_UNCHECKED_BYTES = 16 << 20

_SKETCH_BYTES = 64

_File = TypeVar("_File", bound=IO[bytes])


def encode_patch(old: object, new: object, *, newest_format: int = NEWEST_FORMAT) -> bytes:
    """Return a patch that turns `old` into `new` bit for bit. With `old={}` it is a snapshot.

    Each is a mapping or nested tree of any framework's tensors, or a torch or Keras model. With
    `newest_format=2`, edge-pulse 0.1.0 can apply the patch. The tensors are not copied: if one
    changes during the call, `apply_patch` may refuse the patch.
    """
    sets = gpu.on_host(named_tensors(old), named_tensors(new))
    return encode(*sets, threads=usable_threads(), newest_format=newest_format)


def apply_patch(
    old: object, patch: Bytes, *, max_bytes: int = DEFAULT_MAX_BYTES
) -> dict[str, Array]:
    """Return the patched tensors as new, writable arrays in order of name. `old` is left alone.

    Raises PatchError if the patch is damaged, was made for another base, or would give more than
    `max_bytes` of tensors.
    """
    new, unshared = _decode(TensorSet(named_tensors(old)), patch, max_bytes, usable_threads())
    try:
        return {name: unshared[name] if name in unshared else new[name].copy() for name in new}
    except MemoryError:
        raise NoMemoryError(f"there is no memory for the result's {new.nbytes} bytes") from None


def encode(
    old: TensorSet, new: TensorSet, *, threads: int = 1, newest_format: int = NEWEST_FORMAT
) -> bytes:
    """Return the patch from `old` to `new`. The same sets always give the same bytes."""
    # A join would hold the patch twice, and a growing buffer is copied with the GIL held.
    # Reserved pages cost nothing until they are written.
    out = encode_into(lambda size: io.BytesIO(bytes(size)), old, new, threads, newest_format)
    return out.getvalue()


def encode_into(
    open_file: Callable[[int], _File],
    old: TensorSet,
    new: TensorSet,
    threads: int,
    newest_format: int,
) -> _File:
    """Write the patch to `open_file(the changed tensors' bytes)`, and return that file."""
    version = _least_format(new, newest_format)
    try:
        changed = {name for name in new if new[name].size and not new.keeps(name, old)}
        out = open_file(sum(new[name].nbytes for name in changed))
        out.write(bytes(_HEADER_BYTES) + write_directory(old, new))
        with Background(threads) as background:
            new.start_hashing(background)
            old.start_summing(background)
            background.finish()
            records = _records(old, new, changed, has_moves=newest_format >= MOVES_FORMAT)
            for skipped, (mode, body) in background.in_order(records):
                out.write(varint(skipped * _MODES + mode))
                out.write(body)
                version = MOVES_FORMAT if mode >= Mode.MOVES else version
    except MemoryError:
        raise NoMemoryError(
            f"there is no memory to encode {new.nbytes} bytes of tensors; free some, or publish "
            "a lower precision"
        ) from None
    out.truncate()
    out.seek(0)
    out.write(_header(old, new, version))
    return out


def snapshot_parts(new: TensorSet) -> Iterator[bytes]:
    """Yield a snapshot a block at a time, for a writer that cannot hold all of it."""
    version = _least_format(new, NEWEST_FORMAT)
    yield _header(EMPTY, new, version) + write_directory(EMPTY, new)
    for write, _ in _records(EMPTY, new, {n for n in new if new[n].size}, has_moves=False):
        skipped, (mode, body) = write()
        yield varint(skipped * _MODES + mode)
        yield body


def _header(old: TensorSet, new: TensorSet, version: int) -> bytes:
    return bytes([_MAGIC, version]) + _base_check(old, version) + new.digest[:_RESULT_CHECK_BYTES]


def _least_format(new: TensorSet, newest_format: int) -> int:
    if newest_format not in range(OLDEST_FORMAT, NEWEST_FORMAT + 1):
        raise PatchError(
            f"patch format {newest_format!r} cannot be written; "
            f"choose from {OLDEST_FORMAT} to {NEWEST_FORMAT}"
        )
    name = next((name for name in new if new[name].dtype in FLOAT8), None)
    if name is not None and newest_format < MOVES_FORMAT:
        raise PatchError(
            f"tensor {name!r} is {new[name].dtype}, which patch format {newest_format} cannot "
            "carry; upgrade edge-pulse where the patch is applied, or convert the tensor"
        )
    return OLDEST_FORMAT if name is None else MOVES_FORMAT


def _records(
    old: TensorSet, new: TensorSet, changed: set[str], has_moves: bool
) -> Iterator[tuple[Callable[[], tuple[int, Coded]], int]]:
    """Yield a task for each record, with its size. It also tells how many tensors it skips."""

    def record(skipped: int, write: Callable[[], Coded]) -> tuple[int, Coded]:
        return skipped, write()

    duplicates = _Duplicates(old, new)
    skipped = 0
    for index, (name, array) in enumerate(new.items()):
        if name not in changed:
            skipped += 1
            continue
        if duplicate := duplicates.find_or_add(name, index):
            writers: Iterable[tuple[Callable[[], Coded], int]] = [(duplicate.coded, 0)]
        else:
            writers = block_writers(Tensor.of(old.get(name), array), has_moves)
        for write, size_bytes in writers:
            yield partial(record, skipped, write), size_bytes
            skipped = 0


def format_of(patch: Bytes) -> int:
    """Return the format that a reader of this patch must know. The first two bytes are enough."""
    return patch[1]


def decode(old: TensorSet, patch: Bytes, *, max_bytes: int = DEFAULT_MAX_BYTES) -> TensorSet:
    """Return the verified result of a patch. It shares its unchanged tensors with `old`.

    It uses one thread, which leaves a device's other cores to its control loop.
    """
    return _decode(old, patch, max_bytes, threads=1)[0]


def _decode(
    old: TensorSet, patch: Bytes, max_bytes: int, threads: int
) -> tuple[TensorSet, dict[str, Array]]:
    """Return the result, and writable views of the arrays that were allocated for it."""
    if not isinstance(patch, Bytes):
        raise PatchError(f"got a {type(patch).__name__} for a patch; pass encode_patch's bytes")
    reader = Reader(patch)
    version, base_check, result_check = _read_header(reader)
    # The check only explains a failure, so a large base is not read for it unless there is one.
    if old.nbytes < _LEAST_UNCHECKED_BYTES:
        _check_base(old, version, base_check)
    try:
        return _read_result(reader, old, result_check, max_bytes, threads)
    except NoMemoryError:
        raise
    except PatchError:
        _check_base(old, version, base_check)
        raise


def _read_result(
    reader: Reader, old: TensorSet, result_check: bytes, max_bytes: int, threads: int
) -> tuple[TensorSet, dict[str, Array]]:
    entries = read_directory(reader, old)
    claimed_bytes = sum(entry.nbytes for entry in entries.values())
    if claimed_bytes > max_bytes:
        raise TooLargeError(
            f"the patch is too large: it decodes to {claimed_bytes} bytes, and the limit is "
            f"{max_bytes}; raise max_bytes if that size is expected"
        )
    try:
        with Background(threads) as background:
            new, allocated = _read_records(reader, old, entries, background)
            background.finish()
            new.start_hashing(background)
            background.finish()
    except MemoryError:
        raise NoMemoryError(
            f"the patch is too large: there is no memory for its {claimed_bytes} bytes"
        ) from None
    if new.digest[:_RESULT_CHECK_BYTES] != result_check:
        raise damaged("the result has the wrong digest")
    return new, allocated


def _base_check(old: TensorSet, version: int) -> bytes:
    return (old.digest if version == 1 else old.checksum)[:_BASE_CHECK_BYTES]


def _read_header(reader: Reader) -> tuple[int, bytes, bytes]:
    magic, version = reader.take(2)
    if magic != _MAGIC or not version:
        raise damaged("it does not start like a patch")
    if version > NEWEST_FORMAT:
        raise PatchError(
            f"the patch has the newer format {version}, and this edge-pulse reads up to "
            f"{NEWEST_FORMAT}; upgrade edge-pulse"
        )
    return version, bytes(reader.take(_BASE_CHECK_BYTES)), bytes(reader.take(_RESULT_CHECK_BYTES))


def _check_base(old: TensorSet, version: int, check: bytes) -> None:
    if check != _base_check(old, version):
        raise PatchError(
            "the patch was made for another base; apply it to the tensors that it was encoded "
            "from, or use a snapshot"
        ) from None


def _read_records(
    reader: Reader, old: TensorSet, entries: dict[str, Entry], background: Background
) -> tuple[TensorSet, dict[str, Array]]:
    names, old_names = list(entries), list(old)
    allocated: dict[str, Array] = {}
    arrays: dict[str, Array] = {}
    hashes: dict[str, Hashes] = {}
    index = -1
    while not reader.at_end:
        skipped, mode = divmod(reader.varint(MAX_TENSORS * _MODES), _MODES)
        index += skipped + 1
        if index >= len(names) or not entries[names[index]].nbytes:
            raise damaged("a record has no tensor")
        name = names[index]
        entry = entries[name]
        if mode == Mode.SAME_AS_BASE:
            source = old_names[reader.varint(len(old) - 1)]
            arrays[name], hashes[name] = _reinterpret(old[source], entry), old.hashes[source]
        elif mode == Mode.SAME_AS_EARLIER:
            source = names[reader.varint(index - 1)]
            arrays[name], hashes[name] = _reinterpret(allocated.get(source), entry), hashes[source]
        else:
            arrays[name] = allocated[name] = np.empty(entry.shape, entry.layout.dtype)
            tensor = Tensor.of(old.base_for(name, entry.nbytes), arrays[name])
            read_blocks(reader, mode, tensor, background)
            hashes[name] = Hashes()
    for name, entry in entries.items():
        if not entry.nbytes:
            arrays[name] = np.empty(entry.shape, entry.layout.dtype)
        elif name not in arrays:
            arrays[name], hashes[name] = _reinterpret(old.get(name), entry), old.hashes[name]
    return TensorSet.with_hashes(arrays, hashes), allocated


def _reinterpret(source: Array | None, entry: Entry) -> Array:
    if source is None or source.nbytes != entry.nbytes:
        raise damaged("a tensor has no source of its size")
    if Entry.of(source) == entry:
        return source
    return bytes_of(source).view(entry.layout.dtype).reshape(entry.shape)


class _Duplicate(NamedTuple):
    mode: Mode
    number: int

    def coded(self) -> Coded:
        return self.mode, varint(self.number)


_Sketch = tuple[int, bytes]
_Candidate = tuple[TensorSet, str, _Duplicate]


class _Duplicates:
    """Finds a tensor whose bytes the decoder already has under another name.

    Hashes decide, but a few sampled bytes rule most tensors out without hashing them.
    """

    def __init__(self, old: TensorSet, new: TensorSet) -> None:
        self._new = new
        self._hashed: set[_Sketch] = set()
        self._by_hash: dict[bytes, _Duplicate] = {}
        self._unhashed: defaultdict[_Sketch, list[_Candidate]] = defaultdict(list)
        for number, name in enumerate(old):
            self._unhashed[_sketch(old[name])].append(
                (old, name, _Duplicate(Mode.SAME_AS_BASE, number))
            )

    def find_or_add(self, name: str, index: int) -> _Duplicate | None:
        """Return a changed tensor's duplicate. Without one, a later tensor may duplicate it."""
        sketch = _sketch(self._new[name])
        candidates = self._unhashed[sketch]
        # Its old self usually looks the same, and is known to differ.
        if sketch in self._hashed or any(other != name for _, other, _ in candidates):
            self._hashed.add(sketch)
            self._by_hash.update(
                (owner.hash_of(other), duplicate) for owner, other, duplicate in candidates
            )
            candidates.clear()
            if duplicate := self._by_hash.get(self._new.hash_of(name)):
                return duplicate
        candidates.append((self._new, name, _Duplicate(Mode.SAME_AS_EARLIER, index)))
        return None


def _sketch(array: Array) -> _Sketch:
    return array.nbytes, bytes_of(array)[:: array.nbytes // _SKETCH_BYTES | 1].tobytes()
