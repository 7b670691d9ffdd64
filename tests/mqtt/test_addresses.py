"""Several addresses of one broker, and the cap on sending."""

import json
import logging
import re
import socket
from contextlib import ExitStack, closing
from urllib.parse import quote

import pytest

from edge_pulse import Broker, EdgePulseError, Publisher, Subscriber
from edge_pulse.cli import config
from edge_pulse.cli.main import _parser, main
from edge_pulse.cli.options import broker_from
from edge_pulse.mqtt.broker import endpoint_of, endpoints_of
from edge_pulse.mqtt.connection import Address, Connection
from edge_pulse.protocol.actions import Publish
from edge_pulse.protocol.pacing import ReconnectBackoff
from edge_pulse_sims.brokers import LocalBroker, free_port
from support.events import brokers_in
from support.models import model
from support.recorder import Recorder
from support.waiting import wait_until

A, B = "mqtt://127.0.0.1:1", "ws://127.0.0.1:2"  # only parsed


@pytest.fixture
def pauses(monkeypatch, caplog):
    """For each pause, how many failures came before it. A pause outlasts the test."""
    caplog.set_level(logging.INFO, "edge_pulse")
    seen = []

    def next_delay_s(_):
        seen.append(len(brokers_in(caplog, "disconnected")))
        return 3600

    monkeypatch.setattr(ReconnectBackoff, "next_delay_s", next_delay_s)
    return seen


@pytest.fixture
def closed_ports():
    with ExitStack() as stack:
        bound = [stack.enter_context(socket.socket()) for _ in range(3)]
        for each in bound:
            each.bind(("127.0.0.1", 0))
        yield [f"mqtt://127.0.0.1:{each.getsockname()[1]}" for each in bound]


@pytest.mark.parametrize(
    "given",
    [[A, B], (A, B, A), f"{A},{B}", f" {A} , {B},\r\n", f"{A} {B}", Broker([A, B]), [Broker(A), B]],
)
def test_every_way_to_give_several(given):
    assert [endpoint.name for endpoint in endpoints_of(given)] == [A, B]


def test_each_address_keeps_its_own_login_and_none_is_shown():
    broker = Broker("mqtt://ann:hunter2,x@127.0.0.1:1,ws://bob:hunter3@127.0.0.1:2")
    endpoints = endpoints_of(broker)
    assert [(e.name, e.password) for e in endpoints] == [(A, "hunter2,x"), (B, "hunter3")]
    assert "hunter" not in repr(broker) + repr(endpoints)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ([], "give 1 to 64"),
        ([f"mqtt://127.0.0.1:{port}" for port in range(1, 66)], "give 1 to 64"),
        ("mqtt://ann:hunter2@127.0.0.1:1,127.0.0.1:2", "its own scheme"),
        (f"{A},tcp://ann:hunter2@127.0.0.1:2", "scheme is missing or unknown"),
        (Broker(A, max_sent_bytes_per_second=0), "above 0"),
        (Broker(A, max_sent_retained_per_second=0.01), "0.2 or more"),
        ("mqtt://ann:hunter2", "the port must be"),
        ("ann:hunter2://x@127.0.0.1", "scheme is missing or unknown"),
        ("mqtt://ann:hunter2,x://y@127.0.0.1", "percent-encoded"),
    ],
)
def test_mistakes_are_named_without_the_password(given, expected):
    with pytest.raises(EdgePulseError, match=expected) as raised:
        endpoints_of(given)
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize("scheme", ["mqtt", "wss"])
@pytest.mark.parametrize("start", ["#", "/", "?", "4711#", "4711/", "4711?", "x@y/", "x/", "["])
def test_a_password_that_breaks_the_url_must_be_encoded(scheme, start):
    url = f"{scheme}://ann:{start}hunter2@127.0.0.1:1"
    with pytest.raises(EdgePulseError, match="percent-encode the user name and password") as raised:
        endpoints_of(url)
    assert not re.search("hunter2|4711|ann:", f"{raised.value} {Broker(url)}")
    endpoint = endpoint_of(url.replace(f":{start}h", f":{quote(start, safe='')}h"))
    assert (endpoint.host, endpoint.password) == ("127.0.0.1", f"{start}hunter2")


def test_an_at_sign_that_can_end_no_password_stays_in_the_path():
    assert endpoint_of("ws://localhost/mqtt?as=a@b").websocket_path == "/mqtt?as=a@b"
    assert repr(Broker("ws://[::1]:2/mqtt,ws://[::1]")) == "Broker('ws://[::1]:2/mqtt,ws://[::1]')"


def test_commands_take_several_from_the_strongest_source(tmp_path, monkeypatch):
    def endpoints(*flags):
        words = ["serve", "--fleet=fleet", f"--config={tmp_path}/a.toml", *flags]
        return endpoints_of(broker_from(config.parse(_parser("serve"), words, ["serve"], _parser)))

    (tmp_path / "a.toml").write_text(f"broker = {[A, B]}\nmax-sent-messages-per-second = 90")
    assert [(e.name, e.max_sent_messages_per_s) for e in endpoints()] == [(A, 90), (B, 90)]
    monkeypatch.setenv("EDGE_PULSE_BROKER", f"{B}, mqtt://ann:it's@127.0.0.1:1")
    assert [(e.name, e.password) for e in endpoints()] == [(B, None), (A, "it's")]
    assert endpoints("--max-sent-retained-per-second=0.5")[0].max_sent_retained_per_s == 0.5
    assert [e.port for e in endpoints("--broker", f"{A}1", "--broker", f"{B}2")] == [11, 22]


