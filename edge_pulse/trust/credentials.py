"""Who is trusted, decided without IO.

The root key signs two kinds of statement: trust lists, which name the keys that may sign releases,
and one certificate per device or trainer. Everything else is signed by one of those keys.

Each list replaces the one before and has a higher epoch. A list may hand over to a new root key,
which alone signs what follows. So whoever holds any list can reach the newest, through those that
hand over.
"""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Annotated, NamedTuple, TypeVar

import msgspec
from blake3 import blake3
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from edge_pulse.errors import MessageError
from edge_pulse.names import MAX_NAME_BYTES

SIGNATURE_BYTES = 64
STATEMENT_FORMAT = 1
MAX_REVOKED = 1500  # what fits one message

Key = Annotated[bytes, msgspec.Meta(min_length=32, max_length=32)]
Epoch = Annotated[int, msgspec.Meta(ge=1, lt=2**32)]
Name = Annotated[str, msgspec.Meta(min_length=1, max_length=MAX_NAME_BYTES)]


class TrustList(msgspec.Struct, frozen=True, array_like=True):
    epoch: Epoch
    signing_keys: Annotated[tuple[Key, ...], msgspec.Meta(min_length=1, max_length=8)]
    revoked_device_keys: Annotated[tuple[Key, ...], msgspec.Meta(max_length=MAX_REVOKED)] = ()
    next_root_key: Key | None = None


class Certificate(msgspec.Struct, frozen=True, array_like=True):
    name: Name
    signing_key: Key
    wrapping_key: Key  # X25519, so that a new content key can be sent to this device alone


class TrainerCertificate(Certificate, frozen=True):
    """It is signed for another purpose, so neither kind passes for the other."""


class Link(NamedTuple):
    """A trust list, as read and as signed."""

    trust: TrustList
    signed: bytes


_Statement = TypeVar("_Statement", bound=TrustList | Certificate)
_PURPOSES: dict[type, bytes] = {
    TrustList: b"edge-pulse trust list\0",
    Certificate: b"edge-pulse certificate\0",
    TrainerCertificate: b"edge-pulse trainer certificate\0",
}


@dataclass(frozen=True)
class Fleet:
    """What every member knows of its fleet."""

    first_root_key: bytes
    chain: tuple[Link, ...] = ()  # the oldest list, those that say more than the next, the newest
    content_key: bytes | None = field(default=None, repr=False)

    @property
    def id(self) -> str:
        return blake3(self.first_root_key).hexdigest(8)

    @property
    def trust(self) -> TrustList:
        return self.chain[-1].trust

    @property
    def root_keys(self) -> list[bytes]:
        """Oldest first. Only the last has authority."""
        handed_to = (link.trust.next_root_key for link in self.chain)
        return [self.first_root_key, *(key for key in handed_to if key)]

    @cached_property
    def revoked_device_keys(self) -> frozenset[bytes]:
        """By any list: after a restore, the newest may come from a branch that lacks some."""
        return frozenset(key for link in self.chain for key in link.trust.revoked_device_keys)

    @property
    def content_key_id(self) -> bytes:
        context = "edge-pulse content key id"
        return (
            blake3(self.content_key, derive_key_context=context).digest(8)
            if self.content_key
            else b""
        )

    def advanced_by(self, signed: bytes) -> "Fleet":
        """Return the fleet under a later trust list. An earlier one changes nothing."""
        trust = open_statement(TrustList, signed, self.id, self.root_keys[-1:])
        if not self.chain:
            return replace(self, chain=(Link(trust, signed),))
        if trust.epoch <= self.trust.epoch:
            return self
        is_needed = (
            len(self.chain) == 1  # shown to a device, the oldest makes it return its own
            or self.trust.next_root_key
            or self.trust.signing_keys != trust.signing_keys
            or not set(self.trust.revoked_device_keys).issubset(trust.revoked_device_keys)
        )
        kept = self.chain if is_needed else self.chain[:-1]
        return replace(self, chain=(*kept, Link(trust, signed)))

    def lists_after(self, epoch: int) -> list[bytes]:
        """What a party at `epoch` needs, in order."""
        needed = [link for link in self.chain[:-1] if link.trust.next_root_key] + [self.chain[-1]]
        return [link.signed for link in needed if link.trust.epoch > epoch]

    def keys_of_epoch(self, epoch: int) -> set[bytes]:
        """The keys that may have signed at an epoch that is over. They vouch for nothing new."""
        link = next((link for link in self.chain if link.trust.epoch >= epoch), None)
        earlier = [link for link in self.chain if link.trust.epoch < epoch] if link else []
        return {key for each in (*earlier, link) if each for key in each.trust.signing_keys}


