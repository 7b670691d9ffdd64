import contextlib
import queue
import socket

import paho.mqtt.client as mqtt
import pytest

from edge_pulse.errors import EdgePulseError
from edge_pulse_sims.brokers import LocalBroker
from edge_pulse_sims.link_profiles import LinkProfile
from edge_pulse_sims.links import FaultyLink


@pytest.fixture(params=["mosquitto", "amqtt"])
def kind(request):
    if request.param == "mosquitto":
        request.getfixturevalue("mosquitto_binary")
    return request.param


@contextlib.contextmanager
def subscribed(port, topic):
    """A client that holds a subscription, and the payloads that it receives."""
    payloads, acknowledged = queue.Queue(), queue.Queue()
    client = mqtt.Client(mqtt.CallbackAPIVersion.VERSION2, client_id="test")
    client.on_connect = lambda *_: client.subscribe(topic, qos=1)
    client.on_subscribe = lambda *_: acknowledged.put(True)
    client.on_message = lambda _client, _data, message: payloads.put(message.payload)
    client.connect("127.0.0.1", port)
    client.loop_start()
    try:
        acknowledged.get(timeout=30)
        yield client, payloads
    finally:
        client.disconnect()
        client.loop_stop()


def test_a_killed_broker_comes_back_empty_on_the_same_port(kind):
    profile = LinkProfile("near", 1e6, 1e6, delay_s=0.005)
    with LocalBroker(kind) as broker, FaultyLink("127.0.0.1", broker.port, profile) as link:
        with subscribed(link.port, "t") as (client, payloads):
            client.publish("t", b"retained", qos=1, retain=True)
            assert payloads.get(timeout=30) == b"retained"
        broker.kill()
        assert not broker.running
        broker.start()
        with subscribed(link.port, "t") as (client, payloads):
            client.publish("t", b"first", qos=1)
            assert payloads.get(timeout=30) == b"first"
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", broker.port))


def test_auto_prefers_mosquitto(mosquitto_binary):
    assert LocalBroker().kind == "mosquitto"


def test_without_mosquitto_auto_is_amqtt_and_asking_for_it_fails(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert LocalBroker().kind == "amqtt"
    with pytest.raises(EdgePulseError, match="not on PATH"):
        LocalBroker("mosquitto").start()


def test_a_bad_configuration_is_reported_in_mosquittos_words(mosquitto_binary):
    with pytest.raises(EdgePulseError, match="no_such_option"):
        LocalBroker("mosquitto", extra_config="no_such_option 1").start()
