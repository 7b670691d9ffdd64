"""Every way to reach a broker, and what each failure says."""

import datetime
import ipaddress
import socket
import subprocess
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from edge_pulse import Broker, EdgePulseError, Publisher, Subscriber
from edge_pulse.mqtt.broker import endpoint_of
from edge_pulse.mqtt.connection import Connection
from edge_pulse.mqtt.session import cause_of
from edge_pulse.protocol.actions import Publish
from edge_pulse_sims.brokers import LocalBroker, free_port
from edge_pulse_sims.link_profiles import LinkProfile
from edge_pulse_sims.links import FaultyLink
from support.models import model, same_bits
from support.waiting import wait_until


def self_signed(path, starts_in_days=-1):
    key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string("CN=test")
    start = datetime.datetime.now(datetime.timezone.utc) + datetime.timedelta(starts_in_days)
    address = x509.IPAddress(ipaddress.ip_address("127.0.0.1"))
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number())
        .not_valid_before(start)
        .not_valid_after(start + datetime.timedelta(30))
        .add_extension(x509.SubjectAlternativeName([address]), critical=False)
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    private = key.private_bytes(
        pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    path.write_bytes(certificate.public_bytes(pem) + private)
    return path


@pytest.fixture(scope="module")
def secured(mosquitto_binary, tmp_path_factory):
    """Brokers by name, for one Mosquitto with a listener of each kind."""
    folder = tmp_path_factory.mktemp("broker")
    server, client = self_signed(folder / "server.pem"), self_signed(folder / "client.pem")
    future, past = self_signed(folder / "future.pem", 999), self_signed(folder / "past.pem", -999)
    passwd = Path(mosquitto_binary).with_name("mosquitto_passwd")
    passwd = passwd if passwd.exists() else "mosquitto_passwd"
    subprocess.run([passwd, "-b", "-c", folder / "passwords", "ann", "p@ss/é"], check=True)

    def tls(pem):
        return f"certfile {pem}\nkeyfile {pem}\n"

    listeners = {
        "mqtt": ("mqtt", "", {}),
        "mqtts": ("mqtts", tls(server), {"ca_file": server}),
        "mutual": (
            "mqtts",
            tls(server) + f"cafile {client}\nrequire_certificate true\n",
            {"ca_file": server, "cert_file": client, "key_file": client},
        ),
        "future": ("mqtts", tls(future), {"ca_file": future}),
        "past": ("mqtts", tls(past), {"ca_file": past}),
        "ws": ("ws", "protocol websockets\nsocket_domain ipv4\n", {}),
        "wss": (
            "wss",
            "protocol websockets\nsocket_domain ipv4\n" + tls(server),
            {"ca_file": server},
        ),
    }
    config, brokers = f"allow_anonymous false\npassword_file {folder}/passwords\n", {}
    for name, (scheme, lines, files) in listeners.items():
        port = free_port()
        config += f"listener {port} 127.0.0.1\n{lines}"
        brokers[name] = {"url": f"{scheme}://ann:p%40ss%2F%C3%A9@127.0.0.1:{port}", **files}
    with LocalBroker("mosquitto", config):
        yield brokers


@pytest.mark.parametrize("version", ["3.1.1", "5"])
@pytest.mark.parametrize("listener", ["mqtt", "mqtts", "mutual", "ws", "wss"])
def test_a_release_arrives(fleet, enroll, secured, listener, version):
    broker = Broker(**secured[listener], mqtt_version=version)
    with (
        Publisher(fleet, broker, chunk_bytes=3500) as publisher,
        Subscriber(enroll("r"), broker) as subscriber,
    ):
        publisher.publish(model(40_000))
        assert same_bits(subscriber.wait(timeout=60).weights, model(40_000))


@pytest.mark.parametrize("listener", ["ws", "wss"])
def test_a_websocket_on_a_slow_link_loses_no_packet(secured, listener):
    address, _, port = secured[listener]["url"].rpartition(":")
    with FaultyLink("127.0.0.1", int(port), LinkProfile("slow", 4e6, 4e6)) as link:
        endpoint = endpoint_of(Broker(**secured[listener] | {"url": f"{address}:{link.port}"}))
        with closing(Connection(endpoint, "test")) as connection:
            session = wait_until(lambda: connection._session)
            # On loopback the kernel might take a whole window at once.
            with socket.fromfd(session.client.socket().fileno(), socket.AF_INET, 1) as duplicate:
                duplicate.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 16_384)
            connection.deliver(SimpleNamespace(connected=id, disconnected=list), 0)
            connection.perform([Publish("t", bytes(30_000))] * connection.room)
            wait_until(lambda: connection.is_flushed, 15)
            assert connection._session is session


@pytest.mark.parametrize(
    ("listener", "change", "complaint", "cause"),
    [
        ("mqtt", {"password": "wrong"}, "username and password", "login"),
        ("mqtts", {"ca_file": None}, "CA file", "certificate"),
        ("mutual", {"cert_file": None, "key_file": None}, "the client certificate", "certificate"),
        ("future", {}, "this machine's clock says", "certificate"),
        ("past", {}, "this machine's clock says", "certificate"),
    ],
)
def test_a_failed_login_names_its_cause(
    enroll, secured, caplog, listener, change, complaint, cause
):
    with Subscriber(enroll("r"), Broker(**secured[listener] | change)) as subscriber:
        wait_until(lambda: complaint in caplog.text)
        assert not subscriber.stats.connected
    reasons = [record.fields["reason"] for record in caplog.records if complaint in record.message]
    assert {cause_of(reason) for reason in reasons} == {cause}
    assert "p%40ss" not in caplog.text


def test_an_unreachable_broker_is_named_in_the_timeout(enroll, no_broker, caplog):
    with Subscriber(enroll("r"), no_broker) as subscriber:
        wait_until(lambda: "cannot reach" in caplog.text)
        with pytest.raises(TimeoutError, match=f"cannot reach {no_broker}.*broker is running"):
            subscriber.wait(timeout=0)


@pytest.mark.parametrize(
    "url",
    [
        "127.0.0.1:1883",
        "http://127.0.0.1",
        "mqtt://",
        "mqtt://[::1",
        "mqtt://a:hunter2@127.0.0.1:99999",
        "mqtt://a:hunter2/x@127.0.0.1",
        "mqtt://127.0.0.1/topic",
        "mqtt://two words",
    ],
)
def test_a_bad_url_is_explained_and_stores_nothing(fleet, url):
    before = sorted(fleet.iterdir())
    with pytest.raises(EdgePulseError, match="bad broker URL") as raised:
        Publisher(fleet, url)
    assert "hunter2" not in str(raised.value)
    assert sorted(fleet.iterdir()) == before
