"""Signs and verifies messages: format, kind, MessagePack body, Ed25519 signature.

The signature also covers the fleet and the channel, which do not travel, so a message is
worthless anywhere else. The topic on which a message arrives is never trusted.
"""

from collections.abc import Callable, Iterable
from random import Random
from typing import TypeVar

import msgspec
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from edge_pulse.errors import MessageError, OtherKeysError
from edge_pulse.protocol.messages import (
    MAX_CHUNKS,
    MAX_LISTS_PER_REPLY,
    MAX_MESSAGE_BYTES,
    Chunk,
    CrowdOffer,
    Fetch,
    Format3Chunk,
    Grant,
    Head,
    Offer,
    Piece,
    Pull,
    RunPiece,
    SignedHead,
    Status,
)
from edge_pulse.protocol.reports import Answer, CalledBody, Farewell, Report, ReportBody
from edge_pulse.protocol.submissions import Ruling, Submission, TrainerPiece
from edge_pulse.trust import cipher
from edge_pulse.trust.credentials import (
    SIGNATURE_BYTES,
    Certificate,
    Fleet,
    TrustList,
    is_signed_by,
    unpack,
)

WIRE_FORMAT = 1
MAX_REQUEST_BYTES = 2048

FromDevice = Status | Fetch | Report | Farewell
Message = Head | Chunk | Offer | Answer | Grant | Piece | Pull | FromDevice | Submission | Ruling
_KINDS: dict[int, type[Message | TrustList]] = dict(
    enumerate(
        (
            Head,
            Chunk,
            Offer,
            Status,
            Fetch,
            Report,
            Farewell,
            Answer,
            Grant,
            TrustList,
            Piece,
            Pull,
            CrowdOffer,
            RunPiece,
            Format3Chunk,
            Submission,
            TrainerPiece,
            Ruling,
        ),
        start=1,
    )
)
_NUMBERS = {kind: number for number, kind in _KINDS.items()}
_Signed = TypeVar("_Signed", bound=Message)
_Part = TypeVar("_Part", bound=Chunk | Piece)
_Holder = TypeVar("_Holder", bound=Certificate)


class Wire:
    """One party's view of one channel. Whatever it cannot verify raises MessageError."""

    def __init__(self, fleet: Fleet, channel: str, key: Ed25519PrivateKey, rng: Random) -> None:
        self.fleet, self._key, self._rng = fleet, key, rng
        self._context = f"edge-pulse message\0{fleet.id}\0{channel}\0".encode()
        self._last_head: SignedHead | None = None

    @property
    def epoch(self) -> int:
        return self.fleet.trust.epoch

    def seal(self, message: Message) -> bytes:
        if isinstance(message, Chunk) or (isinstance(message, Piece) and message.data):
            message = msgspec.structs.replace(message, data=self.encrypted(message.data))
        kind = bytes([WIRE_FORMAT, _NUMBERS[type(message)]])
        return self.signed(kind + msgspec.msgpack.encode(message))

    def signed(self, body: bytes) -> bytes:
        return body + self._key.sign(self._context + body)

    def seal_report_body(self, body: ReportBody) -> bytes:
        return self.encrypted(msgspec.msgpack.encode(body))

    def open_report_body(self, report: Report) -> ReportBody:
        return unpack(ReportBody, self.decrypted(report.body))

    def open_called_body(self, report: Report) -> CalledBody:
        return unpack(CalledBody, self.decrypted(report.body))

    def open_signed(self, kind: type[_Signed], payload: bytes) -> _Signed:
        """Open a publisher's reply of the kind told by `kind_of`."""
        try:
            self._verify(payload, self.fleet.trust.signing_keys)
        except MessageError as error:  # it may have crossed a change of keys
            raise OtherKeysError(str(error)) from error
        return unpack(kind, _body_of(payload))

    def open_from_publisher(self, payload: bytes) -> tuple[SignedHead, Head | Chunk | Offer]:
        """Return a message about a release of this epoch, and the head that it is or leads to."""
        kind = kind_of(payload)
        if not issubclass(kind, Head | Chunk | Offer):
            raise MessageError("it is of no kind that a publisher sends")
        message: Head | Chunk | Offer = unpack(kind, _body_of(payload))
        signed_head = payload if isinstance(message, Head) else message.transfer.head
        if unpack(Head, _body_of(signed_head)).epoch != self.epoch:
            raise OtherKeysError("it claims another trust epoch")
        if isinstance(message, Head):
            return self.open_head(payload), message
        self._verify(payload, self.fleet.trust.signing_keys)
        if message.transfer.chunk_count > MAX_CHUNKS:
            raise MessageError(f"the transfer has more than {MAX_CHUNKS} chunks")
        head = self.open_head(signed_head)
        return head, self.readable(message) if isinstance(message, Chunk) else message

    def open_head(self, payload: bytes) -> SignedHead:
        """Open a head of this epoch or an earlier one, such as a stored one."""
        if self._last_head and payload == self._last_head.message:
            return self._last_head
        if kind_of(payload) is not Head:
            raise MessageError("it is not a head")
        head = unpack(Head, _body_of(payload))
        if head.epoch > self.epoch:
            raise OtherKeysError("the head claims a later trust epoch")
        is_current = head.epoch == self.epoch
        keys = self.fleet.trust.signing_keys if is_current else self.fleet.keys_of_epoch(head.epoch)
        self._verify(payload, keys)
        self._last_head = SignedHead(head, payload)
        return self._last_head

    def open_from_device(
        self, payload: bytes, certified: Callable[[bytes], Certificate]
    ) -> tuple[Certificate, FromDevice]:
        """Return the device that signed, and its message."""
        kind = kind_of(payload, MAX_REQUEST_BYTES)
        if not issubclass(kind, Status | Fetch | Report | Farewell):
            raise MessageError("it is of no kind that a device sends")
        message: FromDevice = unpack(kind, _body_of(payload))
        device = certified(message.certificate)
        self._verify(payload, (device.signing_key,))
        return device, message

    def open_piece(
        self, payload: bytes, certified: Callable[[bytes], Certificate], kind: type[Piece] = Piece
    ) -> tuple[Certificate, Piece]:
        if kind_of(payload) is not kind:
            raise MessageError("it is no part of an upload")
        piece = unpack(kind, _body_of(payload))
        device = certified(piece.certificate)
        self._verify(payload, (device.signing_key,))
        return device, self.readable(piece) if piece.data else piece

    def open_from_trainer(
        self, payload: bytes, certified: Callable[[bytes], _Holder]
    ) -> tuple[_Holder, Submission | TrainerPiece]:
        """A piece stays encrypted, since each trainer has a key of its own."""
        kind = kind_of(payload)
        if not issubclass(kind, Submission | TrainerPiece):
            raise MessageError("it is of no kind that a trainer sends")
        message: Submission | TrainerPiece = unpack(kind, _body_of(payload))
        trainer = certified(message.certificate)
        self._verify(payload, (trainer.signing_key,))
        return trainer, message

    def _verify(self, payload: bytes, keys: Iterable[bytes]) -> None:
        signed = self._context + payload[:-SIGNATURE_BYTES]
        if not any(is_signed_by(key, payload[-SIGNATURE_BYTES:], signed) for key in keys):
            raise MessageError(
                "its signature is wrong: it was altered, or made for another fleet or channel"
            )

    def readable(self, chunk: _Part) -> _Part:
        chunk = msgspec.structs.replace(chunk, data=self.decrypted(chunk.data))
        if not chunk.data or len(chunk.data) != len(chunk.transfer.span(chunk.index)):
            raise MessageError("the chunk does not fit its transfer")
        return chunk

    def encrypted(self, data: bytes) -> bytes:
        key = self.fleet.content_key
        return cipher.encrypt(key, self._rng.randbytes(cipher.SALT_BYTES), data) if key else data

    def decrypted(self, data: bytes) -> bytes:
        return cipher.decrypt(key, data) if (key := self.fleet.content_key) else data


