"""`edge-pulse doctor` against Mosquitto, set up rightly and wrongly."""

import json
import logging
import socket
import subprocess
import sys
from contextlib import ExitStack
from datetime import datetime, timedelta, timezone

import numpy as np
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from paho.mqtt import subscribe

from edge_pulse import Publisher, Subscriber, Uploads
from edge_pulse.cli.doctor import probe
from edge_pulse.cli.main import main
from edge_pulse.keys.enrolment import init_fleet
from edge_pulse.keys.folders import load_fleet
from edge_pulse.protocol.topics import Topics
from edge_pulse_sims.brokers import LocalBroker
from support.paths import ROOT
from support.strict_mqtt import StrictMqtt

WEIGHTS = {"w": np.ones(4, np.float32)}


@pytest.fixture(scope="module")
def secrets(tmp_path_factory):
    out = tmp_path_factory.mktemp("doctor") / "secrets"
    command = [sys.executable, ROOT / "cloud/make_secrets.py", "--out", out]
    subprocess.run(command, check=True, capture_output=True)
    return out


@pytest.fixture
def doctor(capsys):
    def run(*arguments):
        status = main(["doctor", "--json", *map(str, arguments)])
        output = capsys.readouterr()
        found = {"ok": "", "unknown": "", "warning": "", "failure": "", "all": "".join(output)}
        for finding in map(json.loads, output.out.splitlines()):
            assert finding["remedy"] or finding["status"] in ("ok", "unknown")
            found[finding["status"]] += "{check}: {message} -> {remedy}\n".format(**finding)
        assert status == bool(found["failure"]), output
        return found

    return run


@pytest.fixture
def site(mosquitto_binary, secrets, tmp_path, doctor):
    """Starts a broker with the shipped ACL, and runs the doctor against it in a role."""
    robot = secrets / "devices/robot-1"
    cloud = ["--fleet", secrets / "fleet", "--username", "@cloud"]
    cloud += ["--password-file", secrets / "cloud/broker.password"]
    password = robot / "broker.password"
    roles = {
        "publisher": cloud,
        "device": ["--identity", robot, "--username", "robot-1", "--password-file", password],
        "both": [*cloud, "--identity", robot, "--device-password-file", password],
    }

    def run(role, *more, acl=None, config="", certificate=None):
        (tmp_path / "acl").write_text(acl or (secrets / "broker/acl").read_text())
        config += f"\nallow_anonymous false\npassword_file {secrets}/broker/passwords"
        config += f"\nacl_file {tmp_path}/acl"
        if certificate:
            config += f"\ncertfile {certificate}\nkeyfile {secrets}/broker/server.key"
        with LocalBroker("mosquitto", config) as broker:
            url = broker.url.replace("mqtt:", "mqtts:") if certificate else broker.url
            trust = ["--ca-file", secrets / "ca/ca.crt"] if certificate else []
            return doctor("--broker", url, *trust, *roles[role], *more)

    return run


@pytest.mark.parametrize("version", ["auto", "3.1.1"])
def test_the_shipped_deployment_passes_every_check(site, secrets, version):
    found = site("both", "--mqtt-version", version, certificate=secrets / "broker/server.crt")
    assert not found["failure"] and not found["warning"]
    assert version == "3.1.1" or not found["unknown"]
    assert found["ok"].count("the device can read") == 4
    assert "carries our largest packet" in found["ok"]


@pytest.mark.parametrize("role", ["publisher", "device"])
@pytest.mark.parametrize("version", ["5", "3.1.1"])
def test_one_login_admits_what_it_cannot_see(site, role, version):
    found = site(role, "--mqtt-version", version)
    assert not found["failure"]
    assert f"could not tell whether the {role} can read" in found["unknown"]
    assert (f"the {role} can write" in found["unknown"]) == (version == "3.1.1")
    assert found["warning"].count("\n") == 1 and "plain text" in found["warning"]


