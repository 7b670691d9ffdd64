"""Brokers on which a subscription is slow, or costly."""

import threading
from contextlib import suppress
from unittest.mock import Mock, call

from edge_pulse import Broker, Publisher, Subscriber
from edge_pulse.mqtt.session import Subscriptions
from support.models import model, same_bits
from support.recorder import PUBLISH, SUBSCRIBE, Recorder
from support.waiting import wait_until


class LateSubscriptions(Recorder):
    """Passes a subscription on only after 0.1 s, and what follows it at once."""

    def __init__(self, broker_port):
        super().__init__(broker_port)
        self._lock, self._held = threading.Lock(), 0
        self.overtook = []

    def _forward(self, packet, broker):
        with self._lock:
            if packet[0] >> 4 == SUBSCRIBE:
                self._held += 1
                threading.Timer(0.1, self._release, (packet, broker)).start()
                return
            if packet[0] >> 4 == PUBLISH:
                self.overtook.append(self._held > 0)
            broker.sendall(packet)

    def _release(self, packet, broker):
        with self._lock, suppress(OSError):
            self._held -= 1
            broker.sendall(packet)


def test_a_device_waits_for_a_broker_that_subscribes_late(mosquitto, fleet, enroll):
    weights = model(400_000)
    with LateSubscriptions(mosquitto.port) as link, Publisher(fleet, mosquitto.url) as publisher:
        publisher.publish(weights)
        with Subscriber(enroll("arm"), Broker(link.url, mqtt_version="3.1.1")) as robot:
            assert same_bits(robot.wait(timeout=120).weights, weights)
            (session,) = link.sessions
            wait_until(lambda: len(session.subscriptions) == 4)  # no chunk's is left behind
    assert any(link.overtook) and not any(link.overtook[-4:])


def test_unsubscriptions_go_eight_at_a_time_and_before_any_later_subscription():
    client = Mock(**{"subscribe.return_value": (0, 1)})
    subscriptions = Subscriptions(client)
    for topic in "abcdefghi":
        subscriptions.remove(0.0, (topic,))
    subscriptions.add(0.0, ("i",))
    assert client.mock_calls == [
        call.unsubscribe(list("abcdefgh")),
        call.unsubscribe(["i"]),
        call.subscribe([("i", 0)]),
    ]