def test_it_pauses_only_when_every_address_has_failed(closed_ports, pauses, caplog):
    urls = [url.replace("//", "//ann:hunter2@") for url in closed_ports]
    with closing(Connection(endpoints_of(urls), "test")) as connection:
        assert wait_until(lambda: pauses) == [3] and connection.problem
    assert sorted(brokers_in(caplog, "disconnected")) == sorted(closed_ports)
    assert "hunter2" not in caplog.text


def test_clients_spread_over_the_addresses(broker):
    with Recorder(broker.port) as first, Recorder(broker.port) as second:
        endpoints = endpoints_of(Broker([first.url, second.url], mqtt_version="3.1.1"))
        while not (first.sessions and second.sessions):
            assert len(first.sessions + second.sessions) < 40
            with closing(Connection(endpoints, "test")) as connection:
                wait_until(lambda: connection.is_connected)


def test_dead_addresses_hold_up_nobody(broker, closed_ports, fleet, enroll, pauses, caplog):
    urls = [*closed_ports, broker.url]
    with Subscriber(enroll("arm"), ",".join(urls)) as robot:
        wait_until(lambda: robot.stats.connected)
        with Publisher(fleet, urls) as publisher:
            digest = publisher.publish(model()).digest
            assert robot.wait(timeout=60).digest == digest
            with Publisher(fleet, broker.url):
                assert "is the right broker" not in caplog.text
    assert not pauses and brokers_in(caplog, "connected") == [broker.url] * 2


def test_the_mqtt_version_is_kept_for_each_address(mosquitto, monkeypatch):
    monkeypatch.setattr(ReconnectBackoff, "next_delay_s", lambda _: 0)
    with (
        Recorder(mosquitto.port) as new,
        Recorder(mosquitto.port, refuses_mqtt5=True) as old,
        closing(Connection(endpoints_of([new.url, old.url]), "test")) as connection,
    ):
        for _ in range(4):
            session = wait_until(lambda: connection._session)
            session.client.socket().shutdown(socket.SHUT_RDWR)
            wait_until(lambda: connection._session not in (None, session))  # noqa: B023
    assert [session.protocol for session in new.sessions[:2]] == [5, 5]
    assert [session.protocol for session in old.sessions[:3]] == [5, 4, 4]


@pytest.mark.parametrize(("payload_bytes", "least", "most"), [(100, 95, 100), (17_000, 29, 30)])
def test_the_caps_bound_every_second(payload_bytes, least, most):
    broker = Broker(A, max_sent_messages_per_second=100, max_sent_bytes_per_second=500_000)
    address, message = Address(endpoint_of(broker)), Publish("topic", bytes(payload_bytes))
    ticks = [*range(8192), *range(40_960, 49_152)]  # a rest earns no burst
    sent = [tick for tick in ticks for _ in range(3) if address.admits(tick / 4096, message)]
    assert least <= max(sum(a <= b < a + 4096 for b in sent) for a in sent) <= most


def test_messages_over_the_cap_wait_and_fill_the_window(broker):
    class Machine:
        connected = disconnected = receive = lambda *_: None

    with Recorder(broker.port) as link:
        capped = Broker(link.url, mqtt_version="3.1.1", max_sent_messages_per_second=1e-4)
        with closing(Connection(endpoints_of(capped), "test")) as connection:
            wait_until(lambda: connection.is_connected)
            connection.deliver(Machine(), 0)
            room = connection.room
            connection.perform([Publish(f"topic/{i}", b"x") for i in range(room)])
            wait_until(lambda: connection.room)
            assert connection.room == 1
        wait_until(lambda: link.sessions[0].has_ended)
    assert [message.topic for message in link.sessions[0].published] == ["topic/0"]


def test_the_doctor_checks_each_address_and_that_they_are_one_broker(
    mosquitto, fleet, no_broker, capsys
):
    def failures(*urls):
        main(["doctor", "--json", f"--fleet={fleet}", *(f"--broker={url}" for url in urls)])
        findings = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
        assert sum(finding["check"] == "login" for finding in findings) == 2
        assert sum(finding["check"] == "cluster" for finding in findings) == 2
        return [finding["message"] for finding in findings if finding["status"] == "failure"]

    port = free_port()
    one_way = f"connection b\naddress 127.0.0.1:{mosquitto.port}\ntopic ep/# out"
    with LocalBroker("mosquitto", f"listener {port} 127.0.0.1\n{one_way}") as other:
        (failure,) = failures(no_broker, other.url, f"mqtt://127.0.0.1:{port}")
        assert failure.startswith(f"{no_broker}: cannot connect")
        assert failures(mosquitto.url, other.url) == [
            f"messages do not pass from {mosquitto.url} to {other.url}"
        ]
