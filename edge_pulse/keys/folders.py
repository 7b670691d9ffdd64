"""Loads the keys of fleet folders and device folders."""

import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from urllib.parse import unquote

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from edge_pulse.errors import EdgePulseError, MessageError, StoreError
from edge_pulse.keys.key_files import (
    KEY_FILE_FORMAT,
    CertificateFile,
    DeviceKeyFile,
    EnrolmentFile,
    FleetFile,
    PrivateKeyFile,
    PublisherKeyFile,
    RootKeyFile,
    read_key_file,
)
from edge_pulse.names import escaped
from edge_pulse.trust import cipher
from edge_pulse.trust.credentials import (
    Certificate,
    DeviceIdentity,
    Fleet,
    PublisherIdentity,
    open_statement,
    public_half,
)

Folder = str | os.PathLike[str]

FLEET_FILE = "fleet.json"
FORKS_FILE = "forks.json"
ROOT_KEY_FILE = "root.key"
PUBLISHER_KEY_FILE = "publisher.key"
DEVICE_KEY_FILE = "device.key"
PRIVATE_KEY_FILE = "private.key"  # with the next, in place of device.key
ENROLMENT_FILE = "enrolment.json"
TRAINER_KEY_FILE = "trainer.key"
DEVICES_FOLDER = "devices"
TRAINERS_FOLDER = "trainers"

_MAKE_FLEET = "fleet", "edge-pulse init FLEET_DIR"
_MAKE_DEVICE = "device", "edge-pulse enroll FLEET_DIR NAME --out DEVICE_DIR"
RESTORE = "restore it from a backup of the fleet folder"


def path_of(folder: Folder) -> Path:
    if not isinstance(folder, str | os.PathLike):
        raise EdgePulseError(f"expected the path of a folder, not {folder!r}")
    return Path(folder).expanduser().absolute()  # the program may change its folder later


def record_path(fleet_folder: Path, name: str, among: str = DEVICES_FOLDER) -> Path:
    return fleet_folder / among / f"{escaped(name)}.json"


def enrolled_names(fleet_folder: Path, among: str = DEVICES_FOLDER) -> list[str]:
    records = (fleet_folder / among).glob("*.json")
    return sorted(unquote(record.name.removesuffix(".json")) for record in records)


def recorded_certificate(fleet_folder: Path, name: str) -> bytes:
    path = record_path(fleet_folder, name)
    return read_key_file(CertificateFile, path, RESTORE).certificate


def recorded_device(fleet_folder: Path, fleet: Fleet, name: str) -> Certificate:
    certificate = recorded_certificate(fleet_folder, name)
    try:
        return open_statement(Certificate, certificate, fleet.id, fleet.root_keys)
    except MessageError as error:
        path = record_path(fleet_folder, name)
        raise StoreError(f"{path} is damaged ({error}); {RESTORE}") from error


def devices_in_good_standing(fleet_folder: Path, fleet: Fleet) -> list[Certificate]:
    """A record outlives its revocation if that was cut short, or came after a restored backup."""
    devices = (recorded_device(fleet_folder, fleet, name) for name in enrolled_names(fleet_folder))
    return [device for device in devices if device.signing_key not in fleet.revoked_device_keys]


def root_key_path(fleet_folder: Path, given: Folder | None) -> Path:
    return path_of(given) if given else fleet_folder / ROOT_KEY_FILE


def load_root_key(fleet: Fleet, path: Path) -> Ed25519PrivateKey:
    file = read_key_file(RootKeyFile, path, "pass its place with --root-key")
    keys = [
        Ed25519PrivateKey.from_private_bytes(key)
        for key in (file.next_root_key, file.root_key)
        if key
    ]
    for key in keys:
        if public_half(key) == fleet.root_keys[-1]:
            return key
    if public_half(keys[-1]) in fleet.root_keys:
        raise EdgePulseError(f"{path} is a root key that has been replaced; pass the newest")
    raise EdgePulseError(
        f"{path} is another fleet's root key, or is newer than this fleet folder; pass this "
        "fleet's, and after a restore first let edge-pulse serve hear from a device"
    )


def load_fleet(folder: Folder) -> Fleet:
    return load_keys(path_of(folder))[0]


