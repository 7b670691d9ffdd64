"""Enrols a device that made its own key. Neither file that travels holds a secret in the clear."""

from pathlib import Path

import msgspec
from blake3 import blake3
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from edge_pulse.errors import EdgePulseError, MessageError
from edge_pulse.keys.folders import (
    DEVICE_KEY_FILE,
    PRIVATE_KEY_FILE,
    Folder,
    changing_trust,
    devices_in_good_standing,
    load_root_key,
    path_of,
    record_path,
    recorded_certificate,
    refuse_if_enrolled,
    root_key_path,
)
from edge_pulse.keys.journal import checked_reason, log_change
from edge_pulse.keys.key_files import (
    KEY_FILE_FORMAT,
    CertificateFile,
    EnrolmentFile,
    FleetFile,
    KeyFile,
    PrivateKeyFile,
    RequestFile,
    create_key_files,
    encoded,
    read_key_file,
    replace_file,
)
from edge_pulse.names import checked_name
from edge_pulse.trust import cipher
from edge_pulse.trust.credentials import Certificate, is_signed_by, public_half, sign_statement

REQUEST_FILE = "request.json"
_PURPOSE = b"edge-pulse request\0"


def fingerprint(file: RequestFile | EnrolmentFile) -> str:
    """128 bits that cover every field, for people to compare."""
    return blake3(msgspec.json.encode(file)).digest(16).hex("-", 2)


def make_request(device_folder: Folder) -> RequestFile:
    """Make a private key in the folder unless it has one, and write the public request there."""
    folder = path_of(device_folder)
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


def enroll_request(
    fleet_folder: Folder,
    name: str,
    request: RequestFile,
    out_file: Path,
    root_key_file: Folder | None = None,
    reason: str = "",
) -> EnrolmentFile:
    """Repeating it with the same name and request replaces an enrolment file that was lost."""
    path, name, reason = path_of(fleet_folder), checked_name("device", name), checked_reason(reason)
    device, record = (
        Certificate(name, request.signing_key, request.wrapping_key),
        record_path(path, name),
    )
    with changing_trust(path, record.parent, record) as (fleet, _):
        if device.signing_key in fleet.revoked_device_keys:
            raise EdgePulseError(
                f"this key was revoked; on the device, delete {PRIVATE_KEY_FILE} and run "
                "edge-pulse keygen again"
            )
        enrolled, files = devices_in_good_standing(path, fleet), dict[Path, KeyFile]()
        if device in enrolled:
            certificate = recorded_certificate(path, name)
        else:
            refuse_if_enrolled(path, name)
            for other in enrolled:
                if other.signing_key == device.signing_key:
                    raise EdgePulseError(
                        f"this key is already enrolled as {other.name!r}; run edge-pulse keygen "
                        "on each device, and not in an image that they share"
                    )
            root = load_root_key(fleet, root_key_path(path, root_key_file))
            certificate = sign_statement(device, fleet.id, root)
            files[record] = CertificateFile(KEY_FILE_FORMAT, certificate)
        try:
            wrapped = cipher.wrap(fleet, device.wrapping_key) if fleet.content_key else None
        except MessageError as error:
            raise EdgePulseError(f"{error}; make the request with edge-pulse keygen") from error
        enrolment = EnrolmentFile(KEY_FILE_FORMAT, FleetFile.of(fleet), certificate, wrapped)
        create_key_files({**files, path_of(out_file): enrolment})
        log_change(path, "enroll", name, f"request {fingerprint(request)}. {reason}".strip())
    return enrolment
