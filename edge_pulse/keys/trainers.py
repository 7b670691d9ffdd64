"""The credentials of trainers, which submit releases from other machines and sign none."""

import os
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from edge_pulse.errors import EdgePulseError, MessageError, StoreError
from edge_pulse.keys.folders import (
    FLEET_FILE,
    RESTORE,
    TRAINER_KEY_FILE,
    TRAINERS_FOLDER,
    enrolled_names,
    identity_in,
    record_path,
)
from edge_pulse.keys.key_files import (
    FleetFile,
    TrainerKeyFile,
    TrainerRecordFile,
    read_key_file,
    replace_key_file,
)
from edge_pulse.names import some_names
from edge_pulse.trust.credentials import DeviceIdentity, Fleet, TrainerCertificate, open_statement

_ENROLL = "enroll the trainer again, with edge-pulse enroll FLEET_DIR NAME --trainer --out DIR"
REVOKED = f"this trainer is revoked; if it should publish, {_ENROLL}"


@dataclass(frozen=True)
class EnrolledTrainer:
    certificate: TrainerCertificate
    channels: tuple[str, ...]  # none stands for all


def is_trainer_folder(folder: Path) -> bool:
    """Never raises, so that whatever opens the folder next can say what is wrong with it."""
    return os.access(folder / TRAINER_KEY_FILE, os.F_OK) and not (folder / FLEET_FILE).exists()


def refuse_trainer_folder(folder: Path) -> None:
    """Other keys there would go to the trainer's machine, or take the trainer's to a robot."""
    if is_trainer_folder(folder):
        raise EdgePulseError(f"{folder} is a trainer's folder; choose another")


def load_trainer(folder: Path, channel: str) -> DeviceIdentity:
    """Raises if the folder itself shows that it may not submit to this channel."""
    path = folder / TRAINER_KEY_FILE
    keys = read_key_file(TrainerKeyFile, path, _ENROLL)
    identity = identity_in(keys, TrainerCertificate, path, _ENROLL)
    if identity.is_revoked:
        raise EdgePulseError(REVOKED)
    if denial := _limit_of(identity.name, keys.channels, channel):
        raise EdgePulseError(denial)
    return identity


def save_trust(folder: Path, fleet: Fleet) -> None:
    """So that a retired signing key cannot speak for the fleet after a restart."""
    path = folder / TRAINER_KEY_FILE
    keys = read_key_file(TrainerKeyFile, path, _ENROLL)
    if keys.fleet.fleet(None).trust.epoch <= fleet.trust.epoch:  # another process may be ahead
        new = replace(keys, fleet=FleetFile.of(fleet), content_key=fleet.content_key)
        replace_key_file(path, new)


def recorded_trainer(fleet_folder: Path, fleet: Fleet, name: str) -> EnrolledTrainer:
    path = record_path(fleet_folder, name, TRAINERS_FOLDER)
    record = read_key_file(TrainerRecordFile, path, RESTORE)
    try:
        found = open_statement(TrainerCertificate, record.certificate, fleet.id, fleet.root_keys)
    except MessageError as error:
        raise StoreError(f"{path} is damaged ({error}); {RESTORE}") from error
    return EnrolledTrainer(found, record.channels)


def trainers_in_good_standing(fleet_folder: Path, fleet: Fleet) -> list[EnrolledTrainer]:
    names = enrolled_names(fleet_folder, TRAINERS_FOLDER)
    trainers = (recorded_trainer(fleet_folder, fleet, name) for name in names)
    revoked = fleet.revoked_device_keys
    return [each for each in trainers if each.certificate.signing_key not in revoked]


def denial_of(fleet_folder: Path, fleet: Fleet, trainer: TrainerCertificate, channel: str) -> str:
    """Why it may not submit, if so. Without a record it could not be revoked, so it needs one."""
    if trainer.signing_key in fleet.revoked_device_keys:
        return REVOKED
    if record_path(fleet_folder, trainer.name, TRAINERS_FOLDER).exists():
        recorded = recorded_trainer(fleet_folder, fleet, trainer.name)
        if recorded.certificate == trainer:
            return _limit_of(trainer.name, recorded.channels, channel)
    return f"the fleet folder has no record of this trainer, as after a restore; {_ENROLL}"


def _limit_of(name: str, channels: tuple[str, ...], channel: str) -> str:
    if not channels or channel in channels:
        return ""
    return (
        f"trainer {name!r} may not publish on channel {channel!r}; choose one of its channels "
        f"({some_names(channels)}), or revoke it and enroll it with others"
    )
