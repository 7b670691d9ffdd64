"""Changes whom a fleet trusts. Each change starts a new epoch, with a new content key."""

import secrets
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from edge_pulse.catalogue.audit import operator
from edge_pulse.catalogue.catalogue import Catalogue
from edge_pulse.disk import sync_path
from edge_pulse.errors import EdgePulseError, StoreError
from edge_pulse.keys.changes import changing_trust, checked_reason, log_change
from edge_pulse.keys.folders import (
    FLEET_FILE,
    FORKS_FILE,
    PUBLISHER_KEY_FILE,
    TRAINERS_FOLDER,
    Folder,
    devices_in_good_standing,
    load_root_key,
    path_of,
    record_path,
    recorded_device,
    root_key_path,
)
from edge_pulse.keys.forks import names_with, record_fork, recorded_forks
from edge_pulse.keys.key_files import (
    KEY_FILE_FORMAT,
    EpochKeys,
    FleetFile,
    PublisherKeyFile,
    RootKeyFile,
    replace_key_file,
)
from edge_pulse.keys.trainers import recorded_trainer
from edge_pulse.names import checked_name
from edge_pulse.trust.credentials import (
    MAX_REVOKED,
    Fleet,
    TrustList,
    public_half,
    sign_statement,
)


def rotate_keys(
    folder: Folder, root_key_file: Folder | None = None, root: bool = False, reason: str = ""
) -> Fleet:
    """Replace the signing key and, with `root`, the root key in its file too."""
    path, reason = path_of(folder), checked_reason(reason)
    with changing_trust(path) as (fleet, signing):
        if root:  # from now on only its record vouches for a device, so each must be sound
            devices_in_good_standing(path, fleet)
        root_path = root_key_path(path, root_key_file)
        old_root, new_signing = load_root_key(fleet, root_path), Ed25519PrivateKey.generate()
        new_root = Ed25519PrivateKey.generate() if root else None
        trust = TrustList(
            fleet.trust.epoch + 1,
            (public_half(new_signing),),
            _revoked(path, fleet),
            public_half(new_root) if new_root else None,
        )
        if new_root:
            both = old_root.private_bytes_raw(), new_root.private_bytes_raw()
            replace_key_file(root_path, RootKeyFile(KEY_FILE_FORMAT, *both))
        fleet = _commit(
            path, fleet, signing, sign_statement(trust, fleet.id, old_root), new_signing
        )
        if new_root:
            replace_key_file(root_path, RootKeyFile(KEY_FILE_FORMAT, new_root.private_bytes_raw()))
        target = "root and signing keys" if root else "signing key"
        log_change(path, "rotate", target, _detail(fleet, reason))
        _forget_revoked(path, fleet, _detail(fleet, "It was revoked in a lost history"))
        return fleet


def revoke_device(
    folder: Folder, name: str, root_key_file: Folder | None = None, reason: str = ""
) -> Fleet:
    """Stop hearing a device or trainer, and giving it keys. Its name may then be enrolled anew."""
    path, name, reason = path_of(folder), checked_name("device", name), checked_reason(reason)
    with changing_trust(path) as (fleet, signing):
        if (record := record_path(path, name)).exists():
            key = recorded_device(path, fleet, name).signing_key
        elif (record := record_path(path, name, TRAINERS_FOLDER)).exists():
            key = recorded_trainer(path, fleet, name).certificate.signing_key
        else:
            raise EdgePulseError(
                f"{name!r} is not enrolled in {path}, or is revoked already; see edge-pulse status"
            )
        revoked = _revoked(path, fleet)
        # If it is listed already, this finishes a revocation that was cut short.
        if key not in fleet.revoked_device_keys:
            root = load_root_key(fleet, root_key_path(path, root_key_file))
            if len(revoked) >= MAX_REVOKED:
                raise EdgePulseError(
                    f"a fleet lists at most {MAX_REVOKED} revoked devices; instead delete {record} "
                    "and run: edge-pulse rotate FLEET_DIR --root"
                )
            listed = tuple(dict.fromkeys((*revoked, key)))
            trust = TrustList(fleet.trust.epoch + 1, fleet.trust.signing_keys, listed)
            fleet = _commit(path, fleet, signing, sign_statement(trust, fleet.id, root), signing)
        try:
            _forget(path, name, record, _detail(fleet, reason))
        except StoreError as error:
            raise StoreError(
                f"{name!r} is revoked, but that is not logged and its pins remain: {error}, then "
                "run this again"
            ) from error
        _forget_revoked(path, fleet, _detail(fleet, "It was revoked in a lost history"))
        return fleet


def adopt_trust_list(folder: Path, signed: bytes) -> bool:
    """Take a list that a device returned, as after a restore, and return whether it was later."""
    with changing_trust(folder) as (fleet, signing):
        if fleet.advanced_by(signed) is fleet:
            return False
        fleet = _commit(folder, fleet, signing, signed, signing)
        detail = _detail(fleet, "A device returned this trust list")
        log_change(folder, "adopt", "trust list", detail)
        _forget_revoked(folder, fleet, detail)
        return True


def keep_forked_list(folder: Path, signed: bytes) -> None:
    """So that `doctor` tells of it, and the next change of keys carries its revocations on."""
    with changing_trust(folder, folder / FORKS_FILE) as (fleet, _):
        record_fork(folder, fleet, signed)


def _revoked(folder: Path, fleet: Fleet) -> tuple[bytes, ...]:
    """What the next list carries on. Any that do not fit stay revoked by an earlier one."""
    listed = fleet.trust.revoked_device_keys
    lost = {key for fork in recorded_forks(folder, fleet).values() for key in fork.revoked}
    earlier = fleet.revoked_device_keys.difference(listed)
    return (*sorted(lost), *listed, *sorted(earlier))[:MAX_REVOKED]


def _forget_revoked(folder: Path, fleet: Fleet, detail: str) -> None:
    for name in names_with(folder, fleet, fleet.revoked_device_keys):
        with suppress(StoreError):  # the list alone already shuts the device out
            _forget(folder, name, record_path(folder, name), detail)


def _detail(fleet: Fleet, reason: str) -> str:
    return f"trust epoch {fleet.trust.epoch}. {reason}".strip()


def _forget(folder: Path, name: str, record: Path, detail: str) -> None:
    with Catalogue.open(folder) as catalogue, catalogue.writing():
        catalogue.forget_device(name)
        catalogue.audit.append(operator(), "revoke", None, name, detail=detail)
    record.unlink()
    sync_path(record.parent)


def _commit(
    path: Path, old: Fleet, old_key: Ed25519PrivateKey, signed: bytes, key: Ed25519PrivateKey
) -> Fleet:
    """Replacing fleet.json is the one step at which the change happens."""
    content_key = secrets.token_bytes(32) if old.content_key else None
    fleet = replace(old.advanced_by(signed), content_key=content_key)
    coming = EpochKeys(fleet.trust.epoch, key.private_bytes_raw(), content_key)
    both = PublisherKeyFile(KEY_FILE_FORMAT, old_key.private_bytes_raw(), old.content_key, coming)
    replace_key_file(path / PUBLISHER_KEY_FILE, both)
    replace_key_file(path / FLEET_FILE, FleetFile.of(fleet))
    only_new = PublisherKeyFile(KEY_FILE_FORMAT, coming.signing_key, content_key)
    replace_key_file(path / PUBLISHER_KEY_FILE, only_new)
    return fleet
