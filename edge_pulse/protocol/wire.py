"""Signs and verifies messages: format, kind, MessagePack body, Ed25519 signature.

The signature also covers the fleet and the channel, which do not travel, so a message is
worthless anywhere else. The topic on which a message arrives is never trusted.
"""

from random import Random

import msgspec
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from edge_pulse.errors import MessageError
from edge_pulse.protocol.messages import (
    MAX_CHUNKS,
    MAX_MESSAGE_BYTES,
    Chunk,
    Fetch,
    Head,
    Offer,
    SignedHead,
    Status,
)
from edge_pulse.trust import cipher
from edge_pulse.trust.credentials import SIGNATURE_BYTES, Fleet, is_signed_by, unpack

WIRE_FORMAT = 1
MAX_REQUEST_BYTES = 2048

Message = Head | Chunk | Offer | Status | Fetch
_KINDS: dict[type[Message], int] = {Head: 1, Chunk: 2, Offer: 3, Status: 4, Fetch: 5}
_FROM_PUBLISHER: dict[int, type[Head | Chunk | Offer]] = {1: Head, 2: Chunk, 3: Offer}
_FROM_DEVICE: dict[int, type[Status | Fetch]] = {4: Status, 5: Fetch}


class Wire:
    """One party's view of one channel. Whatever it cannot verify raises MessageError."""

    def __init__(self, fleet: Fleet, channel: str, key: Ed25519PrivateKey, rng: Random) -> None:
        self._fleet, self._key, self._rng = fleet, key, rng
        self._context = f"edge-pulse message\0{fleet.id}\0{channel}\0".encode()
        self._last_head: SignedHead | None = None

    def seal(self, message: Message) -> bytes:
        if isinstance(message, Chunk) and self._fleet.content_key is not None:
            salt = self._rng.randbytes(cipher.SALT_BYTES)
            data = cipher.encrypt(self._fleet.content_key, salt, message.data)
            message = msgspec.structs.replace(message, data=data)
        body = bytes([WIRE_FORMAT, _KINDS[type(message)]]) + msgspec.msgpack.encode(message)
        return body + self._key.sign(self._context + body)

    def open_from_publisher(self, payload: bytes) -> tuple[SignedHead, Head | Chunk | Offer]:
        """Return the message, and the head that it is or leads to."""
        if self._last_head and payload == self._last_head.message:
            return self._last_head, self._last_head.head
        kind = _FROM_PUBLISHER.get(_kind_of(payload, MAX_MESSAGE_BYTES))
        if kind is None:
            raise MessageError("it is of no kind that a publisher sends")
        self._verify(payload, self._fleet.trust.signing_keys)
        message: Head | Chunk | Offer = unpack(kind, _body_of(payload))
        if isinstance(message, Head):
            if message.epoch > self._fleet.trust.epoch or message.audience:
                raise MessageError("the head is for another trust epoch or audience")
            self._last_head = SignedHead(message, payload)
            return self._last_head, message
        if message.transfer.chunk_count > MAX_CHUNKS:
            raise MessageError(f"the transfer has more than {MAX_CHUNKS} chunks")
        head = self.open_head(message.transfer.head)
        return head, self._readable(message) if isinstance(message, Chunk) else message

    def open_head(self, payload: bytes) -> SignedHead:
        if not is_head(payload):
            raise MessageError("it is not a head")
        return self.open_from_publisher(payload)[0]

    def open_from_device(self, payload: bytes) -> tuple[str, Status | Fetch]:
        """Return the certified name of the device that signed, and its message."""
        kind = _FROM_DEVICE.get(_kind_of(payload, MAX_REQUEST_BYTES))
        if kind is None:
            raise MessageError("it is of no kind that a device sends")
        message: Status | Fetch = unpack(kind, _body_of(payload))
        device = self._fleet.certified(message.certificate)
        self._verify(payload, (device.signing_key,))
        return device.name, message

    def _verify(self, payload: bytes, keys: tuple[bytes, ...]) -> None:
        signed = self._context + payload[:-SIGNATURE_BYTES]
        if not any(is_signed_by(key, payload[-SIGNATURE_BYTES:], signed) for key in keys):
            raise MessageError(
                "its signature is wrong: it was altered, or made for another fleet or channel"
            )

    def _readable(self, chunk: Chunk) -> Chunk:
        if self._fleet.content_key is not None:
            data = cipher.decrypt(self._fleet.content_key, chunk.data)
            chunk = msgspec.structs.replace(chunk, data=data)
        if not chunk.data or len(chunk.data) != len(chunk.transfer.span(chunk.index)):
            raise MessageError("the chunk does not fit its transfer")
        return chunk


def is_head(payload: bytes) -> bool:
    """Whether a message claims to be a head."""
    return _kind_of(payload, MAX_MESSAGE_BYTES) == _KINDS[Head]


def _kind_of(payload: bytes, max_bytes: int) -> int:
    if len(payload) > max_bytes:
        raise MessageError(f"it is larger than the limit of {max_bytes} bytes")
    if len(payload) <= 2 + SIGNATURE_BYTES:
        raise MessageError("it is too short to be signed")
    if payload[0] != WIRE_FORMAT:
        raise MessageError(
            f"it has wire format {payload[0]}, not {WIRE_FORMAT}: it is damaged, or from a newer "
            "edge-pulse"
        )
    return payload[1]


def _body_of(payload: bytes) -> bytes:
    return payload[2:-SIGNATURE_BYTES]
