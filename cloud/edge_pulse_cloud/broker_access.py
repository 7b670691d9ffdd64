"""Writes Mosquitto's password file and ACL for a fleet's publishers, devices and trainers."""

import base64
import hashlib
import secrets
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from edge_pulse.cli.options import password_in
from edge_pulse.errors import EdgePulseError
from edge_pulse.keys.changes import changing_trust
from edge_pulse.keys.folders import devices_in_good_standing
from edge_pulse.keys.key_files import (
    KEY_FILE_FORMAT,
    KeyFile,
    encoded,
    read_key_file,
    replace_file,
)
from edge_pulse.keys.trainers import EnrolledTrainer, trainers_in_good_standing
from edge_pulse.names import escaped
from edge_pulse.protocol.topics import topic_level
from edge_pulse.trust.credentials import Fleet

CLOUD_USER = "@cloud"  # percent-encoding never yields "@", so no device can have this name
PASSWORDS_FILE, ACL_FILE, _OWNERS_FILE = "passwords", "acl", "logins.json"
# Mosquitto's own default. The passwords are 192 random bits, so stretching would add nothing.
_PBKDF2_ROUNDS = 101


class _Owners(KeyFile, frozen=True):
    """Whose each login is, so that a revoked device's name does not come with its password."""

    fleet_id: str
    device_keys: dict[str, bytes]  # by user name; empty for the publishers


class Logins(NamedTuple):
    kept: list[str]
    added: list[str]
    removed: list[str]


def write_access(fleet_folder: Path, out: Path, password_path: Callable[[str], Path]) -> Logins:
    """`password_path(user)` is where a new password is left, to be handed out."""
    with changing_trust(fleet_folder) as (fleet, _):
        devices = devices_in_good_standing(fleet_folder, fleet)
        trainers = {
            escaped(trainer.certificate.name): trainer
            for trainer in trainers_in_good_standing(fleet_folder, fleet)
        }
        keys = {CLOUD_USER: b""} | {escaped(d.name): d.signing_key for d in devices}
        if shared := keys.keys() & trainers.keys():  # release 0.1.0 enrolls such a device
            raise EdgePulseError(f"{min(shared)} is both a device and a trainer; revoke that name")
        keys |= {user: trainer.certificate.signing_key for user, trainer in trainers.items()}
        hashes = _read_hashes(out / PASSWORDS_FILE)
        owners = _read_owners(out, fleet, is_foreign=bool(hashes.keys() - keys.keys()))
        removed = [user for user, key in owners.items() if keys.get(user) != key]
        for user in removed:
            hashes.pop(user, None)
            password_path(user).unlink(missing_ok=True)
        added = [user for user in keys if user not in hashes]
        for user in added:
            if not (path := password_path(user)).exists():
                replace_file(path, f"{secrets.token_urlsafe(24)}\n".encode())
            hashes[user] = _hashed(password_in(path))
        table = "".join(f"{user}:{hashed}\n" for user, hashed in hashes.items())
        # In this order, a run that is cut short is finished by the next.
        replace_file(out / PASSWORDS_FILE, table.encode(errors="surrogateescape"), kept_mode=0o777)
        replace_file(out / _OWNERS_FILE, encoded(_Owners(KEY_FILE_FORMAT, fleet.id, keys)))
        replace_file(out / ACL_FILE, _acl(fleet.id, list(keys), trainers).encode(), kept_mode=0o777)
    return Logins([user for user in keys if user not in added], added, removed)


def _read_hashes(path: Path) -> dict[str, str]:
    text = path.read_text("utf-8-sig", "surrogateescape") if path.exists() else ""
    lines = (line.strip().partition(":") for line in text.splitlines() if line[:1] != "#")
    return {user: hashed for user, _, hashed in lines if hashed}


def _read_owners(out: Path, fleet: Fleet, is_foreign: bool) -> dict[str, bytes]:
    if not (out / _OWNERS_FILE).exists():
        if is_foreign or (out / ACL_FILE).exists():
            raise EdgePulseError(
                f"{out} has passwords or an ACL that this command did not write; choose another "
                "folder"
            )
        return {}
    owners = read_key_file(_Owners, out / _OWNERS_FILE, "restore it, or choose another folder")
    if owners.fleet_id != fleet.id:
        raise EdgePulseError(f"{out} is for fleet {owners.fleet_id}; choose another folder")
    if any("/" in user or user.startswith(".") for user in owners.device_keys):
        raise EdgePulseError(
            f"{out / _OWNERS_FILE} is damaged; restore it, or choose another folder"
        )
    return owners.device_keys


def _hashed(password: str) -> str:
    salt = secrets.token_bytes(12)
    digest = hashlib.pbkdf2_hmac("sha512", password.encode(), salt, _PBKDF2_ROUNDS)
    parts = "$".join(base64.b64encode(part).decode() for part in (salt, digest))
    return f"$7${_PBKDF2_ROUNDS}${parts}"


def _acl(fleet_id: str, users: list[str], trainers: dict[str, EnrolledTrainer]) -> str:
    lines = ["# Written by edge-pulse mosquitto, which replaces it. What is not listed is denied."]
    for user in users:
        own, channels = topic_level(unquote(user)), ["+"]
        if user == CLOUD_USER:
            rights = {
                "readwrite": ["head"],
                "write": ["step", "chunk/+/+", "to/+"],
                "read": ["from/+", "up/+"],
            }
        elif user in trainers:
            rights = {"read": [f"to/{own}"], "write": [f"from/{own}"]}
            channels = [*map(topic_level, trainers[user].channels)] or channels
        else:
            rights = {
                "read": ["head", "step", "chunk/+/+", f"to/{own}"],
                "write": [f"from/{own}", f"up/{own}"],
            }
        lines += ["", f"user {user}"]
        for right, topics in rights.items():
            lines += [
                f"topic {right} ep/{fleet_id}/{c}/{topic}" for c in channels for topic in topics
            ]
    return "\n".join([*lines, ""])
