import queue
import sqlite3
from contextlib import ExitStack, closing

import numpy as np
import paho.mqtt.client as mqtt
import pytest

from edge_pulse import Publisher, Subscriber
from edge_pulse.cli.main import main
from edge_pulse.keys.enrolment import init_fleet
from edge_pulse.keys.folders import load_fleet
from edge_pulse.protocol.topics import Topics
from edge_pulse.protocol.wire import kind_of
from support.waiting import wait_until


@pytest.fixture
def fleet(tmp_path, request):
    """Encrypted, unless a test is parametrized otherwise."""
    init_fleet(tmp_path / "fleet", encrypt=getattr(request, "param", True))
    return tmp_path / "fleet"


@pytest.fixture
def command(capsys):
    def run(*arguments, status=0):
        capsys.readouterr()
        assert main(list(map(str, arguments))) == status
        return "".join(capsys.readouterr())

    return run


@pytest.fixture
def query(fleet):
    def run(statement, file="catalogue.sqlite"):
        with closing(sqlite3.connect(fleet / file, timeout=30)) as sql, sql:
            return sql.execute(statement).fetchall()

    return run


class Recorder:
    """A client of the test's broker that keeps every message, and can send any."""

    def __init__(self, port):
        self.messages, ready = [], queue.Queue()
        self._paho = paho = mqtt.Client(mqtt.CallbackAPIVersion.VERSION2)
        paho.on_message = lambda *a: self.messages.append((a[2].topic, a[2].payload))
        paho.on_subscribe = lambda *_: ready.put(True)
        paho.connect("127.0.0.1", port)
        paho.loop_start()
        paho.subscribe("#")
        ready.get(timeout=30)

    def of_kind(self, kind, start=0):
        return [
            message for message in self.messages[start:] if issubclass(kind_of(message[1]), kind)
        ]

    def send(self, topic, payload):
        self._paho.publish(topic, payload, qos=1).wait_for_publish(30)

    def close(self):
        self._paho.disconnect()
        self._paho.loop_stop()


class Site:
    """A fleet on a real broker."""

    def __init__(self, fleet, broker, exits):
        self._fleet, self._broker, self._exits = fleet, broker, exits
        self.topics = Topics(load_fleet(fleet).id, "default")
        self.recorder = exits.enter_context(closing(Recorder(broker.port)))

    def publisher(self, folder=None):
        publisher = Publisher(folder or self._fleet, self._broker.url)
        self._exits.callback(publisher.close, timeout=0)
        return publisher

    def device(self, folder):
        return self._exits.enter_context(Subscriber(folder, self._broker.url, report_every_s=0.5))

    def publish(self, publisher, seed, *devices):
        receipt = publisher.publish({"w": np.random.default_rng(seed).random(64, np.float32)})
        self.wait_for(receipt, *devices)
        return receipt

    def wait_for(self, receipt, *devices):
        wait_until(lambda: all(d.current and d.current.digest == receipt.digest for d in devices))


@pytest.fixture
def site(fleet, broker, monkeypatch):
    # Tests wait for what they need.
    monkeypatch.setattr("edge_pulse.publishing.core.LINGER_S", 0.0)
    monkeypatch.setattr("edge_pulse.publishing.base_core.LINGER_S", 0.0)
    with ExitStack() as exits:
        yield Site(fleet, broker, exits)