@dataclass(frozen=True)
class PublisherIdentity:
    """`grandfathered` are the certificates by former root keys that the fleet folder records."""

    fleet: Fleet
    signing_key: Ed25519PrivateKey
    grandfathered: frozenset[bytes] = frozenset()

    def certified(self, certificate: bytes) -> Certificate:
        """Return what `certificate` says, if it is for a device in good standing."""
        roots = self.fleet.root_keys
        roots = roots if certificate in self.grandfathered else roots[-1:]
        device = open_statement(Certificate, certificate, self.fleet.id, roots)
        if device.signing_key in self.fleet.revoked_device_keys:
            raise MessageError(f"device {device.name!r} is revoked")
        return device


@dataclass(frozen=True)
class DeviceIdentity:
    """Or a trainer's, whose fleet has a content key for that trainer alone."""

    fleet: Fleet
    name: str
    signing_key: Ed25519PrivateKey
    wrapping_key: X25519PrivateKey
    certificate: bytes

    @property
    def is_revoked(self) -> bool:
        return public_half(self.signing_key) in self.fleet.revoked_device_keys


def public_half(key: Ed25519PrivateKey | X25519PrivateKey) -> bytes:
    return key.public_key().public_bytes_raw()


def founded_by(root: Ed25519PrivateKey, signing_key: bytes, content_key: bytes | None) -> Fleet:
    fleet = Fleet(public_half(root), content_key=content_key)
    return fleet.advanced_by(sign_statement(TrustList(1, (signing_key,)), fleet.id, root))


def is_signed_by(public_key: bytes, signature: bytes, data: bytes) -> bool:
    try:
        Ed25519PublicKey.from_public_bytes(public_key).verify(signature, data)
    except InvalidSignature:
        return False
    return True


def sign_statement(
    statement: TrustList | Certificate, fleet_id: str, root: Ed25519PrivateKey
) -> bytes:
    body = bytes([STATEMENT_FORMAT]) + msgspec.msgpack.encode(statement)
    return body + root.sign(_PURPOSES[type(statement)] + fleet_id.encode() + body)


def open_statement(
    kind: type[_Statement], signed: bytes, fleet_id: str, root_keys: list[bytes]
) -> _Statement:
    body, signature = signed[:-SIGNATURE_BYTES], signed[-SIGNATURE_BYTES:]
    data = _PURPOSES[kind] + fleet_id.encode() + body
    if not any(is_signed_by(key, signature, data) for key in root_keys):
        raise MessageError(f"the {kind.__name__} is not signed by this fleet's root key")
    if body[:1] != bytes([STATEMENT_FORMAT]):
        raise MessageError(f"the {kind.__name__} has a newer format; upgrade edge-pulse")
    return unpack(kind, body[1:])


_Unpacked = TypeVar("_Unpacked")


def unpack(kind: type[_Unpacked], data: bytes | memoryview) -> _Unpacked:
    """Decode MessagePack as `kind`, within the bounds that its fields declare."""
    try:
        return msgspec.msgpack.decode(data, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise MessageError(f"malformed {kind.__name__}: {error}") from error
