"""What the commands that change trust do to folders."""

import itertools
import json
import os
import shutil
import threading
from pathlib import Path

import numpy as np
import pytest

from edge_pulse import Broker, Publisher, Subscriber
from edge_pulse.errors import EdgePulseError, MessageError
from edge_pulse.keys import enrolment, rotation
from edge_pulse.keys.enrolment import enroll_device, init_fleet
from edge_pulse.keys.folders import (
    enrolled_names,
    load_device,
    load_fleet,
    load_publisher,
    load_root_key,
)
from edge_pulse.trust.credentials import public_half
from edge_pulse_sims.brokers import LocalBroker
from support.paths import GOLDEN_FILES


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def fingerprints(output):
    return [line for line in output.splitlines() if "fingerprint:" in line]


@pytest.mark.parametrize("fleet", [True, False], indirect=True)
def test_a_device_enrols_by_its_public_half(site, fleet, command, tmp_path):
    robot, sent = tmp_path / "mon robot é", tmp_path / "sent.json"
    asked = command("keygen", robot)
    with pytest.raises(EdgePulseError, match=r"enrolment\.json is missing"):
        load_device(robot)
    answered = command("enroll", fleet, "arm", "--request", robot / "request.json", "--out", sent)
    shutil.copy(sent, robot / "enrolment.json")
    assert fingerprints(command("keygen", robot)) == fingerprints(answered)
    assert fingerprints(asked) == fingerprints(answered)[:1] != []

    travelled = sent.read_text() + (robot / "request.json").read_text()
    for file in (robot / "private.key", fleet / "publisher.key", fleet / "root.key"):
        keys = [key for key in json.loads(file.read_text()).values() if isinstance(key, str)]
        assert keys and not any(key in travelled for key in keys)
    assert (robot / "private.key").stat().st_mode & 0o777 == 0o600
    assert load_device(robot).fleet == load_fleet(fleet)
    rotation.rotate_keys(fleet, root=True)
    site.publish(site.publisher(), 1, site.device(robot))


