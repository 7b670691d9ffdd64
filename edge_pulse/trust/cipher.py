"""Encryption of chunks under a key derived afresh for each, so that no nonce can repeat."""

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from edge_pulse.errors import MessageError

SALT_BYTES = 16
_NONCE = bytes(12)  # each derived key encrypts once


def encrypt(content_key: bytes, salt: bytes, plain: bytes) -> bytes:
    """`salt` must be SALT_BYTES of fresh randomness."""
    return salt + _cipher(content_key, salt).encrypt(_NONCE, plain, None)


def decrypt(content_key: bytes, sealed: bytes) -> bytes:
    try:
        return _cipher(content_key, sealed[:SALT_BYTES]).decrypt(_NONCE, sealed[SALT_BYTES:], None)
    except InvalidTag as error:
        raise MessageError(
            "a chunk does not decrypt with this device's content key; enroll the device again"
        ) from error


def _cipher(content_key: bytes, salt: bytes) -> ChaCha20Poly1305:
    # ChaCha20 is fast on boards without AES instructions.
    return ChaCha20Poly1305(HKDF(SHA256(), 32, salt, b"edge-pulse chunk").derive(content_key))