@pytest.mark.parametrize(
    ("role", "line", "expected"),
    [
        ("publisher", "topic write ep/*/+/step", "publisher cannot write ep/*/step"),
        ("device", "topic write ep/*/+/from/robot-1", "device cannot write ep/*/from/robot-1"),
        ("both", "topic read ep/*/+/to/robot-1", "device cannot read ep/*/to/robot-1"),
        ("both", "topic read ep/*/+/from/+", "publisher cannot read ep/*/from/+"),
        ("device", "topic write ep/*/+/up/robot-1", "device cannot write ep/*/up/robot-1"),
        ("both", "topic read ep/*/+/up/+", "publisher cannot read ep/*/up/+"),
    ],
)
def test_a_missing_acl_line_is_named(site, secrets, role, line, expected):
    acl = (secrets / "broker/acl").read_text()
    line = line.replace("*", load_fleet(secrets / "fleet").id)
    assert line in acl
    failure = site(role, acl=acl.replace(line, ""))["failure"]
    assert expected.replace("*", f"{load_fleet(secrets / 'fleet').id}/default") in failure
    assert failure.count("\n") == 1


def test_a_device_that_may_do_too_much_is_warned_of(site):
    found = site("device", acl="pattern readwrite ep/#\n")
    assert "/head" in found["warning"] and "can read other devices" in found["warning"]
    assert found["warning"].count("/up/+") == 2 and not found["failure"]


@pytest.mark.parametrize(
    ("limit", "role", "version"),
    [
        ("max_packet_size", "device", "5"),
        ("max_packet_size", "publisher", "3.1.1"),
        ("message_size_limit", "publisher", "5"),
        ("message_size_limit", "device", "5"),
        ("message_size_limit", "both", "3.1.1"),
    ],
)
def test_a_small_limit_fails_with_a_chunk_size_that_fits(site, limit, role, version):
    failure = site(role, "--mqtt-version", version, config=f"{limit} 10000")["failure"]
    assert failure.startswith("packet size") and "--chunk-bytes 8192" in failure


def test_the_suggested_chunk_size_passes(site):
    assert not site("both", "--chunk-bytes", 8192, config="max_packet_size 10000")["failure"]


def test_a_broker_without_retained_messages_is_warned_of(site):
    found = site("publisher", config="retain_available false")
    assert "retained messages" in found["warning"] and not found["failure"]


@pytest.mark.parametrize(
    ("role", "expected"),
    [("publisher", "/head did not come back"), ("both", "/robot-1 did not reach the publisher")],
)
def test_a_broker_that_acknowledges_and_drops_everything_fails(site, monkeypatch, role, expected):
    monkeypatch.setattr(probe, "_ARRIVAL_S", 0.1)
    assert expected in site(role, "--mqtt-version", "3.1.1", acl="pattern read #\n")["failure"]


def test_both_logins_keep_a_short_keepalive(mosquitto_binary, doctor, fleet, enroll, tmp_path):
    (tmp_path / "acl").write_text("pattern readwrite ep/#\npattern deny ep/+/+/step\n")
    with (
        LocalBroker("mosquitto", f"acl_file {tmp_path}/acl") as broker,
        StrictMqtt(broker.port, ServerKeepAlive=1, MaximumQoS=0) as strict,
    ):
        roles = "--fleet", fleet, "--identity", enroll("arm"), "--device-username", "arm"
        failure = doctor(*roles, "--broker", strict.url)["failure"]
    assert "/step did not reach the device" in failure and failure.count("\n") == 1
    assert not strict.broken


def test_a_wrong_password_fails_and_is_not_printed(site, tmp_path):
    (tmp_path / "wrong").write_text("hunter2")
    (tmp_path / "wrong").chmod(0o644)
    found = site("device", "--password-file", tmp_path / "wrong")
    assert "cannot log in as 'robot-1'" in found["failure"]
    assert "chmod o=" in found["warning"] and "hunter2" not in found["all"]


@pytest.mark.parametrize(
    ("days", "keeps_names", "status", "expected"),
    [
        ((-9, -1), True, "failure", "renew it"),
        ((2, 9), True, "failure", "set this machine's clock"),
        ((-1, 9), True, "warning", "expires on"),
        ((-1, 90), False, "failure", "covers 127.0.0.1"),
    ],
)
def test_certificate_faults(site, secrets, tmp_path, days, keeps_names, status, expected):
    good = x509.load_pem_x509_certificate((secrets / "broker/server.crt").read_bytes())
    start, end = (datetime.now(timezone.utc) + timedelta(days=n) for n in days)
    extensions = [
        extension
        for extension in good.extensions
        if keeps_names or not isinstance(extension.value, x509.SubjectAlternativeName)
    ]
    builder = x509.CertificateBuilder(
        good.issuer, good.subject, good.public_key(), 1, extensions=extensions
    )
    key = serialization.load_pem_private_key((secrets / "ca/ca.key").read_bytes(), None)
    issued = builder.not_valid_before(start).not_valid_after(end).sign(key, hashes.SHA256())
    (tmp_path / "server.crt").write_bytes(issued.public_bytes(serialization.Encoding.PEM))
    assert expected in site("device", certificate=tmp_path / "server.crt")[status]


