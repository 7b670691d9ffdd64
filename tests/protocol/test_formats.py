"""Golden files of every format, and what damage does to a message."""

import json
import shutil
from random import Random

import msgspec
import numpy as np
import pytest

from edge_pulse import Publisher, Subscriber
from edge_pulse.disk import FolderDisk
from edge_pulse.errors import MessageError
from edge_pulse.keys.enrolment import enroll_device
from edge_pulse.keys.folders import load_device, load_publisher
from edge_pulse.protocol.messages import (
    Chunk,
    CrowdOffer,
    Fetch,
    Format3Chunk,
    Grant,
    Head,
    Offer,
    Piece,
    Pull,
    Status,
    Transfer,
    asker_tag,
)
from edge_pulse.protocol.reports import (
    Answer,
    CalledBody,
    EpisodeTotals,
    Farewell,
    Rejection,
    Report,
    ReportBody,
    call_to,
)
from edge_pulse.protocol.wire import Wire
from edge_pulse.subscribing.spool import Spool
from edge_pulse.subscribing.state_store import Decisions
from edge_pulse.trust.credentials import unpack
from support.paths import GOLDEN_FILES

PUBLISHER = load_publisher(GOLDEN_FILES / "folders-v1/fleet")
DEVICE = load_device(GOLDEN_FILES / "folders-v1/device")
BYTES = {
    kind: bytes.fromhex(text)
    for file in ("messages-v1.json", "messages-v1-formats.json")
    for kind, text in json.loads((GOLDEN_FILES / file).read_text()).items()
}
CALLS = {
    kind: bytes.fromhex(text)
    for kind, text in json.loads((GOLDEN_FILES / "calls-v1.json").read_text()).items()
}
TRANSFER = Transfer(b"0123456789ab", BYTES["head"], b"", 69, 64)
MESSAGES = {
    "head": Head(1, 4, bytes(range(32))),
    "chunk": Chunk(TRANSFER, 1, 1234, b"hello"),
    "offer": Offer(TRANSFER, b"old"),
    "crowd offer": CrowdOffer(TRANSFER, b"", (asker_tag("golden"),)),
    "status": Status(DEVICE.certificate, b"run", b"", BYTES["head"], True),
    "fetch": Fetch(DEVICE.certificate, TRANSFER.id, b"", 4, (0, 1)),
    "report": Report(DEVICE.certificate, b"run", 2, 7, 1, 1, True, False, b"vitals"),
    "farewell": Farewell(DEVICE.certificate, b"run", 1),
    "grant": Grant("golden", 2, bytes(range(80))),
    "pin": Head(1, 5, bytes(range(32)), "device/golden", True),
    "piece": Piece(DEVICE.certificate, TRANSFER, 4, 1, b"hello"),
    "pull": Pull("golden", TRANSFER.id, (0, 1)),
    "answer": Answer("golden", b"run", 2, 7, 4),
}
# What version 0.2.0 sends in their place, or besides.
MESSAGES |= {
    "status with format": msgspec.structs.replace(MESSAGES["status"], newest_format=3),
    "fetch with format": msgspec.structs.replace(MESSAGES["fetch"], newest_format=3),
    "report with software": msgspec.structs.replace(
        MESSAGES["report"], newest_format=3, software="0.2.0"
    ),
    "format 3 chunk": Format3Chunk(TRANSFER, 1, 1234, b"hello"),
}
ONLY_READ = ("status", "fetch", "report")
FROM_DEVICE = [kind for kind in MESSAGES if kind.startswith((*ONLY_READ, "farewell", "piece"))]
BODY = ReportBody(
    4, b"held", 3, b"active", True, 10, 20, 30, 2,
    Rejection(4, b"held", "fell"), (EpisodeTotals(0, b"active", False, 2, 1.5, 0.5, 1),),
)  # fmt: skip


def wire(identity, channel="default"):
    return Wire(identity.fleet, channel, identity.signing_key, Random(0))


def opened(kind, payload, channel="default"):
    if kind == "piece":
        return wire(PUBLISHER, channel).open_piece(payload, PUBLISHER.certified)[1]
    if kind in FROM_DEVICE:
        return wire(PUBLISHER, channel).open_from_device(payload, PUBLISHER.certified)[1]
    if kind in ("answer", "grant", "pull"):
        return wire(DEVICE, channel).open_signed(type(MESSAGES[kind]), payload)
    return wire(DEVICE, channel).open_from_publisher(payload)[1]


def test_format_1_folders_open_whole_and_carry_on(tmp_path, broker):
    folders = shutil.copytree(GOLDEN_FILES / "folders-v1", tmp_path / "copy")
    store = folders / "device/releases" / DEVICE.fleet.id / "default"
    spooled = []
    Spool(FolderDisk(store)).restore(spooled.append)
    assert spooled == [BYTES["spooled chunk"]]
    assert opened("chunk", BYTES["spooled chunk"]).data == b"hello"
    (store / "download").unlink()
    expected = np.arange(256, dtype="f4") ** 3 / 7
    expected[:3] = -3
    with (
        Publisher(folders / "fleet", broker.url) as publisher,
        Subscriber(folders / "device", broker.url) as subscriber,
    ):
        for release in (publisher.latest, subscriber.current):
            assert (release.version, release.metadata) == (3, {"v": 3})
            assert release.files == {"a/b.txt": b"hello"}
            assert release.weights["w"].tobytes() == expected.tobytes()
        assert publisher.publish({"w": expected + 1}).digest == subscriber.wait(3, 60).digest
    assert enroll_device(folders / "fleet", "new", tmp_path / "new").fleet == DEVICE.fleet


