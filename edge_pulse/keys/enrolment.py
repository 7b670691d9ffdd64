"""Makes a fleet, and enrolls its devices and trainers."""

import os
import secrets
from collections.abc import Iterable
from pathlib import Path

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from edge_pulse.errors import EdgePulseError, MessageError
from edge_pulse.keys.changes import changing_trust, checked_reason, log_change
from edge_pulse.keys.folders import (
    DEVICE_KEY_FILE,
    DEVICES_FOLDER,
    FLEET_FILE,
    PRIVATE_KEY_FILE,
    PUBLISHER_KEY_FILE,
    ROOT_KEY_FILE,
    TRAINER_KEY_FILE,
    TRAINERS_FOLDER,
    Folder,
    devices_in_good_standing,
    load_device,
    load_fleet,
    load_root_key,
    path_of,
    record_path,
    recorded_certificate,
    root_key_path,
)
from edge_pulse.keys.key_files import (
    KEY_FILE_FORMAT,
    CertificateFile,
    DeviceKeyFile,
    EnrolmentFile,
    FleetFile,
    KeyFile,
    PublisherKeyFile,
    RequestFile,
    RootKeyFile,
    TrainerKeyFile,
    TrainerRecordFile,
    create_key_files,
)
from edge_pulse.keys.requests import fingerprint
from edge_pulse.keys.trainers import refuse_trainer_folder
from edge_pulse.names import checked_name, some_names
from edge_pulse.trust import cipher
from edge_pulse.trust.credentials import (
    Certificate,
    DeviceIdentity,
    Fleet,
    TrainerCertificate,
    founded_by,
    public_half,
    sign_statement,
)


def init_fleet(folder: Folder, encrypt: bool = False) -> Fleet:
    """Make a fleet's keys in `folder`."""
    refuse_trainer_folder(path := path_of(folder))
    root, signing = Ed25519PrivateKey.generate(), Ed25519PrivateKey.generate()
    fleet = founded_by(root, public_half(signing), secrets.token_bytes(32) if encrypt else None)
    create_key_files(
        {
            path / ROOT_KEY_FILE: RootKeyFile(KEY_FILE_FORMAT, root.private_bytes_raw()),
            path / PUBLISHER_KEY_FILE: PublisherKeyFile(
                KEY_FILE_FORMAT, signing.private_bytes_raw(), fleet.content_key
            ),
            path / FLEET_FILE: FleetFile.of(fleet),
        }
    )
    return load_fleet(path)


def enroll_device(
    fleet_folder: Folder,
    name: str,
    out_folder: Folder,
    root_key_file: Folder | None = None,
    reason: str = "",
) -> DeviceIdentity:
    """Make a device's keys in `out_folder`, and record its certificate in the fleet folder."""
    path, out = path_of(fleet_folder), path_of(out_folder)
    name, reason = checked_name("device", name), checked_reason(reason)
    refuse_trainer_folder(out)
    record = record_path(path, name)
    signing, wrapping = Ed25519PrivateKey.generate(), X25519PrivateKey.generate()
    with changing_trust(path, record.parent, record) as (fleet, _):
        root = load_root_key(fleet, root_key_path(path, root_key_file))
        _refuse_if_enrolled(path, name)
        certificate = sign_statement(
            Certificate(name, public_half(signing), public_half(wrapping)), fleet.id, root
        )
        keys = DeviceKeyFile(
            KEY_FILE_FORMAT,
            FleetFile.of(fleet),
            certificate,
            signing.private_bytes_raw(),
            wrapping.private_bytes_raw(),
            fleet.content_key,
        )
        # The record first: a crash must not leave a working key that cannot be revoked.
        create_key_files(
            {record: CertificateFile(KEY_FILE_FORMAT, certificate), out / DEVICE_KEY_FILE: keys}
        )
        log_change(path, "enroll", name, reason)
    return load_device(out)


def enroll_trainer(
    fleet_folder: Folder,
    name: str,
    out_folder: Folder,
    channels: Iterable[str] = (),
    root_key_file: Folder | None = None,
    reason: str = "",
) -> Fleet:
    """Make a credential that submits releases to these channels, or else to any."""
    path, out = path_of(fleet_folder), path_of(out_folder)
    name, reason = checked_name("trainer", name), checked_reason(reason)
    allowed = tuple(sorted({checked_name("channel", channel) for channel in channels}))
    others = FLEET_FILE, DEVICE_KEY_FILE, PRIVATE_KEY_FILE
    if any(os.access(out / file, os.F_OK) for file in others):
        raise EdgePulseError(
            f"{out} holds a fleet's or a device's keys; give the trainer a folder of its own"
        )
    record = record_path(path, name, TRAINERS_FOLDER)
    signing, wrapping = Ed25519PrivateKey.generate(), X25519PrivateKey.generate()
    with changing_trust(path, record.parent, record) as (fleet, _):
        root = load_root_key(fleet, root_key_path(path, root_key_file))
        _refuse_if_enrolled(path, name)
        trainer = TrainerCertificate(name, public_half(signing), public_half(wrapping))
        certificate = sign_statement(trainer, fleet.id, root)
        keys = TrainerKeyFile(
            KEY_FILE_FORMAT,
            FleetFile.of(fleet),
            certificate,
            signing.private_bytes_raw(),
            wrapping.private_bytes_raw(),
            cipher.as_trainer_sees(fleet, trainer.signing_key).content_key,
            allowed,
        )
        recorded = TrainerRecordFile(KEY_FILE_FORMAT, certificate, allowed)
        create_key_files({record: recorded, out / TRAINER_KEY_FILE: keys})
        where = some_names(allowed) or "any channel"
        log_change(path, "enroll", name, f"trainer for {where}. {reason}".strip())
    return fleet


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
            _refuse_if_enrolled(path, name)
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


def _refuse_if_enrolled(fleet_folder: Path, name: str) -> None:
    """Devices and trainers share one set of names, as they do topics and logins."""
    kinds = DEVICES_FOLDER, TRAINERS_FOLDER
    if any(record_path(fleet_folder, name, among).exists() for among in kinds):
        raise EdgePulseError(
            f"{name!r} is already enrolled in {fleet_folder}; choose another name, or revoke it"
        )
