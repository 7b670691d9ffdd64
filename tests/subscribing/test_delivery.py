"""Publisher to Subscriber, through a real broker."""

import json
import subprocess
import sys
from contextlib import ExitStack

import numpy as np
import pytest
from paho.mqtt.client import Client
from paho.mqtt.enums import CallbackAPIVersion

from edge_pulse import EdgePulseError, Publisher, Subscriber
from edge_pulse.keys.enrolment import enroll_device, init_fleet
from edge_pulse_sims.brokers import LocalBroker
from support.lossy_mqtt import LossyMqtt
from support.models import model, same_bits, trained
from support.waiting import wait_until

WAIT_S = 60


def test_a_first_boot_takes_a_snapshot_and_then_patches(fleet, enroll, broker):
    weights, channel = model(400_000), "walker/+/# é"
    with Publisher(fleet, broker.url, channel) as publisher:
        publisher.publish(weights, files={"config/a.yaml": b"a: 1"}, metadata={"step": 0})
        with Subscriber(enroll("r é+"), broker.url, channel) as subscriber:
            first = subscriber.wait(timeout=WAIT_S)
            after_snapshot = subscriber.stats.bytes_received
            for version in (2, 3, 4):
                receipt = publisher.publish(weights := trained(weights, share=0.001))
                release = subscriber.wait(version - 1, WAIT_S)
                assert (release.version, release.digest) == (version, receipt.digest)
                assert same_bits(release.weights, weights)
            stats = subscriber.stats
    assert same_bits(first.weights, model(400_000))
    assert (first.files, first.metadata) == ({"config/a.yaml": b"a: 1"}, {"step": 0})
    assert (stats.snapshots, stats.patches) == (1, 3)
    assert stats.bytes_received - after_snapshot < after_snapshot / 20
    with pytest.raises(ValueError, match="read-only"):
        release.weights["layer.weight"][0] = 0


@pytest.mark.parametrize(("missed", "expected"), [(3, (1, 0)), (12, (0, 1))])
def test_both_ends_restart_and_only_a_long_gap_takes_a_snapshot(
    fleet, enroll, broker, missed, expected
):
    robot, weights = enroll("r"), model()
    with Publisher(fleet, broker.url, history=4) as publisher, Subscriber(robot, broker.url) as sub:
        publisher.publish(weights)
        sub.wait(timeout=WAIT_S)
    with Publisher(fleet, broker.url, history=4) as publisher:
        for _ in range(missed):
            publisher.publish(weights := trained(weights))
    with Subscriber(robot, broker.url) as subscriber:
        assert subscriber.current.version == 1
        with Publisher(fleet, broker.url, history=4):
            assert same_bits(subscriber.wait(1, WAIT_S).weights, weights)
        assert (subscriber.stats.patches, subscriber.stats.snapshots) == expected


def test_publishing_goes_on_while_the_broker_is_down(fleet, enroll, broker):
    with Publisher(fleet, broker.url) as publisher, Subscriber(enroll("r"), broker.url) as sub:
        publisher.publish(model())
        sub.wait(timeout=WAIT_S)
        broker.kill()
        publisher.publish(model(seed=1))
        publisher.publish(model(seed=2))
        broker.start()
        assert same_bits(sub.wait(2, WAIT_S).weights, model(seed=2))


def test_the_lease_passes_to_another_publisher(fleet, enroll, broker):
    with Subscriber(enroll("r"), broker.url) as subscriber:
        holder = Publisher(fleet, broker.url)
        with holder, Publisher(fleet, broker.url) as other:
            other.publish(model())
            assert subscriber.wait(0, WAIT_S).version == 1
            holder.close()
            other.publish(model(seed=1))
            assert subscriber.wait(1, WAIT_S).version == 2


def test_a_refused_release_is_skipped_across_restarts(fleet, enroll, broker, no_broker, caplog):
    def check(release):
        if release.metadata.get("bad"):
            sys.exit("wrong robot")

    robot = enroll("r")
    with Publisher(fleet, broker.url) as publisher:
        with Subscriber(robot, broker.url, prepare=check) as subscriber:
            publisher.publish(model())
            subscriber.wait(timeout=WAIT_S)
            for count in range(1, 9):  # enough whole new models to turn the store over
                publisher.publish(model(seed=count), metadata={"bad": True})
                wait_until(lambda count=count: subscriber.stats.rejected == count)
            assert subscriber.current.version == 1
        with Subscriber(robot, no_broker, prepare=check) as offline:
            assert same_bits(offline.current.weights, model())
        with Subscriber(robot, broker.url, prepare=check) as subscriber:
            publisher.publish(trained(model(seed=8)))
            assert subscriber.wait(1, WAIT_S).version == 10
            assert subscriber.stats.snapshots == 0
    assert "rejected version 2: wrong robot" in caplog.text


