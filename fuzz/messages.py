"""Messages: raw, and correctly signed so that fuzzed bodies reach the state machines.

A signed input is a list of parts: one byte of timing and topic, the kind, then the body. Signed
fields cannot be mutated usefully, so a body holds a placeholder for the head before it.
"""

import sqlite3
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from random import Random
from types import SimpleNamespace
from typing import Any

import msgspec
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from edge_pulse import codec
from edge_pulse.catalogue.database import Database
from edge_pulse.codec import EMPTY
from edge_pulse.protocol.actions import Notice
from edge_pulse.protocol.messages import (
    NO_BASE,
    Chunk,
    Fetch,
    Grant,
    Head,
    Offer,
    Piece,
    Pull,
    RunPiece,
    Status,
    Transfer,
    join_patches,
)
from edge_pulse.protocol.publisher.gatherer import Gatherer
from edge_pulse.protocol.reports import (
    Answer,
    EpisodeTotals,
    Farewell,
    Rejection,
    Report,
    ReportBody,
)
from edge_pulse.protocol.submissions import Outcome, Proposal, Ruling, Submission, TrainerPiece
from edge_pulse.protocol.submitter import Stored, Submitter
from edge_pulse.protocol.topics import Topics
from edge_pulse.protocol.wire import WIRE_FORMAT, Message, Wire, trust_message
from edge_pulse.publishing.delivery import DeliveryWait
from edge_pulse.publishing.intake import Intake
from edge_pulse.subscribing.sync import UNEXPECTED
from edge_pulse.trust import cipher
from edge_pulse.trust.credentials import (
    DeviceIdentity,
    TrustList,
    public_half,
    sign_statement,
    unpack,
)
from edge_pulse_sims.simulator.disk import SimulatedDisk
from fuzz import samples
from fuzz.samples import (
    CHANNEL,
    DEVICE,
    FLEET,
    PUBLISHER,
    ROOT,
    SEPARATOR,
    TRAINER,
    Target,
    content,
)

_HEAD, _CERTIFICATE = b"<head>", b"<certificate>"
_CHUNK_BYTES = 128
_MOST_PARTS = 40
_TOPICS = Topics(FLEET.id, CHANNEL)
_CONTEXT = f"edge-pulse message\0{FLEET.id}\0{CHANNEL}\0".encode()
_LIST_CONTEXT = f"edge-pulse trust list\0{FLEET.id}".encode()
_ENCRYPTED = replace(FLEET, content_key=bytes(32))
_LIST_KIND = b"\x0a"
_NEXT_LIST = TrustList(2, FLEET.trust.signing_keys, (bytes(32),))


def wire(_: Path) -> Target:
    """The first byte picks the reader, and whether the fleet encrypts and the rest gets signed."""
    fleets = FLEET, _ENCRYPTED

    def run(data: bytes) -> None:
        mode, payload = int.from_bytes(data[:1], "big"), data[1:]
        reader = samples.publisher_wire(fleets[mode & 1])
        if mode & 2:
            payload = _signed(payload, (DEVICE if mode & 4 else PUBLISHER).signing_key)
        if mode & 4:
            reader.open_from_device(payload, PUBLISHER.certified)
        else:
            reader.open_from_publisher(payload)

    head = Head(1, 1, bytes(32))
    signed_head = samples.publisher_wire().seal(head)
    transfer = Transfer(b"id", signed_head, NO_BASE, 4, 64)
    requests = (
        Status(DEVICE.certificate, b"run", NO_BASE, signed_head, True),
        Fetch(DEVICE.certificate, b"id", NO_BASE, 1, (0, 1)),
        _report(DEVICE.certificate),
        Farewell(DEVICE.certificate, b"run", 1),
    )
    seeds = []
    for mode, fleet in enumerate(fleets):
        for side, party, sent in (
            (0, PUBLISHER, (head, Offer(transfer), Chunk(transfer, 0, 0, b"data"))),
            (4, DEVICE, requests),
        ):
            for sealed in map(Wire(fleet, CHANNEL, party.signing_key, Random(0)).seal, sent):
                seeds += [bytes([mode | side]) + sealed, bytes([mode | side | 2]) + sealed[:-64]]
    return Target(run, seeds)


