"""A device's releases on disk: chains of one snapshot and the patches that followed it.

Each release is one file, written under another name, synced and then renamed, so a power cut
leaves all of it or none. A small patch is stored as it came. A new snapshot is written only when
the chain's patches outweigh its snapshot, which bounds flash wear, disk use and the time to boot.
Files are read and written a block at a time.
"""

import re
from collections import deque
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from typing import NamedTuple

from edge_pulse.bundle.large_content import LargeContent
from edge_pulse.bundle.spending import SpentError
from edge_pulse.codec import EMPTY, TensorSet, snapshot_parts
from edge_pulse.disk import Disk, is_full
from edge_pulse.errors import DamageError, MessageError, NoMemoryError, PatchError, StoreError
from edge_pulse.protocol.messages import Head, SignedHead
from edge_pulse.protocol.patch_lists import Patches, read_release
from edge_pulse.subscribing.applying import apply_all
from edge_pulse.subscribing.records import HEADER_BYTES, file_of, large_record
from edge_pulse.subscribing.release_writer import write_release

MAX_CHAIN_PATCHES = 256
_UNFINISHED = "unfinished"
_KINDS = ("patch", "spare", "snapshot")  # in the order in which those of one head are chained
_FILE_NAME = re.compile(r"(\d{1,10})-(\d{1,19})-([0-9a-f]{64})\.(patch|spare|snapshot)", re.ASCII)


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
            heads = [file.head for file in chain]
            if head in heads:
                stored = self._last_whole(chain[: heads.index(head) + 1])
                if stored and stored.signed.head.bare == head:
                    return stored
        return None

    def intact_content(self) -> TensorSet:
        """Return the held content, read again if it was spent, or the user has written to it.

        Its arrays are read-only, but `torch.from_numpy` ignores that; later releases share them.
        """
        held = self.held
        if held and TensorSet(dict(held.content)).digest != held.signed.head.digest:
            reread = self.load(held.signed.head.bare)
            if reread is None:
                raise PatchError("the held release was changed in memory and is damaged on disk")
            self.held = reread
        return self.held.content if self.held else EMPTY

    def free_held(self) -> None:
        """Free a large held content. `intact_content` reads it again."""
        if self.held and isinstance(self.held.content, LargeContent):
            self.held.content.clear()

    def save(
        self, new: Stored, patches: Patches | None, from_held: bool, keep: Collection[Head]
    ) -> None:
        """Store `new` durably. Any `patches` made it from the held release, or else from nothing.

        Those in `keep` stay loadable however old they get.
        """
        size, count = sum(map(len, patches or ())), max(len(patches or ()), 1)
        try:
            if from_held and size <= self._room_bytes and count <= self._room_patches:
                room = self._room_bytes - size, self._room_patches - count
                self._write(new, patches, "patch")
            else:
                self.prune(keep)
                snapshot = None if from_held else patches
                room = self._write(new, snapshot, "snapshot"), MAX_CHAIN_PATCHES
                if self.held is None:
                    self._write_spare(new, snapshot)
        except OSError as error:
            with suppress(OSError):
                if is_full(error):
                    self.prune(keep)  # the fallback is worth less than getting updates
            raise StoreError(
                f"cannot store version {new.signed.head.version} in {self._disk}: "
                f"{error.strerror}; it will be tried again, so free some room or mend the disk"
            ) from error
        self._room_bytes, self._room_patches = room
        self.held, self.accepted = new, new.signed

    def _newest(self) -> Stored | None:
        for chain in reversed(self._chains()):
            if last := self._last_whole(chain):
                return last
        return None

    def _write(self, new: Stored, patches: Patches | None, kind: str) -> int:
        """Return the size of the patches. Without any, it encodes a snapshot."""
        self._disk.remove(_UNFINISHED)
        try:
            parts = snapshot_parts(new.content) if patches is None else patches
            size = write_release(self._disk, _UNFINISHED, new.signed.message, parts)
            self._disk.sync(_UNFINISHED)
            # If a step below fails, the chain's end is unknown, and only a snapshot may follow.
            self._room_patches = 0
            self._disk.rename(_UNFINISHED, _File(new.signed.head, kind).name)
        except Exception:
            with suppress(OSError):
                self._disk.remove(_UNFINISHED)
            raise
        self._disk.sync_names()
        return size

    def _write_spare(self, new: Stored, snapshot: Patches | None) -> None:
        """Until there is a second chain, one flipped bit would leave nothing to boot."""
        with suppress(OSError, DamageError, MemoryError):
            self._write(new, snapshot, "spare")

    def prune(self, keep: Collection[Head]) -> None:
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

    def _last_whole(self, chain: list[_File]) -> Stored | None:
        try:
            last = deque(enumerate(self._replay(chain, spend_from=0), 1), maxlen=1)
        except SpentError:
            last = None
        if last is None:  # not in the handler, whose traceback holds the tensors
            last = deque(enumerate(self._replay(chain), 1), maxlen=1)
        count, stored = last.pop() if last else (0, None)
        if stored and not stored.content and count < len(chain):  # a damaged patch spent it
            return self._last_whole(chain[:count])
        return stored

    def _replay(self, chain: list[_File], spend_from: int | None = None) -> Iterator[Stored]:
        content = EMPTY
        for file in chain:
            try:
                payload = large_record(file_of(self._disk, file.name))
                if payload is None:
                    raise MessageError("its checksum is wrong")
                head, patches = read_release(payload)
                signed = self._open_head(head)
                if signed.head.bare != file.head:
                    raise MessageError("it holds another release than its name says")
                content = apply_all(content, patches, signed.head, self._max_bytes, spend_from)
            except (NoMemoryError, MemoryError):  # which says nothing against the file
                raise NoMemoryError(
                    f"there is no memory to load version {file.head.version} from {self._disk}; "
                    "free some, or raise this process's limit"
                ) from None
            except (MessageError, PatchError, OSError) as error:
                self.damage[file.name] = str(error)
                return
            yield Stored(signed, content)

    def _salvage_head(self, file: _File) -> SignedHead:
        """A head vouches for itself, even in a damaged file. Failing that, it has no message."""
        with suppress(MessageError, OSError, IndexError):
            data = self._disk.read(file.name, HEADER_BYTES + 2, 256)  # after "array, bytes"
            signed = self._open_head(data[1 : 1 + data[0]])
            if signed.head.bare == file.head:
                return signed
        return SignedHead(file.head, b"")

    def _measure_room(self, chain: list[_File]) -> None:
        self._room_patches = MAX_CHAIN_PATCHES
        for file in chain:
            whole = file_of(self._disk, file.name)
            _, patches = read_release(whole.part(HEADER_BYTES, len(whole)))
            size = sum(len(patch) for patch in patches)
            self._room_bytes += size if file.is_snapshot else -size
            self._room_patches -= 0 if file.is_snapshot else max(len(patches), 1)
