"""A device's releases on disk: chains of one snapshot and the patches that followed it.

Each release is one file, written under another name, synced and then renamed, so a power cut
leaves all of it or none. A small patch is stored as it came. A new snapshot is written only when
the chain's patches outweigh its snapshot, which bounds flash wear, disk use and the time to boot.
"""

import re
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from typing import Annotated, NamedTuple

import msgspec

from edge_pulse import codec
from edge_pulse.codec import EMPTY, TensorSet
from edge_pulse.disk import Disk, is_full
from edge_pulse.errors import MessageError, NoMemoryError, PatchError, StoreError
from edge_pulse.protocol.messages import MAX_PATCHES, Head, SignedHead
from edge_pulse.subscribing.records import HEADER_BYTES, header_for, whole_records
from edge_pulse.trust.credentials import unpack

MAX_CHAIN_PATCHES = 256
_UNFINISHED = "unfinished"
_WRITE_BYTES = 2**20  # the most that is copied at once, with the GIL held
_KINDS = ("patch", "spare", "snapshot")  # in the order in which those of one head are chained
_FILE_NAME = re.compile(r"(\d{1,10})-(\d{1,19})-([0-9a-f]{64})\.(patch|spare|snapshot)", re.ASCII)

Patches = Sequence[bytes | memoryview]


class Stored(NamedTuple):
    signed: SignedHead
    content: TensorSet


class _File(NamedTuple):
    """The name repeats the head, so that damage to a file cannot lower the accepted head."""

    head: Head
    kind: str

    @property
    def is_snapshot(self) -> bool:
        return self.kind != "patch"

    @property
    def name(self) -> str:
        return f"{self.head.epoch}-{self.head.version:09d}-{self.head.digest.hex()}.{self.kind}"


class _Record(msgspec.Struct, array_like=True):
    head: bytes
    patches: Annotated[list[memoryview], msgspec.Meta(max_length=MAX_PATCHES)]


def _record_parts(head: bytes, patches: Patches) -> Patches:
    """Return the MessagePack of a `_Record`, in parts that leave large patches uncopied.

    msgspec holds the GIL while it copies, which for a large patch stalls the control loop.
    """
    if sum(len(patch) for patch in patches) <= _WRITE_BYTES:
        return [msgspec.msgpack.encode([head, patches])]
    # Each None is one byte at the end, so this leaves all that comes before the first patch.
    parts: list[bytes | memoryview] = [
        msgspec.msgpack.encode([head, [None] * len(patches)])[: -len(patches)]
    ]
    for patch in patches:
        if len(patch) < 2**16:
            parts.append(msgspec.msgpack.encode(patch))
        else:
            parts += [b"\xc6" + len(patch).to_bytes(4, "big"), patch]  # "bin 32"
    return parts


def apply_all(base: TensorSet, patches: Patches, head: Head, max_bytes: int) -> TensorSet:
    """Return the content that `head` names, or raise PatchError."""
    for patch in patches:
        base = codec.decode(base, patch, max_bytes=max_bytes)
    if base.digest != head.digest:
        raise PatchError(f"the patches do not give the content of version {head.version}")
    return base


