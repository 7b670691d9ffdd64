"""Knows a private key by its content, so that none goes out to a fleet."""

import codecs
import re

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.serialization import load_der_private_key

MAX_SEARCHED_BYTES = 16 * 2**20  # of each file, so that a large model costs no more
_MAX_DER_BYTES = 2**16
_MOST_REQUEST_BYTES = 512

_GAP = rb"(?:[\s\"'+,#]|\\{1,4}[rn]){0,200}"
_HEADER = rb"[\w-]{1,40}: [^\n\\]{0,200}"  # such as Proc-Type or Comment
# Each needs the key itself, since manuals and libraries mention the first line alone.
_TEXT_KEYS = (
    # PEM, OpenSSH, PGP and SSH2, also when indented, or quoted in JSON or code.
    # The lookahead and its group keep a search from backtracking, as Python 3.10 has no (?>...).
    re.compile(
        rb"PRIVATE KEY(?: BLOCK)? ?-{4,5}(?=(%b(?:%b%b){0,4}))\1(?:[A-Za-z0-9+/]|\\/){40}"
        % (_GAP, _HEADER, _GAP)
    ),
    re.compile(rb"Private-Lines: \d{1,4}\s{1,4}[A-Za-z0-9+/]{40}"),  # PuTTY
    re.compile(rb"AGE-SECRET-KEY-1[0-9A-Z]{58}"),
)
_JWK = re.compile(rb'"kty"\s*:\s*"(?:RSA|EC|OKP)"'), re.compile(rb'"d"\s*:\s*"[\w-]{40}')
_OWN_KEY = re.compile(rb'"(?:root|signing|wrapping|content)_key"\s*:\s*"[A-Za-z0-9+/]{43}="')

# PKCS #12 names its bags of keys in the clear.
_KEY_BAG = re.compile(rb"\x06\x0b\x2a\x86\x48\x86\xf7\x0d\x01\x0c\x0a\x01[\x01\x02]")


def holds_private_key(data: bytes) -> bool:
    """Certificates, public keys and requests to enrol are not private."""
    data = data[:MAX_SEARCHED_BYTES]
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):  # as PowerShell writes text
        data = data.decode("utf-16", "replace").encode()
    return (
        any(pattern.search(data) for pattern in _TEXT_KEYS)
        or all(pattern.search(data) for pattern in _JWK)
        or _holds_own_key(data)
        or _is_der_key(data)
    )


def _holds_own_key(data: bytes) -> bool:
    """A request has the same fields for the public halves, and a signature beside them."""
    for found in _OWN_KEY.finditer(data):
        before = data[max(found.start() - _MOST_REQUEST_BYTES, 0) : found.start()]
        after = data[found.end() : found.end() + _MOST_REQUEST_BYTES]
        if b'"signature"' not in before.rpartition(b"{")[2] + after.partition(b"}")[0]:
            return True
    return False


def _is_der_key(data: bytes) -> bool:
    if not data.startswith(b"\x30") or len(data) > _MAX_DER_BYTES:
        return False
    try:
        load_der_private_key(data, None, unsafe_skip_rsa_key_validation=True)
    except (TypeError, UnsupportedAlgorithm):  # it has a password, or is of a rare kind
        return True
    except ValueError:
        return bool(_KEY_BAG.search(data))
    return True
