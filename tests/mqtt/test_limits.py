"""The limits that a broker announces, and the pacing of retained messages."""

import logging
import re
import time
from contextlib import closing, contextmanager
from itertools import pairwise

import pytest
from paho.mqtt import subscribe

from edge_pulse import Broker, Publisher, Subscriber
from edge_pulse.cli.main import main
from edge_pulse.keys.folders import load_fleet
from edge_pulse.mqtt.broker import endpoints_of
from edge_pulse.mqtt.connection import Connection
from edge_pulse.protocol.actions import Publish, Subscribe
from edge_pulse.protocol.topics import Topics
from edge_pulse_sims.brokers import LocalBroker
from support.events import events_in
from support.models import model, same_bits
from support.strict_mqtt import StrictMqtt
from support.waiting import wait_until


class Listener:
    def __init__(self, connection):
        self._connection, self._heard = connection, []

    connected = disconnected = lambda *_: None

    def receive(self, now, topic, payload):
        self._heard.append(payload)

    def heard(self):
        self._connection.deliver(self, 0)
        return self._heard


@contextmanager
def connected(broker):
    with closing(Connection(endpoints_of(broker), "test")) as connection:
        wait_until(lambda: connection.is_connected)
        listener = Listener(connection)
        listener.heard()
        yield connection, listener.heard


def deliver(fleet, robot, url, **options):
    with Subscriber(robot, url) as subscriber, Publisher(fleet, url, **options) as publisher:
        version = publisher.publish(model(200_000)).version
        assert same_bits(subscriber.wait(version - 1, timeout=60).weights, model(200_000))
        publisher.close(timeout=0)  # or it would wait for robots of earlier publishers


@pytest.mark.parametrize("most", [1, 10])
def test_the_receive_maximum_is_kept(mosquitto, fleet, enroll, most):
    with StrictMqtt(mosquitto.port, ReceiveMaximum=most) as strict:
        deliver(fleet, enroll("arm"), strict.url)
    assert (strict.broken, strict.sessions) == ([], 2)


@pytest.mark.parametrize("config", ["max_qos 0", "retain_available false"])
def test_a_release_arrives_without_a_feature(mosquitto_binary, fleet, enroll, caplog, config):
    with LocalBroker("mosquitto", config) as broker:
        deliver(fleet, enroll("arm"), broker.url)
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


def test_at_qos_0_a_message_is_flushed_only_once_the_broker_has_it(mosquitto):
    with (
        StrictMqtt(mosquitto.port, MaximumQoS=0) as strict,
        connected(strict.url) as (connection, heard),
    ):
        payloads = [bytes([i]) for i in range(connection.room)]
        connection.perform([Subscribe(("t",)), *(Publish("t", each) for each in payloads)])
        wait_until(lambda: connection.is_flushed)
        assert heard() == payloads and not strict.broken


def test_the_packet_limit_is_kept_to_the_byte(mosquitto, caplog):
    with (
        StrictMqtt(mosquitto.port, MaximumPacketSize=1000) as strict,
        connected(strict.url) as (connection, heard),
    ):
        topics = (*(letter * 256 for letter in "abcdefg"), "t")
        connection.perform([Subscribe(topics), *(Publish("t", bytes(n)) for n in (992, 993, 991))])
        assert wait_until(heard) == [bytes(991)]
        wait_until(lambda: connection.is_flushed)
    (error,) = events_in(caplog, "broker_limit")
    assert "1,000 bytes, and this has 1,001; raise its limit" in error.message
    assert not strict.broken


def test_a_packet_over_the_limit_names_a_chunk_size_that_works(mosquitto, fleet, enroll, caplog):
    with StrictMqtt(mosquitto.port, MaximumPacketSize=9216) as strict:
        with Subscriber(enroll("leg"), strict.url), Publisher(fleet, strict.url) as publisher:
            receipt = publisher.publish(model(20_000))
            assert "--chunk-bytes" in publisher.wait(receipt).problem
            (error,) = wait_until(lambda: events_in(caplog, "broker_limit"))
        advised = int(re.search(r"--chunk-bytes (\d+)", error.message)[1])
        deliver(fleet, enroll("arm"), strict.url, chunk_bytes=advised)
    assert advised == 8192 and not strict.broken


def test_a_broker_without_wildcards_gets_none_and_is_named(mosquitto, fleet, caplog, capsys):
    with StrictMqtt(mosquitto.port, WildcardSubscriptionAvailable=0) as strict:
        assert main(["doctor", f"--fleet={fleet}", f"--broker={strict.url}"]) == 1
        assert "allows no wildcard subscriptions" in capsys.readouterr().out
        with Publisher(fleet, strict.url) as publisher:
            publisher.publish(model())
    assert "no wildcard subscriptions; enable them" in events_in(caplog, "broker_limit")[0].message
    assert not strict.broken


def test_a_short_keepalive_is_kept(mosquitto):
    with StrictMqtt(mosquitto.port, ServerKeepAlive=1) as strict, connected(strict.url) as (one, _):
        time.sleep(0.7)
        one._ring()  # as a message would, shortly before a ping is due
        time.sleep(1.3)
    assert (strict.broken, strict.sessions) == ([], 1)


def test_the_doctor_shows_the_limits_and_keeps_them(mosquitto, fleet, enroll, capsys):
    limits = {"ReceiveMaximum": 1, "MaximumPacketSize": 20_000, "ServerKeepAlive": 60}
    with StrictMqtt(mosquitto.port, **limits, MaximumQoS=0, RetainAvailable=0) as strict:
        roles = f"--fleet={fleet}", f"--identity={enroll('arm')}"
        assert main(["doctor", *roles, f"--broker={strict.url}"]) == 0
    shown = capsys.readouterr().out
    assert "Receive Maximum 1, Maximum Packet Size 20,000 bytes, Server Keep Alive 60 s" in shown
    assert "only QoS 0" in shown and "no retained messages" in shown
    assert "0 could not be told" in shown and not strict.broken


def retained_on(topic, broker):
    return subscribe.simple(topic, hostname="127.0.0.1", port=broker.port).payload


def test_a_held_retained_message_holds_up_nothing_and_the_newest_lands(mosquitto):
    with StrictMqtt(mosquitto.port) as strict:
        paced = Broker(strict.url, max_sent_retained_per_second=1)
        with connected(paced) as (connection, heard):
            heads = [Publish("head", bytes([i]), retain=True) for i in range(3)]
            connection.perform([Subscribe(("head", "step")), *heads, Publish("step", b"step")])
            wait_until(lambda: connection.is_flushed)
            assert heard()[:4] == [b"\0", b"\1", b"\2", b"step"]
            assert retained_on("head", mosquitto) == b"\2"
    assert 1 <= len(strict.retained_at) < 3


def test_heads_are_paced_across_publishers_and_the_last_lands_at_close(mosquitto, fleet):
    head = Topics(load_fleet(fleet).id, "default").head
    with StrictMqtt(mosquitto.port) as strict:
        for size in (10, 20):
            with Publisher(fleet, Broker(strict.url, max_sent_retained_per_second=1)) as publisher:
                publisher.publish(model(size))
                before = len(strict.retained_at)
                wait_until(lambda: len(strict.retained_at) > before)  # noqa: B023
                digest = publisher.publish(model(size + 1)).digest
        assert bytes.fromhex(digest) in retained_on(head, mosquitto)
    assert len(strict.retained_at) >= 4
    assert all(later - earlier >= 1 for earlier, later in pairwise(strict.retained_at))