def receiver(_: Path) -> Target:
    """An input that begins with 6 goes to an encrypted fleet."""

    def run(data: bytes) -> list[int]:
        disk, fleet = SimulatedDisk(Random(0)), _ENCRYPTED if data[:1] == b"\x06" else FLEET
        device_core = samples.device_core(disk, fleet)
        device_core.connected(0.0)
        for now, topic, payload in _conversation(data, PUBLISHER.signing_key):
            device_core.receive(now, topic, payload)
            at = now
            for _ in range(3):  # a report may have to go out before an install
                device_core.install(at)
                for action in device_core.poll(at):
                    # The device survives its own bugs, and the fuzzer must not.
                    if isinstance(action, Notice) and UNEXPECTED in action.message:
                        raise AssertionError(action.message)
                at = min(max(device_core.deadline, at), now + 1)
        rebooted = samples.device_core(disk, fleet)  # reads back whatever was stored and spooled
        return [each.current.version for each in (device_core, rebooted) if each.current]

    first, second, same = _transfer(0, 1), _transfer(1, 2), Head(1, 3, content(2).digest)
    report = samples.device_core(SimulatedDisk(Random(0))).reporter.last_report(0.0).payload
    answer = Answer(DEVICE.name, unpack(Report, report[2:-64]).instance, 1, 1, 1)
    grant = Grant(DEVICE.name, 1, cipher.wrap(_ENCRYPTED, public_half(DEVICE.wrapping_key)))
    return Target(
        run,
        [
            _parts([*first, *second, same], timing=0),
            _parts([*first, *second], timing=13),
            _parts([*second, *first[:2], *first[:1:-1]], timing=2),
            _parts([*first, *_transfer(0, 4)[:-1]], timing=4),
            _parts([*first, answer, _NEXT_LIST, Head(2, 5, content(1).digest)], timing=0),
            _parts([grant, _NEXT_LIST], timing=6),
        ],
    )


def sender(_: Path) -> Target:
    stored = samples.catalogue_file()

    def run(data: bytes) -> list[object]:
        with closing(sqlite3.connect(":memory:")) as connection:
            connection.deserialize(stored)
            catalogue = samples.channel_in(Database(connection, "the sample"))
            machine = samples.sender(catalogue, pushed=None, chunk_bytes=_CHUNK_BYTES)
            actions: list[object] = []
            for now, topic, payload in _conversation(data, DEVICE.signing_key):
                machine.receive(now, topic, payload)
                actions += samples.polled(machine, catalogue, now)
            return actions

    base = content(3).digest
    requests = [
        Status(_CERTIFICATE, b"run", NO_BASE, b"", True),
        Head(1, 3, base),
        Status(_CERTIFICATE, b"run", base, _HEAD, True),
        Fetch(_CERTIFICATE, b"withdrawn", base, 4, (0,)),
        Head(1, 9, base),
        Status(_CERTIFICATE, b"twin", base, _HEAD, False),
    ]
    reader = samples.publisher_wire()
    offers = [
        reader.open_from_publisher(action.payload)[1]
        for action in run(_parts(requests[:1], timing=0))
        if getattr(action, "topic", "") == _TOPICS.to_device(DEVICE.name)
    ]
    fetch = Fetch(_CERTIFICATE, offers[0].transfer.id, NO_BASE, 5, (0, 1))
    heard = [_report(_CERTIFICATE), Farewell(_CERTIFICATE, b"run", 1), _NEXT_LIST]
    parts = requests[:4], requests[4:], [fetch, fetch], heard
    return Target(run, [_parts(part, 2) for part in parts])