@pytest.mark.parametrize("weights", [model(100_000), {"zeros": np.zeros(100_000, "f4")}])
def test_a_release_over_the_size_limit_is_refused(fleet, enroll, broker, caplog, weights):
    with (
        Publisher(fleet, broker.url) as publisher,
        Subscriber(enroll("r"), broker.url, max_release_bytes=50_000) as subscriber,
    ):
        publisher.publish(weights)
        wait_until(lambda: "limit of 50000 bytes; raise max_release_bytes" in caplog.text)
        assert subscriber.stats.rejected == 1
        assert subscriber.current is None
        publisher.publish(model())
        assert subscriber.wait(timeout=WAIT_S).version == 2


@pytest.mark.parametrize("encrypt", [False, True])
def test_only_encryption_hides_content_from_the_broker(tmp_path, broker, encrypt):
    init_fleet(tmp_path / "fleet", encrypt)
    enroll_device(tmp_path / "fleet", "r", tmp_path / "r")
    seen, subscribed = [], []
    tap = Client(CallbackAPIVersion.VERSION2)
    tap.on_message = lambda _client, _user, message: seen.append(message)
    tap.on_subscribe = lambda *_: subscribed.append(True)
    tap.connect("127.0.0.1", broker.port)
    tap.subscribe("ep/#")
    tap.loop_start()
    wait_until(lambda: subscribed)
    noise = np.random.default_rng(0).integers(0, 256, 64, dtype=np.uint8)
    with Publisher(tmp_path / "fleet", broker.url) as publisher:
        publisher.publish({"k9": noise})
        with Subscriber(tmp_path / "r", broker.url) as subscriber:
            assert same_bits(subscriber.wait(timeout=WAIT_S).weights, {"k9": noise})
    wait_until(lambda: any(message.topic.endswith(("/step", "/to/r")) for message in seen))
    tap.disconnect()
    tap.loop_stop()
    traffic = b"".join(message.payload for message in seen)
    assert [secret in traffic for secret in (b"w/k9", noise.tobytes())] == [not encrypt] * 2


def test_the_embedded_broker_serves_too(fleet, enroll):
    with (
        LocalBroker("amqtt") as broker,
        Publisher(fleet, broker.url) as publisher,
        Subscriber(enroll("r"), broker.url) as subscriber,
    ):
        publisher.publish(model(400_000))
        assert same_bits(subscriber.wait(timeout=WAIT_S).weights, model(400_000))


def test_one_device_folder_has_one_subscriber_per_channel(enroll, no_broker):
    robot = enroll("r")
    with Subscriber(robot, no_broker), Subscriber(robot, no_broker, "other"):  # noqa: SIM117
        with pytest.raises(EdgePulseError, match="in use"):
            Subscriber(robot, no_broker)


def test_processes_converge_although_messages_are_lost_repeated_and_reordered(
    fleet, enroll, mosquitto, no_broker, tmp_path
):
    with ExitStack() as stack:
        links = []

        def start(*arguments, log):
            link = LossyMqtt(mosquitto.port, len(links), loss=0.15, repeat=0.15, reorder=0.15)
            links.append(stack.enter_context(link))
            command = [sys.executable, "-m", "edge_pulse", *arguments, "--broker", link.url]
            output = stack.enter_context(log.open("w"))
            process = stack.enter_context(subprocess.Popen(command, stdout=output, stderr=output))
            stack.callback(process.terminate)

        def received(log):
            lines = log.read_text().splitlines(keepends=True)
            events = [json.loads(line) for line in lines if line.endswith("}\n")]
            return [(e["version"], e["digest"]) for e in events if e["event"] == "received"]

        serve_log, logs = tmp_path / "serve.log", [tmp_path / "a.log", tmp_path / "b.log"]
        start("serve", "--fleet", fleet, log=serve_log)
        for log in logs:
            start("agent", "--identity", enroll(log.stem), "--json", log=log)
        wait_until(lambda: all("connected to" in log.read_text() for log in [serve_log, *logs]))

        weights, published = model(60_000), []
        with Publisher(fleet, no_broker) as publisher:  # `serve` holds the lease, and sends
            for count in range(1, 13):
                receipt = publisher.publish(weights := trained(weights, share=0.3))
                published.append((receipt.version, receipt.digest))
                if count % 4 == 0:
                    wait_until(lambda: all(published[-1] in received(log) for log in logs), 90)

    for log in logs:
        assert received(log) == sorted(set(received(log)) & set(published))
        with Subscriber(tmp_path / log.stem, no_broker) as reopened:
            assert same_bits(reopened.current.weights, weights)
    for fault in ("lost", "repeated", "reordered"):
        assert sum(link.faults[fault] for link in links) > 0
