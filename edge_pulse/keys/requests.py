"""Makes a device's own key, and the request to enroll it, which holds no secret."""

import msgspec
from blake3 import blake3
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from edge_pulse.errors import EdgePulseError
from edge_pulse.keys.folders import (
    DEVICE_KEY_FILE,
    PRIVATE_KEY_FILE,
    Folder,
    path_of,
)
from edge_pulse.keys.key_files import (
    KEY_FILE_FORMAT,
    EnrolmentFile,
    PrivateKeyFile,
    RequestFile,
    create_key_files,
    encoded,
    read_key_file,
    replace_file,
)
from edge_pulse.keys.trainers import refuse_trainer_folder
from edge_pulse.trust.credentials import is_signed_by, public_half

REQUEST_FILE = "request.json"
_PURPOSE = b"edge-pulse request\0"


def fingerprint(file: RequestFile | EnrolmentFile) -> str:
    """128 bits that cover every field, for people to compare."""
    return blake3(msgspec.json.encode(file)).digest(16).hex("-", 2)


def make_request(device_folder: Folder) -> RequestFile:
    """Make a private key in the folder unless it has one, and write the public request there."""
    refuse_trainer_folder(folder := path_of(device_folder))
    if (folder / DEVICE_KEY_FILE).exists():
        raise EdgePulseError(f"{folder} already holds an enrolled device; choose another folder")
    path = folder / PRIVATE_KEY_FILE
    if not path.exists():
        fresh = (
            key.generate().private_bytes_raw() for key in (Ed25519PrivateKey, X25519PrivateKey)
        )
        create_key_files({path: PrivateKeyFile(KEY_FILE_FORMAT, *fresh)})
    keys = read_key_file(PrivateKeyFile, path, "delete it, and run edge-pulse keygen again")
    signing = Ed25519PrivateKey.from_private_bytes(keys.signing_key)
    halves = (
        public_half(signing),
        public_half(X25519PrivateKey.from_private_bytes(keys.wrapping_key)),
    )
    request = RequestFile(KEY_FILE_FORMAT, *halves, signing.sign(_PURPOSE + b"".join(halves)))
    replace_file(folder / REQUEST_FILE, encoded(request))
    return request


def read_request(file: Folder) -> RequestFile:
    path, remedy = path_of(file), f"pass the {REQUEST_FILE} that edge-pulse keygen wrote"
    request = read_key_file(RequestFile, path / REQUEST_FILE if path.is_dir() else path, remedy)
    signed = _PURPOSE + request.signing_key + request.wrapping_key
    if not is_signed_by(request.signing_key, request.signature, signed):
        raise EdgePulseError(f"{path} was altered, since its signature is wrong; {remedy}")
    return request