@pytest.mark.parametrize("kind", MESSAGES)
def test_format_1_messages_are_read_and_written_alike(kind):
    assert opened(kind, BYTES[kind]) == MESSAGES[kind]
    sealed = wire(DEVICE if kind in FROM_DEVICE else PUBLISHER).seal(MESSAGES[kind])
    if kind in ONLY_READ:  # its new fields follow the released ones
        released = msgspec.msgpack.decode(BYTES[kind][2:-64])
        assert msgspec.msgpack.decode(sealed[2:-64])[: len(released)] == released
    else:
        assert sealed == BYTES[kind]


def test_a_device_that_names_no_software_is_version_0_1_0():
    report = opened("report", BYTES["report"])
    assert (report.software, report.newest_format) == ("0.1.0", 2)


@pytest.mark.parametrize("kind", MESSAGES)
def test_every_altered_cut_padded_or_moved_message_is_refused(kind):
    good = BYTES[kind]
    altered = [good[:i] + bytes([good[i] ^ 1 << i % 8]) + good[i + 1 :] for i in range(len(good))]
    for bad in [
        *altered,
        *(good[:i] for i in range(len(good))),
        good + bytes(1),
        good + bytes(10**5),
    ]:
        with pytest.raises(MessageError):
            opened(kind, bad)
    with pytest.raises(MessageError, match="another fleet or channel"):
        opened(kind, good, channel="other")


@pytest.mark.parametrize("kind", MESSAGES)
def test_a_message_from_the_wrong_signer_is_refused(kind, fleet, enroll):
    other_role = PUBLISHER if kind in FROM_DEVICE else DEVICE
    for signer in (other_role, load_publisher(fleet), load_device(enroll("golden"))):
        with pytest.raises(MessageError, match="signature"):
            opened(kind, wire(signer).seal(MESSAGES[kind]))


def test_another_fleets_certificate_is_refused(enroll):
    stranger = load_device(enroll("golden"))
    request = Wire(DEVICE.fleet, "default", stranger.signing_key, Random(0)).seal(
        Status(stranger.certificate, b"", b"", b"", True)
    )
    with pytest.raises(MessageError, match="root key"):
        opened("status", request)


@pytest.mark.parametrize(("index", "data"), [(0, b"short"), (2, b"hello"), (2, b"")])
def test_a_signed_chunk_must_fit_its_transfer(index, data):
    with pytest.raises(MessageError, match="does not fit"):
        opened("chunk", wire(PUBLISHER).seal(Chunk(TRANSFER, index, 0, data)))


def test_format_1_vitals_are_read_and_are_hidden_on_an_encrypted_fleet():
    report = msgspec.structs.replace(MESSAGES["report"], body=BYTES["vitals"])
    assert wire(PUBLISHER).open_report_body(report) == BODY
    assert wire(DEVICE).seal_report_body(BODY) == BYTES["vitals"]
    assert b"fell" not in BYTES["vitals"]


def test_a_call_and_what_it_adds_to_a_report_keep_format_1():
    called = CalledBody(**msgspec.structs.asdict(BODY), download=(16_384, 150_000), is_offered=True)
    assert wire(PUBLISHER).seal(call_to("golden", 4)) == CALLS["call"]
    assert wire(DEVICE).seal_report_body(called) == CALLS["called body"]
    report = msgspec.structs.replace(MESSAGES["report"], body=CALLS["called body"])
    assert wire(PUBLISHER).open_called_body(report) == called
    assert wire(PUBLISHER).open_report_body(report) == BODY  # as a reader that knows no calls


def test_stored_decisions_are_read_with_and_without_unheard_rejections():
    first, last = Rejection(1, b"one", "fell"), Rejection(2, b"two", "hung")
    assert unpack(Decisions, CALLS["released verdicts"]) == Decisions(last_rejection=last)
    assert unpack(Decisions, CALLS["verdicts"]) == Decisions(last_rejection=last, unheard=(first,))


@pytest.mark.parametrize("mean", [float("nan"), float("inf")])
def test_a_return_that_is_not_finite_is_refused(mean):
    body = wire(DEVICE).seal_report_body(
        ReportBody(episode_totals=(EpisodeTotals(0, b"", False, 1, mean),))
    )
    with pytest.raises(MessageError):
        wire(PUBLISHER).open_report_body(msgspec.structs.replace(MESSAGES["report"], body=body))


def test_the_same_chunk_never_encrypts_alike():
    sealer = wire(PUBLISHER)
    assert len({sealer.seal(MESSAGES["chunk"]) for _ in range(20)}) == 20
