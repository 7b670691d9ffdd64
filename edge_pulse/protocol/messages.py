"""The bodies of the messages that deliver releases, with the bound of every field."""

from typing import Annotated, NamedTuple

import msgspec
from blake3 import blake3
from msgspec import Meta, Struct

from edge_pulse.trust.credentials import Epoch, Name, unpack

MAX_MESSAGE_BYTES = 60_000
LEAST_CHUNK_BYTES = 1024
CHUNK_BYTES = 16 * 1024
MAX_CHUNK_BYTES = 48 * 1024
MAX_CHUNKS = 2**24
MAX_FETCH_CHUNKS = 32
MAX_PATCHES = 256
MAX_PATCH_BYTES = 2**32 - 1  # MessagePack frames no more
MAX_VERSION = 2**62
# Larger transfers are never pushed: they would overflow the broker's queue for a slow device.
MAX_STREAMED_BYTES = 2**20
MAX_UPLOAD_BYTES = 16 * 2**20
MAX_LISTS_PER_REPLY = 4
MAX_ASKERS = 1024
HEAD_EVERY_S = 30.0
NO_BASE = b""
# The audience of a transfer that devices share, and may use only with a head of their own.
ASSIGNED = "assigned"
# Every device reads this patch format, and one that names none reads no later one.
COMMON_FORMAT = 2

_Digest = Annotated[bytes, Meta(min_length=32, max_length=32)]
_Base = Annotated[bytes, Meta(max_length=32)]
Id = Annotated[bytes, Meta(max_length=12)]
Nested = Annotated[bytes, Meta(max_length=512)]
_Version = Annotated[int, Meta(ge=1, le=MAX_VERSION)]
_Index = Annotated[int, Meta(ge=0, lt=MAX_CHUNKS)]
PatchFormat = Annotated[int, Meta(ge=COMMON_FORMAT, le=255)]


class Head(Struct, frozen=True, array_like=True):
    """Assigns the content with this digest to an audience; "" is the whole channel."""

    epoch: Epoch
    version: _Version
    digest: _Digest
    audience: str = ""
    is_pinned: bool = False  # its device then ignores the channel, until another head of its own

    @property
    def order(self) -> tuple[int, int]:
        return self.epoch, self.version

    @property
    def bare(self) -> "Head":
        """The release alone, whoever was told of it."""
        return Head(self.epoch, self.version, self.digest)


def audience_of(device: str) -> str:
    return f"device/{device}"


class SignedHead(NamedTuple):
    head: Head
    message: bytes


class Transfer(Struct, frozen=True, array_like=True):
    """Describes the patches that lead from `base` to a head's content."""

    id: Id
    head: Nested
    base: _Base
    size: Annotated[int, Meta(ge=1, lt=2**40)]
    chunk_bytes: Annotated[int, Meta(ge=64, le=MAX_CHUNK_BYTES)]

    @property
    def chunk_count(self) -> int:
        return -(-self.size // self.chunk_bytes)

    def span(self, index: int) -> range:
        return range(index * self.chunk_bytes, min((index + 1) * self.chunk_bytes, self.size))


class Chunk(Struct, frozen=True, array_like=True):
    transfer: Transfer
    index: _Index
    sent_ms: Annotated[int, Meta(ge=0, lt=2**32)]  # the sender's own clock; only changes matter
    data: bytes


class Format3Chunk(Chunk, frozen=True):
    """A Chunk of a transfer that needs patch format 3.

    A device that lacks the format drops this kind unread, whether it comes by a race, by a replay,
    or from its own disk after a downgrade. So it never takes a sound patch for a damaged one.
    """


class Offer(Struct, frozen=True, array_like=True):
    """Tells one device what to fetch, and which transfer it should give up."""

    transfer: Transfer
    withdrawn: Id = b""


class CrowdOffer(Offer, frozen=True):
    """One Offer of a snapshot, for each of the devices whose tag it lists."""

    askers: Annotated[tuple[Id, ...], Meta(max_length=MAX_ASKERS)] = ()


def asker_tag(device: str) -> bytes:
    return blake3(device.encode()).digest(6)


class Status(Struct, frozen=True, array_like=True):
    """The content that a device holds, and the highest head that it has seen.

    With NO_BASE and `wants_newest`, it is the snapshot request.
    """

    certificate: Nested
    instance: Id  # differs for each run, which shows two agents that share an identity
    base: _Base
    head: Nested
    wants_newest: bool
    epoch: Epoch = 1
    content_key_id: Id = b""
    newest_format: PatchFormat = COMMON_FORMAT


class Grant(Struct, frozen=True, array_like=True):
    """An epoch's content key, wrapped for one device."""

    device: Name
    epoch: Epoch
    wrapped_key: Annotated[bytes, Meta(min_length=80, max_length=80)]


class Fetch(Struct, frozen=True, array_like=True):
    """Asks for chunks. The other fields let a restarted publisher rebuild the transfer."""

    certificate: Nested
    id: Id
    base: _Base
    version: _Version
    indexes: Annotated[tuple[_Index, ...], Meta(max_length=MAX_FETCH_CHUNKS)]
    newest_format: PatchFormat = COMMON_FORMAT


class Package(NamedTuple):
    """One whole upload."""

    id: bytes
    version: int  # of the release that it came from
    data: bytes


class Piece(Struct, frozen=True, array_like=True):
    """A chunk of a device's upload. With no data, it only offers the upload."""

    certificate: Nested
    transfer: Transfer
    version: _Version
    index: _Index
    data: bytes


class RunPiece(Piece, frozen=True):
    """A Piece of a run of observations. It is for the publisher, so no learner takes it."""


class Pull(Struct, frozen=True, array_like=True):
    """Asks for chunks of an upload. With none, the cloud has it or does not want it."""

    device: Name
    id: Id
    indexes: Annotated[tuple[_Index, ...], Meta(max_length=MAX_FETCH_CHUNKS)]


class _Patches(Struct, frozen=True, array_like=True):
    patches: Annotated[list[memoryview], Meta(max_length=MAX_PATCHES)]


def join_patches(patches: list[bytes]) -> bytes:
    """Return the bytes of a transfer: its patches, in the order in which they apply."""
    return msgspec.msgpack.encode([patches])


def transfer_frames(sizes: list[int]) -> list[bytes]:
    """Return what `join_patches` puts first, and then before each patch of these sizes."""
    count = len(sizes)
    frames = [
        b"\x91" + (bytes([0x90 + count]) if count < 16 else b"\xdc" + count.to_bytes(2, "big"))
    ]
    for size in sizes:
        code, width = (0xC4, 1) if size < 2**8 else (0xC5, 2) if size < 2**16 else (0xC6, 4)
        frames.append(bytes([code]) + size.to_bytes(width, "big"))
    return frames


def split_patches(data: bytes | memoryview) -> list[memoryview]:
    return unpack(_Patches, data).patches