def trust_message(signed_list: bytes) -> bytes:
    """A trust list needs no signature but the root's, so anyone may pass it on."""
    return bytes([WIRE_FORMAT, _NUMBERS[TrustList]]) + signed_list


def key_messages(
    wire: Wire, holder: Certificate | None, its_epoch: int
) -> dict[str, bytes | Grant]:
    """The trust lists that another lacks, and the content key if there is a `holder` for it.

    One that is ahead is shown our list, and returns what follows it.
    """
    fleet, is_ahead = wire.fleet, its_epoch > wire.epoch
    lists = [fleet.chain[-1].signed] if is_ahead else fleet.lists_after(its_epoch)
    messages: dict[str, bytes | Grant] = {
        f"trust {place}": trust_message(signed)
        for place, signed in enumerate(lists[:MAX_LISTS_PER_REPLY])
    }
    if holder and fleet.content_key and not is_ahead:
        messages["key"] = Grant(holder.name, wire.epoch, cipher.wrap(fleet, holder.wrapping_key))
    return messages


def signed_list_in(payload: bytes) -> bytes:
    return payload[2:]


def claims_to_be(kind: type[Message], payload: bytes) -> bool:
    return payload.startswith(bytes([WIRE_FORMAT, _NUMBERS[kind]]))


def kind_of(payload: bytes, max_bytes: int = MAX_MESSAGE_BYTES) -> type[Message | TrustList]:
    """What a message claims to be."""
    if len(payload) > max_bytes:
        raise MessageError(f"it is larger than the limit of {max_bytes} bytes")
    if len(payload) <= 2 + SIGNATURE_BYTES:
        raise MessageError("it is too short to be signed")
    if payload[0] != WIRE_FORMAT:
        raise MessageError(
            f"it has wire format {payload[0]}, not {WIRE_FORMAT}: it is damaged, or from a newer "
            "edge-pulse"
        )
    if payload[1] not in _KINDS:
        raise MessageError("it is of an unknown kind: it is damaged, or from a newer edge-pulse")
    return _KINDS[payload[1]]


def _body_of(payload: bytes) -> bytes:
    return payload[2:-SIGNATURE_BYTES]
