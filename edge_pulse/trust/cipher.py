"""Encryption of chunks under a key derived afresh for each, so that no nonce can repeat.

The content key itself travels to each device under HPKE (RFC 9180).
"""

from dataclasses import replace

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives import hpke
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from edge_pulse.errors import MessageError, OtherKeysError
from edge_pulse.trust.credentials import Fleet

SALT_BYTES = 16
_NONCE = bytes(12)  # each derived key encrypts once
_HPKE = hpke.Suite(hpke.KEM.X25519, hpke.KDF.HKDF_SHA256, hpke.AEAD.CHACHA20_POLY1305)


def encrypt(content_key: bytes, salt: bytes, plain: bytes) -> bytes:
    """`salt` must be SALT_BYTES of fresh randomness."""
    return salt + _cipher(content_key, salt).encrypt(_NONCE, plain, None)


def decrypt(content_key: bytes, sealed: bytes) -> bytes:
    try:
        return _cipher(content_key, sealed[:SALT_BYTES]).decrypt(_NONCE, sealed[SALT_BYTES:], None)
    except InvalidTag as error:
        raise OtherKeysError("it does not decrypt with this content key") from error


def as_trainer_sees(fleet: Fleet, signing_key: bytes) -> Fleet:
    """With a content key that opens neither releases nor another trainer's submissions."""
    if fleet.content_key is None:
        return fleet
    derived = HKDF(SHA256(), 32, signing_key, b"edge-pulse trainer key").derive(fleet.content_key)
    return replace(fleet, content_key=derived)


def wrap(fleet: Fleet, wrapping_key: bytes) -> bytes:
    """Return the fleet's content key, readable by the holder of one X25519 key."""
    try:
        public = X25519PublicKey.from_public_bytes(wrapping_key)
        return _HPKE.encrypt(fleet.content_key or b"", public, info=_purpose(fleet))
    except (ValueError, InvalidTag) as error:
        raise MessageError("the device's wrapping key is not a usable X25519 key") from error


def unwrap(wrapped: bytes, wrapping_key: X25519PrivateKey, fleet: Fleet) -> bytes:
    try:
        return _HPKE.decrypt(wrapped, wrapping_key, info=_purpose(fleet))
    except (ValueError, InvalidTag) as error:
        raise MessageError("the content key was wrapped for another device or epoch") from error


def _purpose(fleet: Fleet) -> bytes:
    return f"edge-pulse content key\0{fleet.id}\0{fleet.trust.epoch}".encode()


def _cipher(content_key: bytes, salt: bytes) -> ChaCha20Poly1305:
    # ChaCha20 is fast on boards without AES instructions.
    return ChaCha20Poly1305(HKDF(SHA256(), 32, salt, b"edge-pulse chunk").derive(content_key))