def test_a_wrong_authority_fails(site, secrets, tmp_path):
    # Not the broker's own certificate, which Python 3.13 would trust as it stands.
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(timezone.utc)
    name = x509.Name.from_rfc4514_string("CN=another authority")
    other = x509.CertificateBuilder(name, name, key.public_key(), 1)
    other = other.not_valid_before(now).not_valid_after(now + timedelta(days=1))
    pem = other.sign(key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM)
    (tmp_path / "other.crt").write_bytes(pem)
    certificate = secrets / "broker/server.crt"
    found = site("device", "--ca-file", tmp_path / "other.crt", certificate=certificate)
    assert "--ca-file" in found["failure"] and "login" not in found["all"]


def test_a_wrong_scheme_fails(doctor, mosquitto, fleet):
    for scheme, check in (("mqtts", "tls"), ("ws", "login")):
        found = doctor("--fleet", fleet, "--broker", mosquitto.url.replace("mqtt", scheme))
        assert found["failure"].startswith(check)


def test_keys_are_checked_with_the_broker_down(doctor, enroll, tmp_path, no_broker):
    robot = enroll("arm")
    (robot / "device.key").chmod(0o644)
    init_fleet(tmp_path / "other")
    found = doctor("--fleet", tmp_path / "other", "--identity", robot, "--broker", no_broker)
    assert "belongs to fleet" in found["failure"] and "tcp: cannot connect" in found["failure"]
    assert "device.key" in found["warning"]
    assert "is missing" in doctor("--identity", tmp_path, "--broker", no_broker)["failure"]


def test_a_name_without_an_address_fails(doctor, fleet, no_broker, monkeypatch):
    def no_address(*_):
        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")

    monkeypatch.setattr(socket, "getaddrinfo", no_address)
    assert doctor("--fleet", fleet, "--broker", no_broker)["failure"].startswith("dns")


def test_a_broker_without_mqtt_5(doctor, fleet, enroll):
    with LocalBroker("amqtt") as broker:
        found = doctor("--fleet", fleet, "--identity", enroll("arm"), "--broker", broker.url)
    assert "MQTT 3.1.1" in found["ok"] and not found["failure"] and not found["unknown"]


def test_a_live_fleet_notices_nothing(doctor, mosquitto, fleet, enroll, caplog):
    robot, head = enroll("arm"), Topics(load_fleet(fleet).id, "default").head
    with ExitStack() as stack:
        publisher = stack.enter_context(Publisher(fleet, mosquitto.url))
        subscriber = stack.enter_context(Subscriber(robot, mosquitto.url))
        uploads = stack.enter_context(Uploads(fleet, mosquitto.url))
        publisher.publish(WEIGHTS)
        subscriber.upload(subscriber.wait(0, 30), b"experience")
        assert uploads.get(30)
        retained = subscribe.simple(head, hostname="127.0.0.1", port=mosquitto.port).payload
        caplog.clear()
        with caplog.at_level(logging.DEBUG, "edge_pulse"):
            found = doctor("--fleet", fleet, "--identity", robot, "--broker", mosquitto.url)
            after = subscribe.simple(head, hostname="127.0.0.1", port=mosquitto.port)
            publisher.publish({"w": -WEIGHTS["w"]})
            assert subscriber.wait(1, 30)
        assert not found["failure"] and not found["unknown"]
        assert after.retain and after.payload == retained
        ours = [record for record in caplog.records if record.name == "edge_pulse"]
        assert not [record.message for record in ours if record.levelno >= logging.WARNING]
        assert "connected" not in [record.event for record in ours]


def test_the_report_for_people(fleet, no_broker, capsys):
    assert main(["doctor", "--fleet", str(fleet), "--broker", no_broker]) == 1
    lines = capsys.readouterr().out.splitlines()
    assert [line.split()[0] for line in lines] == [*["ok"] * 5, "FAIL", "->", "5"]
    assert main(["doctor", "--broker", no_broker]) == 1
    assert "--fleet, --identity or both" in capsys.readouterr().err
