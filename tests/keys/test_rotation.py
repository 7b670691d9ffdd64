"""Changes of keys, as devices meet them on a real broker."""

import shutil
from dataclasses import replace
from random import Random

import numpy as np
import pytest

from edge_pulse import Subscriber
from edge_pulse.catalogue.catalogue import Catalogue
from edge_pulse.catalogue.channel import Channel
from edge_pulse.errors import MessageError
from edge_pulse.keys.folders import (
    enrolled_names,
    load_device,
    load_fleet,
    load_publisher,
    load_root_key,
)
from edge_pulse.keys.rotation import adopt_trust_list, revoke_device, rotate_keys
from edge_pulse.protocol.device.keyring import Keyring
from edge_pulse.protocol.messages import MAX_VERSION, Chunk, Grant, Head, Status
from edge_pulse.protocol.reports import Report, ReportBody
from edge_pulse.protocol.wire import Wire, trust_message
from edge_pulse.trust import cipher
from edge_pulse.trust.credentials import TrustList, public_half, sign_statement, unpack
from support.waiting import wait_until


def test_a_running_publisher_rotates_the_signing_key_and_the_root(site, fleet, enroll, command):
    vault = shutil.move(fleet / "root.key", fleet.parent / "vault.key")
    command("enroll", fleet, "arm", "--out", fleet.parent / "arm", "--root-key", vault)
    publisher, arm = site.publisher(), site.device(fleet.parent / "arm")
    site.publish(publisher, 1, arm)
    for seed, more in ((2, []), (3, ["--root"])):
        before = load_publisher(fleet)
        assert "Back the fleet folder up" in command("rotate", fleet, "--root-key", vault, *more)
        site.publish(publisher, seed, arm)
        after = load_publisher(fleet).fleet
        assert public_half(before.signing_key) not in after.trust.signing_keys
        assert after.content_key != before.fleet.content_key
    assert len(after.root_keys) == 2
    assert not (fleet / "root.key").exists()


def test_a_device_sleeps_through_rotations_catches_up_and_boots_offline(
    site, fleet, enroll, no_broker
):
    folder, publisher = enroll("sleeper"), site.publisher()
    with site.device(folder) as sleeper:
        first = site.publish(publisher, 1, sleeper)
    for index in range(11):  # more handovers than fit one reply
        rotate_keys(fleet, root=index % 2 == 1)
    with site.device(folder) as sleeper:
        assert sleeper.current.digest == first.digest
        last = site.publish(publisher, 2, sleeper)
    with Subscriber(folder, no_broker) as offline:
        assert offline.current.digest == last.digest
        offline.reject(offline.current, "a release of the first epoch is still a fallback")
        site.wait_for(first, offline)


def test_rotation_brings_the_fleet_back_from_a_stolen_signing_key(
    site, fleet, enroll, tmp_path, caplog, no_broker
):
    publisher, folders = site.publisher(), [enroll("free"), enroll("pinned")]
    free, pinned = robots = list(map(site.device, folders))
    good = site.publish(publisher, 1, *robots)
    loot = shutil.copytree(
        fleet, tmp_path / "loot", ignore=shutil.ignore_patterns("root.key", "*.sqlite*")
    )
    stolen = load_publisher(loot)
    with Catalogue.open(loot) as catalogue:
        channel = Channel(catalogue, "default")
        channel.versions.raise_floor(MAX_VERSION - 2)
        with site.publisher(loot) as thief:
            bad = site.publish(thief, 666, *robots)
            channel.change(lambda: channel.assign("device", ["pinned"], channel.newest()))
            wait_until(lambda: pinned.current.version == MAX_VERSION)
    assert free.current.version == MAX_VERSION - 1
    wait_until(lambda: "probably stolen" in caplog.text)
    recorded = [m for m in site.recorder.messages if "/from/" not in m[0]]

    now = rotate_keys(fleet)
    site.wait_for(good, *robots)

    # Both still store the bad content, so one head that they believed would bring it back.
    wire = Wire(stolen.fleet, "default", stolen.signing_key, Random(0))
    forged = [wire.seal(Head(epoch, MAX_VERSION, bytes.fromhex(bad.digest))) for epoch in (1, 2, 3)]
    own_list = TrustList(9, (public_half(stolen.signing_key),))
    forged.append(trust_message(sign_statement(own_list, now.id, stolen.signing_key)))
    dropped = [robot.stats.dropped for robot in robots]
    for payload in forged:
        site.recorder.send(site.topics.head, payload)
    wait_until(lambda: all(r.stats.dropped >= n + 4 for r, n in zip(robots, dropped, strict=True)))
    for message in recorded:
        site.recorder.send(*message)
    later = site.publish(publisher, 2, *robots)
    assert later.version < 10
    for robot, folder in zip(robots, folders, strict=True):
        robot.close()
        with Subscriber(folder, no_broker) as offline:
            assert offline.current.digest == later.digest