def gatherer(_: Path) -> Target:
    """An input that begins with 6 goes to the publisher, which takes runs of observations."""

    def run(data: bytes) -> list[bytes]:
        whole: list[bytes] = []
        machine = Gatherer(
            PUBLISHER,
            CHANNEL,
            Random(0),
            finished=OrderedDict(),
            is_wanted=lambda version: version > 1,
            has_room=lambda _: True,
            hand_over=lambda _, package: whole.append(package.data),
            kind=RunPiece if data[:1] == b"\x06" else Piece,
        )
        machine.connected(0.0)
        for now, topic, payload in _conversation(data, DEVICE.signing_key):
            machine.receive(now, topic, payload)
            machine.poll(now, room=8)
        return whole

    transfer = Transfer(b"id", b"", NO_BASE, 65, 64)
    offer, first, last = (
        Piece(_CERTIFICATE, transfer, 2, index, bytes(size))
        for index, size in ((0, 0), (0, 64), (1, 1))
    )
    declined = Piece(_CERTIFICATE, transfer, 1, 0, b"")
    parts = [offer, first, last], [last, offer, first, first, last], [declined, first, last]
    of_run: list[Message | TrustList] = [RunPiece(*msgspec.structs.astuple(p)) for p in parts[0]]
    return Target(run, [*(_parts(part, 2) for part in parts), _parts(of_run, 6)])


def intake(scratch: Path) -> Target:
    """What a trainer sends, up to its release."""
    stored, folder = samples.catalogue_file(), samples.fleet_folder(scratch)

    def run(data: bytes) -> list[object]:
        with closing(sqlite3.connect(":memory:")) as connection:
            connection.deserialize(stored)
            channel = samples.channel_in(Database(connection, "the sample"))
            core = SimpleNamespace(
                release=lambda own, build, who, then: own.releases.add(build, who, then=then),
                begin_wait=lambda _, *release: DeliveryWait(
                    folder, channel, Random(0), release[:2], None
                ),
                end_wait=lambda wait: wait.call.delivery,
            )
            actions: list[object] = []
            with closing(Intake(folder, channel, core, Random(0), samples.MAX_BYTES)) as machine:
                machine.use_keys(PUBLISHER)
                for now, topic, payload in _conversation(data, TRAINER.signing_key, TRAINER):
                    machine.receive(now, topic, payload)
                    actions += machine.poll(now, room=8)
                    if job := machine.job:
                        job.run(channel)
                        actions += machine.poll(now, room=8)
            return actions

    patches = join_patches([codec.encode(EMPTY, content(6))])
    transfer = Transfer(b"id", b"", NO_BASE, len(patches), _CHUNK_BYTES)
    spans = enumerate(map(transfer.span, range(transfer.chunk_count)))
    pieces = [
        TrainerPiece(_CERTIFICATE, transfer, 1, index, patches[span.start : span.stop])
        for index, span in spans
    ]

    def offer(digest: bytes, epoch: int = 1) -> Submission:
        proposal = Proposal(Random(0).randbytes(12), transfer, digest, 1)  # the first ticket
        return Submission(_CERTIFICATE, b"asker", epoch, b"", b"id", "stored", proposal)

    good, bad = offer(content(6).digest), offer(bytes(32))
    parts = [good, *pieces, good], [bad, *pieces[::-1], bad], [offer(bytes(32), epoch=2), *pieces]
    return Target(run, [_parts(part, 0) for part in parts])


