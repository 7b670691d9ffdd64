"""A fleet folder that is restored from a backup, and whose keys are then changed too early."""

import json
import shutil
from functools import partial
from random import Random
from urllib.parse import urlsplit

import pytest
from paho.mqtt.publish import single

from edge_pulse.keys.folders import enrolled_names, load_device, load_fleet, load_root_key
from edge_pulse.keys.forks import recorded_forks
from edge_pulse.keys.rotation import keep_forked_list, revoke_device, rotate_keys
from edge_pulse.protocol.messages import Head
from edge_pulse.protocol.topics import Topics
from edge_pulse.protocol.wire import Wire
from edge_pulse.trust.credentials import TrustList, public_half, sign_statement
from edge_pulse.trust.forks import fork_of
from support.events import events_in
from support.paths import GOLDEN_FILES
from support.waiting import wait_until

CHANGES = {
    "rotate": rotate_keys,
    "root": partial(rotate_keys, root=True),
    "stolen": partial(revoke_device, name="stolen"),
    "sold": partial(revoke_device, name="sold"),
}


@pytest.fixture
def fork(fleet, enroll, tmp_path):
    """Makes the changes of each history, and returns the restored folder."""
    for name in ("arm", "leg", "stolen", "sold"):
        enroll(name)
    shutil.copytree(fleet, tmp_path / "backup")

    def change(lost, since):
        restored = shutil.copytree(tmp_path / "backup", tmp_path / "restored")
        for folder, changes in ((fleet, lost), (restored, since)):
            for each in changes.split():
                CHANGES[each](folder)
        return restored

    return change


@pytest.fixture
def doctor(command, broker):
    return lambda folder, *more, status: command(
        "doctor", "--fleet", folder, "--broker", broker.url, *more, status=status
    )


@pytest.fixture(autouse=True)
def short_wait_for_answers(monkeypatch):
    monkeypatch.setattr("edge_pulse.cli.doctor.forks._ANSWER_S", 0.1)
    monkeypatch.setattr("edge_pulse.cli.doctor.forks._ROUNDS", 30)


def on_the_lost_list(site, folder):
    with site.publisher() as publisher:
        site.publish(publisher, 1, device := site.device(folder))
    return device


def told(caplog):
    return wait_until(lambda: events_in(caplog, "trust_forked"))[0].getMessage()


@pytest.mark.parametrize(
    ("fleet", "lost", "since"),
    [
        (True, "stolen", "rotate"),
        (False, "rotate", "rotate"),
        (False, "stolen", "sold"),
        (True, "stolen", "rotate rotate"),
    ],
    indirect=["fleet"],
)
def test_serve_names_it_and_a_rotation_mends_it(site, fork, tmp_path, caplog, lost, since):
    restored = fork(lost, since)
    arm = on_the_lost_list(site, tmp_path / "arm")
    publisher, leg = site.publisher(restored), site.device(tmp_path / "leg")
    said = told(caplog)
    assert "two trust lists share epoch 2" in said and "edge-pulse rotate" in said
    assert ("'stolen'" in said) == (lost == "stolen")

    now = rotate_keys(restored)
    site.publish(publisher, 2, arm, leg)
    assert not recorded_forks(restored, now)
    for name in ("stolen", "sold"):
        key, is_revoked = (
            public_half(load_device(tmp_path / name).signing_key),
            name in lost + since,
        )
        assert (key in now.revoked_device_keys) == is_revoked
        assert (name not in enrolled_names(restored)) == is_revoked


def test_doctor_names_it_by_each_kind_of_evidence(site, fleet, fork, doctor, tmp_path, monkeypatch):
    restored = fork("stolen", "rotate")
    arm = on_the_lost_list(site, tmp_path / "arm")
    assert "no other trust list" in doctor(fleet, status=0)
    said = doctor(restored, status=1)
    assert "share epoch 2" in said and "'stolen'" in said and "until it logs trust_forked" in said
    arm.close()
    monkeypatch.setattr("edge_pulse.cli.doctor.forks._ROUNDS", 1)
    assert "share epoch 2" in doctor(restored, status=1)  # by the retained head
    assert "'stolen'" in doctor(restored, "--identity", tmp_path / "arm", status=1)
    keep_forked_list(restored, load_fleet(fleet).chain[-1].signed)
    said = doctor(restored, status=1)
    assert "'stolen'" in said and "until it logs" not in said
    assert "foreign_trust" in doctor(tmp_path / "backup", "--identity", tmp_path / "arm", status=1)
    rotate_keys(restored)
    doctor(restored, status=0)


def test_a_head_on_a_devices_own_topic_is_no_evidence(site, fleet, enroll, broker, doctor):
    folder, now = enroll("arm"), rotate_keys(fleet)
    wire = Wire(now, "default", load_device(folder).signing_key, Random(0))
    topic, head = Topics(now.id, "default").from_device("arm"), Head(2, 1, bytes(32))
    on_the_lost_list(site, folder)
    single(topic, wire.seal(head), 1, True, "127.0.0.1", urlsplit(broker.url).port)
    assert "share epoch" not in doctor(fleet, status=0)


@pytest.mark.parametrize(("lost", "since"), [("stolen root", "rotate"), ("stolen", "root rotate")])
def test_another_root_key_needs_the_backup_again(site, fleet, fork, tmp_path, caplog, lost, since):
    restored = fork(lost, since + " rotate" * ("root" in lost))
    arm = on_the_lost_list(site, tmp_path / "arm")
    with site.publisher(restored):
        assert "restore that backup again" in told(caplog)
    publisher = site.publisher(backup := tmp_path / "backup")
    site.publish(publisher, 2)
    wait_until(lambda: load_fleet(backup).trust == load_fleet(fleet).trust)
    rotate_keys(backup, fleet / "root.key")
    site.publish(publisher, 3, arm)
    assert "stolen" not in enrolled_names(backup)


def test_no_list_of_one_history_is_a_fork(fork, fleet):
    lists = [load_fleet(fleet).chain[-1].signed]
    for change in ["stolen", "rotate", "root", "sold", "root", "rotate"]:
        now = CHANGES[change](fleet)
        lists.append(now.chain[-1].signed)
        assert not any(fork_of(now, signed) for signed in lists)


def test_a_former_root_key_revokes_nobody(fleet, enroll):
    key = public_half(load_device(enroll("arm")).signing_key)
    old_root = load_root_key(load_fleet(fleet), fleet / "root.key")
    now = rotate_keys(fleet, root=True)
    for epoch in (1, 2, 3):
        keep_forked_list(fleet, sign_statement(TrustList(epoch, (key,), (key,)), now.id, old_root))
    assert not rotate_keys(fleet).revoked_device_keys


def test_the_golden_record_is_read(tmp_path):
    folder = shutil.copytree(GOLDEN_FILES / "trust-v1/fleet", tmp_path / "golden")
    shutil.copy(GOLDEN_FILES / "forks-v1.json", folder / "forks.json")
    [fork] = recorded_forks(folder, load_fleet(folder)).values()
    assert json.loads((folder / "forks.json").read_text())["format"] == 1
    assert fork.revoked == {bytes(32)} and fork.revoked < rotate_keys(folder).revoked_device_keys