@pytest.mark.parametrize("fleet", [False], indirect=True)
def test_a_running_publisher_follows_enrolments_and_revocations(site, fleet, enroll, query):
    publisher = site.publisher()
    first = site.publish(publisher, 1)
    folder = enroll("arm")
    with site.device(folder) as arm:
        site.wait_for(first, arm)
    old, now = load_device(folder), revoke_device(fleet, "arm")
    wait_until(lambda: any(p[3] == now.trust.epoch for _, p in site.recorder.of_kind(Head)))

    # The trust list is public, so a revoked device can speak as if it were up to date.
    wire, start = Wire(now, "default", old.signing_key, Random(0)), len(site.recorder.messages)
    body = wire.seal_report_body(ReportBody(held_version=777))
    for message in (
        Status(old.certificate, b"run", b"", b"", True, now.trust.epoch),
        Report(old.certificate, b"run", 50, 1, 1, now.trust.epoch, True, False, body),
    ):
        site.recorder.send(site.topics.from_device("arm"), wire.seal(message))
    site.wait_for(first, site.device(enroll("leg")))
    assert site.topics.to_device("arm") not in dict(site.recorder.messages[start:])

    shutil.rmtree(folder)
    site.wait_for(first, site.device(enroll("arm")))
    publisher.close()
    assert not query("SELECT 1 FROM devices WHERE run >= 50", "reports.sqlite")


def test_a_revoked_device_that_records_everything_decrypts_no_later_release(site, fleet, enroll):
    publisher, folder = site.publisher(), enroll("stolen")
    kept, stolen = site.device(enroll("kept")), site.device(folder)
    first = site.publish(publisher, 1, kept, stolen)
    now = revoke_device(fleet, "stolen")
    publisher.publish({"w": np.ones(64, np.float32)})  # before the publisher has noticed
    site.publish(publisher, 3, kept)
    site.publish(publisher, 4, kept)

    identity, readable, seen = load_device(folder), set(), set()
    wait_until(lambda: site.recorder.of_kind(Grant))
    for _, payload in site.recorder.of_kind(Grant):
        with pytest.raises(MessageError):
            cipher.unwrap(unpack(Grant, payload[2:-64]).wrapped_key, identity.wrapping_key, now)
    for _, payload in site.recorder.of_kind(Chunk):
        chunk = unpack(Chunk, payload[2:-64])
        seen.add(version := unpack(Head, chunk.transfer.head[2:-64]).version)
        try:
            cipher.decrypt(identity.fleet.content_key, chunk.data)
        except MessageError:
            continue
        readable.add(version)
    assert readable == {1} and 3 in seen
    assert stolen.current.digest == first.digest


def test_a_replaced_root_key_signs_no_trust_list_for_a_device(site, fleet, enroll):
    publisher, arm = site.publisher(), site.device(enroll("arm"))
    old_root = load_root_key(load_fleet(fleet), fleet / "root.key")
    now = rotate_keys(fleet, root=True)
    site.publish(publisher, 1, arm)
    forged = sign_statement(TrustList(99, (public_half(old_root),)), now.id, old_root)
    for topic in (site.topics.to_device("arm"), site.topics.from_device("arm")):
        site.recorder.send(topic, trust_message(forged))
    site.publish(publisher, 2, arm)
    assert load_fleet(fleet) == now


def test_a_restored_fleet_folder_adopts_the_devices_later_trust_list(site, fleet, enroll, tmp_path):
    arm, _ = site.device(enroll("arm")), enroll("stolen")
    backup = shutil.copytree(fleet, tmp_path / "backup")
    now = revoke_device(fleet, "stolen")
    with site.publisher() as publisher:
        site.publish(publisher, 1, arm)

    restored = site.publisher(backup)
    site.publish(restored, 2)
    site.publish(restored, 3, arm)
    assert load_fleet(backup).trust == now.trust
    assert enrolled_names(backup) == ["arm"]


def test_a_folder_restored_from_before_root_rotations_adopts_them_all_and_rotates(
    site, fleet, enroll, tmp_path, caplog
):
    arm = site.device(enroll("arm"))
    backup = shutil.copytree(fleet, tmp_path / "backup")
    for root in (*[True] * 6, False):  # more lists than a publisher sends at once
        now = rotate_keys(fleet, root=root)
    with site.publisher() as publisher:
        site.publish(publisher, 1, arm)

    restored = site.publisher(backup)
    site.publish(restored, 2)
    receipt = site.publish(restored, 3)
    wait_until(lambda: load_fleet(backup).trust == now.trust)
    wait_until(lambda: "edge-pulse rotate" in caplog.text)
    rotate_keys(backup, fleet / "root.key")
    site.wait_for(receipt, arm)


def test_adopting_a_list_undoes_no_revocation_made_since_the_restore(fleet, enroll, tmp_path):
    stolen, _, _ = load_device(enroll("stolen")), enroll("a"), enroll("b")
    backup = shutil.copytree(fleet, tmp_path / "backup")
    revoke_device(fleet, "a")
    returned = revoke_device(fleet, "b").chain[-1].signed
    revoke_device(backup, "stolen")
    assert adopt_trust_list(backup, returned)
    with pytest.raises(MessageError, match="revoked"):
        load_publisher(backup).certified(stolen.certificate)
    assert len(rotate_keys(backup).trust.revoked_device_keys) == 3


@pytest.mark.parametrize("fleet", [False], indirect=True)
def test_a_grant_cannot_turn_encryption_on(fleet, enroll):
    key = bytes(32)
    device, publisher = load_device(enroll("arm")), load_publisher(fleet)
    wrapped = cipher.wrap(replace(device.fleet, content_key=key), public_half(device.wrapping_key))
    grant = Wire(publisher.fleet, "default", publisher.signing_key, Random(0)).seal(
        Grant("arm", 1, wrapped)
    )
    wire = Wire(device.fleet, "default", device.signing_key, Random(0))
    with pytest.raises(MessageError, match="not encrypted"):
        Keyring(device, wire, "topic").take_grant(grant)
    assert wire.fleet == device.fleet