def submitter(_: Path) -> Target:
    """What a trainer hears, as it offers release 5."""
    stored, release = samples.catalogue_file(), Stored(5, b"id")

    def run(data: bytes) -> list[object]:
        with closing(sqlite3.connect(":memory:")) as connection:
            connection.deserialize(stored)
            channel = samples.channel_in(Database(connection, "the sample"))
            machine = Submitter(TRAINER, CHANNEL, Random(0), _CHUNK_BYTES, lambda: release)
            machine.may_offer = True
            machine.connected(0.0)
            actions: list[object] = [*machine.poll(0.0, room=8)]
            for now, topic, payload in _conversation(data, PUBLISHER.signing_key):
                machine.receive(now, topic, payload)
                actions += machine.poll(now, room=8)
                if job := machine.job:
                    job.run(channel)
                    actions += machine.poll(now, room=8)
            return actions

    def ruling(denial: str = "", **more: Any) -> Ruling:
        outcome = Outcome(b"ticket", content(4).digest, b"", 3, **{"version": 0, **more})
        asker = Random(0).randbytes(12)
        return Ruling(asker, release.id, denial, msgspec.msgpack.encode(outcome))

    offered = run(_parts([ruling()], 0))[-1].payload
    pull = Pull(TRAINER.name, unpack(Submission, offered[2:-64]).proposal.transfer.id, (0, 9))
    parts = (
        [ruling(), pull, ruling(version=7, devices=(("rejected", "it fell", ("robot",)),))],
        [ruling(problem="no room"), ruling(problem="too large", is_over=True)],
        [ruling("revoked"), _NEXT_LIST],
    )
    return Target(run, [_parts(part, 0) for part in parts])


def _report(certificate: bytes) -> Report:
    tag = content(3).digest[:8]
    totals = EpisodeTotals(1, tag, False, 2, 10.0, 1.0, 1)
    body = ReportBody(
        3, tag, 3, tag, rejection=Rejection(4, tag, "it fell"), episode_totals=(totals,)
    )
    return Report(certificate, b"run", 0, 1, 1, 1, True, False, msgspec.msgpack.encode(body))


def _filled(body: bytes, placeholder: bytes, value: bytes) -> bytes:
    return body.replace(msgspec.msgpack.encode(placeholder), msgspec.msgpack.encode(value))


def _signed(body: bytes, key: Ed25519PrivateKey) -> bytes:
    return body + key.sign(_CONTEXT + body)


def _conversation(
    data: bytes, key: Ed25519PrivateKey, party: DeviceIdentity = DEVICE
) -> Iterator[tuple[float, str, bytes]]:
    now, head = 0.0, b""
    for part in filter(None, data.split(SEPARATOR)[:_MOST_PARTS]):
        now += 1 + part[0] // 2
        body = _filled(_filled(part[1:], _HEAD, head), _CERTIFICATE, party.certificate)
        is_head = body[:1] == b"\x01"
        payload = _signed(bytes([WIRE_FORMAT]) + body, PUBLISHER.signing_key if is_head else key)
        if body[:1] == _LIST_KIND:
            payload = payload[:-64] + ROOT.sign(_LIST_CONTEXT + body[1:])
        head = payload if is_head else head
        yield now, _TOPICS.step if part[0] & 1 else _TOPICS.head, payload


def _parts(sent: list[Message | TrustList], timing: int) -> bytes:
    def seal(message: Message | TrustList) -> bytes:
        if isinstance(message, TrustList):
            return trust_message(sign_statement(message, FLEET.id, ROOT))
        return samples.publisher_wire().seal(message)

    return SEPARATOR.join(bytes([timing]) + seal(message)[1:-64] for message in sent)


def _transfer(start: int, end: int) -> list[Message]:
    old, new = content(start) if start else EMPTY, content(end)
    data = join_patches([codec.encode(old, new)])
    base = old.digest if start else NO_BASE
    transfer = Transfer(bytes([end]), _HEAD, base, len(data), _CHUNK_BYTES)
    spans = enumerate(map(transfer.span, range(transfer.chunk_count)))
    chunks = [Chunk(transfer, index, 0, data[span.start : span.stop]) for index, span in spans]
    return [Head(1, end, new.digest), Offer(transfer), *chunks]
