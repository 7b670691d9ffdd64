"""What is read from a device folder, from a fleet folder and from inside a release."""

import shutil
import struct
from contextlib import closing
from pathlib import Path
from random import Random

import numpy as np

from edge_pulse import codec
from edge_pulse.bundle import policy as described
from edge_pulse.bundle.release import unpack
from edge_pulse.catalogue.database import Database
from edge_pulse.catalogue.schema import CATALOGUE
from edge_pulse.codec import EMPTY, TensorSet
from edge_pulse.codec.wire import Stretch
from edge_pulse.keys.enrolment import enroll_device
from edge_pulse.keys.folders import load_device, load_publisher
from edge_pulse.protocol.download import Download
from edge_pulse.protocol.messages import NO_BASE, Chunk, Head, Status, Transfer
from edge_pulse.protocol.wire import Wire
from edge_pulse.subscribing.records import header_for, whole_records
from edge_pulse.subscribing.release_store import ReleaseStore, Stored
from edge_pulse.subscribing.spool import Spool
from edge_pulse_sims.simulator.disk import SimulatedDisk
from fuzz import samples
from fuzz.samples import CHANNEL, DEVICE, FLEET, MAX_BYTES, SEPARATOR, Target, content

_GOLDEN = Path(__file__).parent.parent / "tests" / "golden" / "folders-v1"
_KEY_FILES = ("device.key", "fleet.json", "publisher.key", "root.key")
_NEXT_RECORD = b"\xc1record\xc1"
_EDIT = struct.Struct("<HB")


def records(_: Path) -> Target:
    """Each part is a file: its name, a newline, a mode, then payloads that get valid checksums."""
    wire = samples.publisher_wire()
    newer = Stored(wire.open_head(wire.seal(Head(1, 9, content(9).digest))), content(9))
    snapshot = [Stretch.of(codec.encode(EMPTY, newer.content))]

    def run(data: bytes) -> int | None:
        disk = SimulatedDisk(Random(0))
        for part in data.split(SEPARATOR):
            name, _, body = part.partition(b"\n")
            framed = (header_for(each) + each for each in body[1:].split(_NEXT_RECORD))
            raw = body[:1] == b"r"
            disk.append(
                name.decode(errors="surrogateescape"), body[1:] if raw else b"".join(framed)
            )
        device_core = samples.device_core(disk)
        device_core.connected(0.0)
        device_core.install(1.0)
        device_core.poll(1.0)
        device_core.store.save(newer, snapshot, from_held=False, keep=())
        return device_core.current.version if device_core.current else None

    disk = SimulatedDisk(Random(0))
    store, old = ReleaseStore(disk, wire.open_head, MAX_BYTES), EMPTY
    for version in (1, 2, 3):
        new = content(version)
        signed = wire.open_head(wire.seal(Head(1, version, new.digest)))
        store.save(Stored(signed, new), [Stretch.of(codec.encode(old, new))], version > 1, keep=())
        old = new
    transfer = Transfer(b"id", newer.signed.message, NO_BASE, 100, 64)
    Spool(disk).keep(Download(transfer, newer.signed), wire.seal(Chunk(transfer, 0, 0, bytes(64))))
    files = {name.encode(): disk.read(name) for name in disk.names()}
    framed = [name + b"\nf" + _NEXT_RECORD.join(whole_records(files[name])) for name in files]
    raw = [name + b"\nr" + files[name] for name in files]
    return Target(run, [SEPARATOR.join(framed), SEPARATOR.join(raw), framed[0], framed[-1]])


def keys(scratch: Path) -> Target:
    """The first byte picks the key file that the rest replaces."""
    originals = [next(_GOLDEN.rglob(name)).read_bytes() for name in _KEY_FILES]
    for name, original in zip(_KEY_FILES, originals, strict=True):
        (scratch / name).write_bytes(original)

    def run(data: bytes) -> None:
        index = int.from_bytes(data[:1], "big") % len(_KEY_FILES)
        path = scratch / _KEY_FILES[index]
        path.write_bytes(data[1:])
        try:
            if path.name == "device.key":
                Wire(load_device(scratch).fleet, CHANNEL, DEVICE.signing_key, Random(0))
            elif path.name == "root.key":
                for made in ("devices", "out"):
                    shutil.rmtree(scratch / made, ignore_errors=True)
                enroll_device(scratch, "robot", scratch / "out")
            else:
                load_publisher(scratch)
        finally:
            path.write_bytes(originals[index])

    return Target(run, [bytes([index]) + data for index, data in enumerate(originals)])


def catalogue(scratch: Path) -> Target:
    """The first byte picks a use. The rest are (offset, byte) edits, which keep pages in place."""
    whole = samples.catalogue_file()
    device = Wire(FLEET, CHANNEL, DEVICE.signing_key, Random(0))
    requests = [
        device.seal(Status(DEVICE.certificate, b"run", base, b"", True))
        for base in (NO_BASE, content(2).digest, content(4).digest)
    ]

    def serve(channel) -> None:
        sender = samples.sender(channel, pushed=channel.releases.newest())
        for request in requests:
            sender.receive(0.0, "", request)
            samples.polled(sender, channel, 0.0)

    uses = (
        serve,
        lambda channel: list(channel.releases.contents()),
        lambda channel: channel.releases.newest_content(),
        lambda channel: channel.releases.add(lambda _: content(6)),
        lambda channel: channel.continue_above(20),
    )

    def run(data: bytes) -> object:
        use, edits = uses[int.from_bytes(data[:1], "big") % len(uses)], data[1:]
        damaged = bytearray(whole)
        for offset, byte in _EDIT.iter_unpack(edits[: len(edits) - len(edits) % _EDIT.size]):
            damaged[offset % len(damaged)] = byte
        for stale in scratch.iterdir():
            stale.unlink()
        (scratch / CATALOGUE.file).write_bytes(damaged)
        with closing(Database.open(scratch)) as database:
            channel = samples.channel_in(database)
            use(channel)
            return channel.releases.newest()

    # Edits that change nothing yet, aimed at the column types in front of each row.
    rows = [at for at in range(len(whole)) if whole.startswith(CHANNEL.encode(), at)]
    aimed = [b"".join(_EDIT.pack(at, whole[at]) for at in range(row - 8, row)) for row in rows]
    return Target(run, [bytes([use]) + edits for use in range(len(uses)) for edits in aimed])


def release(_: Path) -> Target:
    """Each part is a tensor: its name, a newline, then its bytes."""

    def run(data: bytes) -> object:
        parts = (part.partition(b"\n") for part in data.split(SEPARATOR))
        tensors = {
            name.decode(errors="replace"): np.frombuffer(body, np.uint8) for name, _, body in parts
        }
        return unpack(1, TensorSet(tensors))

    parts = [name.encode() + b"\n" + array.tobytes() for name, array in content(1).items()]
    return Target(run, [SEPARATOR.join(parts), *parts])


def policy(_: Path) -> Target:
    steps = (
        described.Normalize("mean", "var"),
        described.Clip(-10.0, "high"),
        described.Linear("weight", "bias"),
        described.Tanh(),
        described.Relu(),
        described.Elu(),
    )
    text = described.PolicyDescription(17, 6, steps).to_json()
    return Target(described.parse_policy, [text, b"\xef\xbb\xbf" + text])