def load_keys(path: Path) -> tuple[Fleet, Ed25519PrivateKey]:
    """Return the fleet, and the folder's signing key whether or not that is still trusted."""
    public = read_key_file(FleetFile, path / FLEET_FILE, _remedy_for(path, *_MAKE_FLEET))
    file = read_key_file(PublisherKeyFile, path / PUBLISHER_KEY_FILE, RESTORE)
    if public != read_key_file(FleetFile, path / FLEET_FILE, RESTORE):
        return load_keys(path)  # trust changed between the two reads
    try:
        fleet = _fleet_of(public, file.content_key)
    except MessageError as error:
        raise StoreError(f"{path / FLEET_FILE} is damaged ({error}); {RESTORE}") from error
    keys = file.coming if file.coming and file.coming.epoch == fleet.trust.epoch else file
    signing = Ed25519PrivateKey.from_private_bytes(keys.signing_key)
    return replace(fleet, content_key=keys.content_key), signing


def trust_stamp(folder: Path) -> object:
    """A value that differs after any change of trust, and is cheap to get."""
    try:
        status = (folder / FLEET_FILE).stat()
    except OSError:
        return None
    return status.st_ino, status.st_mtime_ns, status.st_size


def load_publisher(folder: Folder) -> PublisherIdentity:
    path = path_of(folder)
    fleet, signing = load_keys(path)
    if public_half(signing) not in fleet.trust.signing_keys:
        raise StoreError(
            f"{path / PUBLISHER_KEY_FILE} is not this fleet's key, or no longer; {RESTORE}, or "
            "make a new one with: edge-pulse rotate FLEET_DIR"
        )
    certificates = set()
    for name in enrolled_names(path) if len(fleet.root_keys) > 1 else ():
        with suppress(StoreError):  # one damaged record must not stop the fleet
            certificates.add(recorded_certificate(path, name))
    return PublisherIdentity(fleet, signing, frozenset(certificates))


def read_enrolment(device_folder: Path) -> EnrolmentFile:
    remedy = "copy there what edge-pulse enroll --request wrote for this device"
    return read_key_file(EnrolmentFile, device_folder / ENROLMENT_FILE, remedy)


def _own_keys(folder: Path) -> DeviceKeyFile:
    """Join a device's own key and its enrolment into what device.key would hold."""
    own = read_key_file(PrivateKeyFile, folder / PRIVATE_KEY_FILE, "enroll the device again")
    enrolment, content_key = read_enrolment(folder), None
    if enrolment.wrapped_content_key is not None:
        wrapping = X25519PrivateKey.from_private_bytes(own.wrapping_key)
        try:
            fleet = enrolment.fleet.fleet(None)
            content_key = cipher.unwrap(enrolment.wrapped_content_key, wrapping, fleet)
        except MessageError as error:
            raise StoreError(
                f"{folder / ENROLMENT_FILE} is damaged ({error}); enroll the device again"
            ) from error
    keys = own.signing_key, own.wrapping_key, content_key
    return DeviceKeyFile(KEY_FILE_FORMAT, enrolment.fleet, enrolment.certificate, *keys)


def load_device(folder: Folder) -> DeviceIdentity:
    path = path_of(folder) / DEVICE_KEY_FILE
    if os.access(path.with_name(PRIVATE_KEY_FILE), os.F_OK) and not path.exists():
        path, keys = path.with_name(ENROLMENT_FILE), _own_keys(path.parent)
    else:
        keys = read_key_file(DeviceKeyFile, path, _remedy_for(path.parent, *_MAKE_DEVICE))
    return identity_in(keys, Certificate, path, "enroll the device again")


def identity_in(
    keys: DeviceKeyFile, kind: type[Certificate], path: Path, remedy: str
) -> DeviceIdentity:
    signing = Ed25519PrivateKey.from_private_bytes(keys.signing_key)
    try:
        fleet = _fleet_of(keys.fleet, keys.content_key)
        device = open_statement(kind, keys.certificate, fleet.id, fleet.root_keys)
        if device.signing_key != public_half(signing):
            raise MessageError("its certificate is for another device's key")
    except MessageError as error:
        raise StoreError(f"{path} is damaged ({error}); {remedy}") from error
    wrapping = X25519PrivateKey.from_private_bytes(keys.wrapping_key)
    return DeviceIdentity(fleet, device.name, signing, wrapping, keys.certificate)


def _remedy_for(folder: Path, kind: str, command: str) -> str:
    if os.access(folder / TRAINER_KEY_FILE, os.F_OK):
        return f"this is a trainer's folder, which can only publish; pass a {kind} folder"
    return f"pass a {kind} folder, or make one with: {command}"


def _fleet_of(public: FleetFile, content_key: bytes | None) -> Fleet:
    if public.encrypted != (content_key is not None):
        raise MessageError("the content key does not match the fleet's encryption setting")
    fleet = public.fleet(content_key)
    if fleet.id != public.id:
        raise MessageError("its id is not that of its root key")
    return fleet
