"""What the targets share: a fleet with fixed keys, and a few small releases."""

import sqlite3
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

import numpy as np
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from edge_pulse.bundle.release import pack
from edge_pulse.catalogue.catalogue import Catalogue
from edge_pulse.catalogue.channel import Channel
from edge_pulse.catalogue.database import Database
from edge_pulse.catalogue.report_writer import ReportWriter
from edge_pulse.codec import TensorSet
from edge_pulse.disk import Disk
from edge_pulse.keys.folders import FLEET_FILE, PUBLISHER_KEY_FILE, TRAINERS_FOLDER, record_path
from edge_pulse.keys.key_files import (
    KEY_FILE_FORMAT,
    FleetFile,
    PublisherKeyFile,
    TrainerRecordFile,
    create_key_files,
)
from edge_pulse.protocol.actions import Action
from edge_pulse.protocol.publisher.sender import Sender
from edge_pulse.protocol.wire import Wire
from edge_pulse.subscribing.core import SubscriberCore
from edge_pulse.trust import credentials
from edge_pulse.trust.credentials import Certificate, Fleet, TrainerCertificate, public_half

CHANNEL = "default"
MAX_BYTES = 4 * 2**20
# Splits an input into parts. Unlike a length prefix, it survives insertions and deletions.
SEPARATOR = b"\xc1\xc1\xc1"


class Target(NamedTuple):
    run: Callable[[bytes], object]
    seeds: list[bytes]  # all valid: `run` raises nothing on them


# Fixed, so that a saved finding replays in another process.
ROOT, _SIGNING, _DEVICE = (Ed25519PrivateKey.from_private_bytes(bytes([n]) * 32) for n in range(3))
FLEET = credentials.founded_by(ROOT, public_half(_SIGNING), None)
_WRAPPING = X25519PrivateKey.from_private_bytes(bytes([3]) * 32)
PUBLISHER = credentials.PublisherIdentity(FLEET, _SIGNING)
DEVICE = credentials.DeviceIdentity(
    FLEET,
    "robot",
    _DEVICE,
    _WRAPPING,
    credentials.sign_statement(
        Certificate("robot", public_half(_DEVICE), public_half(_WRAPPING)), FLEET.id, ROOT
    ),
)
TRAINER = replace(
    DEVICE,
    name="gpu",
    certificate=credentials.sign_statement(
        TrainerCertificate("gpu", public_half(_DEVICE), public_half(_WRAPPING)), FLEET.id, ROOT
    ),
)


def fleet_folder(scratch: Path) -> Path:
    """It has the fleet's keys, and the trainer's record."""
    files = {
        scratch / FLEET_FILE: FleetFile.of(FLEET),
        scratch / PUBLISHER_KEY_FILE: PublisherKeyFile(
            KEY_FILE_FORMAT, _SIGNING.private_bytes_raw(), None
        ),
        record_path(scratch, TRAINER.name, TRAINERS_FOLDER): TrainerRecordFile(
            KEY_FILE_FORMAT, TRAINER.certificate, ()
        ),
    }
    if not (scratch / FLEET_FILE).exists():
        create_key_files(files)
    return scratch


def publisher_wire(fleet: Fleet = FLEET) -> Wire:
    return Wire(fleet, CHANNEL, _SIGNING, Random(0))


def content(version: int) -> TensorSet:
    weights = np.random.default_rng(0).standard_normal(40, np.float32)
    weights[:version] += 1
    return TensorSet(pack({"weight": weights}, {"a/b.txt": b"text"}, {"step": version}))


def device_core(disk: Disk, fleet: Fleet = FLEET) -> SubscriberCore:
    device = replace(DEVICE, fleet=fleet)
    return SubscriberCore(
        device, CHANNEL, disk, Random(0), prepare=None, max_bytes=MAX_BYTES, max_bytes_per_s=None
    )


def channel_in(database: Database) -> Channel:
    return Channel(Catalogue(database, lambda: 0.0), CHANNEL)


def sender(channel: Channel, **options: Any) -> Sender:
    reports = ReportWriter(Path(), CHANNEL, lambda: 0.0)  # never saved, so it opens no file
    machine = Sender(PUBLISHER, CHANNEL, channel, reports, Random(0), **options)
    machine.connected(0.0)
    return machine


def polled(machine: Sender, channel: Channel, now: float) -> list[Action]:
    """With each Job run at once."""
    actions = machine.poll(now, room=8)
    while job := machine.job:
        job.run(channel)
        actions += machine.poll(now, room=8)
    return actions


def catalogue_file() -> bytes:
    """Versions 1 to 5, in pages so small that most of the file matters."""
    connection = sqlite3.connect(":memory:")
    connection.execute("PRAGMA page_size = 512")
    channel = channel_in(Database(connection, "the sample"))
    channel.releases.retain(3, None)
    channel.continue_above(0)
    for version in range(1, 6):
        channel.releases.add(lambda _, version=version: content(version))
    data = connection.serialize()
    connection.close()
    return data