def test_bad_requests_and_enrolments_are_explained(fleet, command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "ab":
        command("keygen", name)
    command("enroll", fleet, "a", "--request", "a", "--out", "lost")
    command("enroll", fleet, "a", "--request", "a", "--out", "a")
    requests = [json.loads(Path(name, "request.json").read_text()) for name in "ab"]
    swapped = requests[1] | {"wrapping_key": requests[0]["wrapping_key"]}
    Path("swapped.json").write_text(json.dumps(swapped))
    before = contents(tmp_path)
    for arguments, complaint in {
        "b --request a --out x": "already enrolled as 'a'",
        "a --request b --out x": "already enrolled",
        "b --request swapped.json --out x": "altered",
        "b --request b/private.key --out x": "keygen",
        "b --request b --out a": "never overwritten",
    }.items():
        assert complaint in command("enroll", fleet, *arguments.split(), status=1)
    assert contents(tmp_path) == before
    shutil.copy("a/enrolment.json", "b")
    assert "another device" in command("keygen", "b", status=1)
    command("revoke", fleet, "a")
    assert "revoked" in command("enroll", fleet, "a", "--request", "a", "--out", "x", status=1)


def test_changes_are_logged_and_a_revoked_device_loses_its_rules(
    fleet, enroll, command, query, monkeypatch
):
    monkeypatch.setenv("EDGE_PULSE_OPERATOR", "ada")
    enroll("arm"), enroll("leg")
    for kind, name in (("device", "arm"), ("canary", "arm"), ("group", "arm"), ("device", "leg")):
        query(f"INSERT INTO rules VALUES ('night', '{kind}', '{name}', 1, 1, x'00', 0, 1)")
    query("INSERT INTO groups VALUES ('arm', 'arm'), ('arm', 'leg')")
    command("rotate", fleet, "--reason", "yearly")
    assert "decrypt no later" in command("revoke", fleet, "arm", "--reason", "it's\nstolen")

    assert query("SELECT kind, name FROM rules") == [("device", "leg"), ("group", "arm")]
    assert query("SELECT device, number FROM groups, revision") == [("leg", 1)]
    assert query("SELECT who, action, target, detail FROM audit") == [
        ("ada", "enroll", "arm", ""),
        ("ada", "enroll", "leg", ""),
        ("ada", "rotate", "signing key", "trust epoch 2. yearly"),
        ("ada", "revoke", "arm", "trust epoch 3. it's stolen"),
    ]
    assert "revoked already" in command("revoke", fleet, "arm", status=1)


def test_a_damaged_catalogue_does_not_stop_a_revocation(fleet, enroll, command):
    certificate = load_device(enroll("arm")).certificate
    (fleet / "catalogue.sqlite").write_bytes(b"rot" * 1000)
    assert "is revoked, but" in command("revoke", fleet, "arm", status=1)
    with pytest.raises(MessageError, match="revoked"):
        load_publisher(fleet).certified(certificate)
    (fleet / "catalogue.sqlite").unlink()
    assert "epoch 2" in command("revoke", fleet, "arm")
    assert enrolled_names(fleet) == []


def test_no_change_of_trust_is_made_without_the_root_key(fleet, enroll, command, tmp_path):
    enroll("arm")
    old = shutil.copy(fleet / "root.key", tmp_path / "old.key")
    command("rotate", fleet, "--root")
    (fleet / "root.key").unlink()
    before = contents(tmp_path)
    for arguments in (["rotate", fleet], ["revoke", fleet, "arm"]):
        assert "--root-key" in command(*arguments, status=1)
        assert "replaced" in command(*arguments, "--root-key", old, status=1)
    assert contents(tmp_path) == before


def test_certificates_made_by_a_replaced_root_key_are_refused(fleet, enroll, tmp_path):
    honest, loot = load_device(enroll("arm")), shutil.copytree(fleet, tmp_path / "loot")
    rotation.rotate_keys(fleet, root=True)
    shutil.rmtree(loot / "devices")
    publisher = load_publisher(fleet)
    for name in ("arm", "new"):
        with pytest.raises(MessageError, match="root key"):
            publisher.certified(enroll_device(loot, name, tmp_path / f"x{name}").certificate)
    assert publisher.certified(honest.certificate).name == "arm"


def test_the_root_is_not_rotated_if_that_would_lock_a_device_out(fleet, enroll, command):
    enroll("arm")
    (fleet / "devices/arm.json").write_text("{")
    assert "arm.json is damaged" in command("rotate", fleet, "--root", status=1)
    assert load_fleet(fleet).trust.epoch == 1


def test_a_root_rotation_waits_for_an_enrolment(fleet, enroll, monkeypatch):
    rotating = threading.Thread(target=rotation.rotate_keys, args=(fleet, None, True))
    create = enrolment.create_key_files

    def slowly(files):
        rotating.start()
        rotating.join(0.3)
        assert load_fleet(fleet).trust.epoch == 1
        create(files)

    monkeypatch.setattr(enrolment, "create_key_files", slowly)
    device = load_device(enroll("arm"))
    rotating.join()
    publisher = load_publisher(fleet)
    assert (publisher.fleet.trust.epoch, publisher.certified(device.certificate).name) == (2, "arm")


@pytest.mark.parametrize("name", ["rotate", "rotate the root", "revoke"])
def test_a_crash_between_any_two_writes_loses_no_key(fleet, enroll, tmp_path, monkeypatch, name):
    class Crash(BaseException):
        pass

    device = load_device(enroll("arm"))
    change = {
        "rotate": rotation.rotate_keys,
        "rotate the root": lambda folder: rotation.rotate_keys(folder, root=True),
        "revoke": lambda folder: rotation.revoke_device(folder, "arm"),
    }[name]

    def crashes(folder, after):
        syncs = itertools.count()

        def failing(_):  # each file is synced before its rename, and its folder after
            if next(syncs) == after:
                raise Crash

        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", failing)
            try:
                change(folder)
            except Crash:
                return True
        return False

    epochs = []
    while crashes(copy := shutil.copytree(fleet, tmp_path / str(len(epochs))), len(epochs)):
        now = load_publisher(copy).fleet
        load_root_key(now, copy / "root.key")
        assert (now.content_key == device.fleet.content_key) == (now.trust.epoch == 1)
        epochs.append(now.trust.epoch)
        if enrolled_names(copy):
            change(copy)
        now, followed = load_publisher(copy).fleet, device.fleet
        for signed in now.lists_after(1):
            followed = followed.advanced_by(signed)
        assert followed.trust == now.trust
    assert len(epochs) >= 6 and set(epochs) == {1, 2}


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give files away")
def test_what_root_writes_stays_readable_by_the_folders_owner(fleet, enroll):
    for path in (fleet, *fleet.iterdir()):
        os.chown(path, 1234, 1234)
    enroll("arm")
    rotation.rotate_keys(fleet, root=True)
    assert {path.stat().st_uid for path in fleet.rglob("*")} == {1234}


def test_format_1_folders_open_after_rotations_and_a_revocation(tmp_path, command, no_broker):
    folders = shutil.copytree(GOLDEN_FILES / "trust-v1", tmp_path / "copy")
    fleet, robot = folders / "fleet", folders / "device"
    publisher = load_publisher(fleet)
    assert (publisher.fleet.trust.epoch, len(publisher.fleet.root_keys)) == (4, 2)
    assert publisher.certified(load_device(robot).certificate).name == "golden"
    revoked = public_half(load_device(folders / "revoked").signing_key)
    assert publisher.fleet.trust.revoked_device_keys == (revoked,)
    with Subscriber(robot, no_broker) as offline:
        assert offline.current.metadata == {"epoch": 4}

    request = (robot / "request.json").read_bytes()
    assert (
        fingerprints(command("keygen", robot))
        == (folders / "fingerprints.txt").read_text().splitlines()
    )
    assert (robot / "request.json").read_bytes() == request
    before = contents(folders / "mosquitto")
    command("mosquitto", fleet, "--out", folders / "mosquitto")
    assert contents(folders / "mosquitto") == before
    command("rotate", fleet, "--root")


def test_mosquitto_keeps_passwords_but_not_for_a_name_that_was_revoked(
    fleet, enroll, command, tmp_path
):
    out = tmp_path / "broker"
    enroll("arm"), enroll("leg"), enroll("gone")
    command("mosquitto", fleet, "--out", out)
    assert not any(path.stat().st_mode & 0o077 for path in (out, *out.rglob("*")))
    before = dict(line.split(":") for line in (out / "passwords").read_text().splitlines())
    stolen = (out / "logins/leg.password").read_text()
    (out / "logins/arm.password").unlink()  # handed out
    for name in ("leg", "gone"):
        command("revoke", fleet, name)
    enroll_device(fleet, "leg", tmp_path / "new leg")

    assert "2 kept, 1 new (leg), 2 removed (gone, leg)" in command("mosquitto", fleet, "--out", out)
    after = dict(line.split(":") for line in (out / "passwords").read_text().splitlines())
    assert {user for user in after if after[user] != before[user]} == {"leg"}
    assert sorted(path.stem for path in (out / "logins").iterdir()) == ["@cloud", "leg"]
    assert (out / "logins/leg.password").read_text() != stolen
    assert "gone" not in (out / "acl").read_text() + (out / "passwords").read_text()


def test_mosquitto_overwrites_nobody_elses_files(fleet, command, tmp_path):
    init_fleet(tmp_path / "other")
    command("mosquitto", tmp_path / "other", "--out", tmp_path / "theirs")
    (tmp_path / "acl").write_text("topic read #\n")
    assert "is for fleet" in command("mosquitto", fleet, "--out", tmp_path / "theirs", status=1)
    assert "did not write" in command("mosquitto", fleet, "--out", tmp_path, status=1)
    assert (tmp_path / "acl").read_text() == "topic read #\n"


def test_mosquitto_takes_the_files_for_awkward_names(mosquitto_binary, fleet, command, tmp_path):
    out, name, user = (
        tmp_path / "les accès",
        "@cloud: +/# %u é.1",
        "%40cloud%3A%20%2B%2F%23%20%25u%20%C3%A9.1",
    )
    enroll_device(fleet, name, tmp_path / "robot")
    printed = command("mosquitto", fleet, "--out", out).splitlines()
    config = [line.strip() for line in printed if line.startswith("  ") and "sudo" not in line]

    def login(user):
        password = (out / f"logins/{user}.password").read_text().strip()
        return Broker(broker.url, username=user, password=password)

    with (
        LocalBroker("mosquitto", "\n".join(config)) as broker,
        Publisher(fleet, login("@cloud")) as publisher,
    ):
        receipt = publisher.publish({"w": np.random.default_rng(0).random(20_000)})
        with Subscriber(tmp_path / "robot", login(user)) as robot:
            assert robot.wait(timeout=30).digest == receipt.digest


def test_the_root_key_is_rotated_only_from_the_command_line(fleet, command, tmp_path, monkeypatch):
    before, config = contents(fleet), tmp_path / "options.toml"
    config.write_text("[rotate]\nroot = true\n")
    assert "only from the command line" in command("rotate", fleet, "--config", config, status=1)
    monkeypatch.setenv("EDGE_PULSE_ROOT", "1")
    assert "only from the command line" in command("rotate", fleet, status=1)
    assert contents(fleet) == before
    assert "Replaced the root key" in command("rotate", fleet, "--root")