class ReleaseStore:
    def __init__(
        self, disk: Disk, open_head: Callable[[bytes], SignedHead], max_bytes: int
    ) -> None:
        self._disk, self._open_head, self._max_bytes = disk, open_head, max_bytes
        self.damage: dict[str, str] = {}  # file name -> what is wrong with it
        with suppress(OSError):  # a read-only disk can still boot
            disk.remove(_UNFINISHED)
            disk.sync_names()  # a killed agent may have renamed a file and no more
        chains = self._chains()
        self.accepted = self._salvage_head(chains[-1][-1]) if chains else None
        self.held = self._newest()
        self._room_bytes = self._room_patches = 0
        if self.held and not self.damage:
            self._measure_room(chains[-1])

    @property
    def held_head(self) -> Head | None:
        return held.signed.head.bare if (held := self.held) else None

    def heads(self) -> list[Head]:
        """The stored releases by their files' names, newest first."""
        heads = (file.head for chain in self._chains() for file in chain)
        return list(dict.fromkeys(heads))[::-1]

    def head_with(self, digest: bytes) -> Head | None:
        return next((head for head in self.heads() if head.digest == digest), None)

    def whole_releases(self) -> Iterator[Stored]:
        """Read every file, noting any damage."""
        for chain in self._chains():
            yield from self._replay(chain)

    def load(self, head: Head) -> Stored | None:
        """Read one of `heads`, unless it is damaged."""
        for chain in reversed(self._chains()):
            if any(file.head == head for file in chain):
                for stored in self._replay(chain):
                    if stored.signed.head.bare == head:
                        return stored
        return None

    def intact_content(self) -> TensorSet:
        """Return the held content, read again if the user has written to its arrays.

        They are read-only, but `torch.from_numpy` ignores that, and later releases share them.
        """
        held = self.held
        if held and TensorSet(dict(held.content)).digest != held.signed.head.digest:
            reread = self.load(held.signed.head.bare)
            if reread is None:
                raise PatchError("the held release was changed in memory and is damaged on disk")
            self.held = reread
        return self.held.content if self.held else EMPTY

    def save(self, new: Stored, patches: Patches, from_held: bool, keep: Collection[Head]) -> None:
        """Store `new` durably. `patches` made it from the held release, or else from nothing.

        Those in `keep` stay loadable however old they get.
        """
        size, count = sum(len(patch) for patch in patches), max(len(patches), 1)
        try:
            if from_held and size <= self._room_bytes and count <= self._room_patches:
                room = self._room_bytes - size, self._room_patches - count
                self._write(new, patches, "patch")
            else:
                self._prune(keep)
                snapshot = [codec.encode(EMPTY, new.content)] if from_held else patches
                room = sum(len(patch) for patch in snapshot), MAX_CHAIN_PATCHES
                self._write(new, snapshot, "snapshot")
                if self.held is None:
                    self._write_spare(new, snapshot)
        except OSError as error:
            with suppress(OSError):
                self._disk.remove(_UNFINISHED)
                if is_full(error):
                    self._prune(keep)  # the fallback is worth less than getting updates
            raise StoreError(
                f"cannot store version {new.signed.head.version} in {self._disk}: "
                f"{error.strerror}; it will be tried again, so free some room or mend the disk"
            ) from error
        self._room_bytes, self._room_patches = room
        self.held, self.accepted = new, new.signed

    def _newest(self) -> Stored | None:
        for chain in reversed(self._chains()):
            if last := deque(self._replay(chain), maxlen=1):
                return last[0]
        return None

    def _write(self, new: Stored, patches: Patches, kind: str) -> None:
        parts = _record_parts(new.signed.message, patches)
        self._disk.remove(_UNFINISHED)
        for part in (header_for(*parts), *parts):
            for start in range(0, len(part), _WRITE_BYTES):
                self._disk.append(_UNFINISHED, bytes(part[start : start + _WRITE_BYTES]))
        self._disk.sync(_UNFINISHED)
        # If a step below fails, the chain's end is unknown, and only a snapshot may follow.
        self._room_patches = 0
        self._disk.rename(_UNFINISHED, _File(new.signed.head, kind).name)
        self._disk.sync_names()

    def _write_spare(self, new: Stored, snapshot: Patches) -> None:
        """Until there is a second chain, one flipped bit would leave nothing to boot."""
        try:
            self._write(new, snapshot, "spare")
        except OSError:
            self._disk.remove(_UNFINISHED)

    def _prune(self, keep: Collection[Head]) -> None:
        """Remove every chain but the last and those of releases in use."""
        in_use = {*keep, self.held_head}
        for chain in self._chains()[:-1]:
            if not any(file.head in in_use for file in chain):
                for file in reversed(chain):
                    self._disk.remove(file.name)
                    self._disk.sync_names()  # or a power cut could leave a patch without its base

    def _chains(self) -> list[list[_File]]:
        files = [
            _File(Head(int(match[1]), int(match[2]), bytes.fromhex(match[3])), match[4])
            for match in map(_FILE_NAME.fullmatch, self._disk.names())
            if match
        ]
        chains: list[list[_File]] = []
        for file in sorted(files, key=lambda file: (file.head.order, _KINDS.index(file.kind))):
            if file.is_snapshot or not chains:
                chains.append([])
            chains[-1].append(file)
        return chains

    def _replay(self, chain: list[_File]) -> Iterator[Stored]:
        content = EMPTY
        for file in chain:
            try:
                record = self._read(file)
                signed = self._open_head(record.head)
                if signed.head.bare != file.head:
                    raise MessageError("it holds another release than its name says")
                content = apply_all(content, record.patches, signed.head, self._max_bytes)
            except NoMemoryError:
                raise  # which says nothing against the file
            except (MessageError, PatchError, OSError) as error:
                self.damage[file.name] = str(error)
                return
            yield Stored(signed, content)

    def _read(self, file: _File) -> _Record:
        payload = next(whole_records(self._disk.read(file.name)), None)
        if payload is None:
            raise MessageError("its checksum is wrong")
        return unpack(_Record, payload)

    def _salvage_head(self, file: _File) -> SignedHead:
        """A head vouches for itself, even in a damaged file. Failing that, it has no message."""
        with suppress(MessageError, OSError, IndexError):
            data, start = self._disk.read(file.name), HEADER_BYTES + 3  # after "array, bytes, size"
            signed = self._open_head(data[start : start + data[start - 1]])
            if signed.head.bare == file.head:
                return signed
        return SignedHead(file.head, b"")

    def _measure_room(self, chain: list[_File]) -> None:
        self._room_patches = MAX_CHAIN_PATCHES
        for file in chain:
            patches = self._read(file).patches
            size = sum(len(patch) for patch in patches)
            self._room_bytes += size if file.is_snapshot else -size
            self._room_patches -= 0 if file.is_snapshot else max(len(patches), 1)
