"""A fleet on three nats-server nodes, of which one is killed."""

import logging
import os
from contextlib import ExitStack

import pytest

from edge_pulse import Publisher, Subscriber, Uploads
from edge_pulse.keys.enrolment import enroll_device
from edge_pulse.mqtt import connection
from edge_pulse_sims.cluster import LocalCluster, find_nats
from support.events import brokers_in
from support.fleet_status import reported
from support.models import model, same_bits, trained
from support.waiting import wait_until

CHANNEL = "v1.2 ~100%"
NAMES = ["arm.1", "arm%2E1", "~arm *>", ".é."]
WAIT_S = 120


@pytest.fixture
def cluster():
    if not find_nats():
        if os.environ.get("EDGE_PULSE_REQUIRE_TOOLS") == "1":
            pytest.fail("nats-server is required here, and is not on PATH")
        pytest.skip("nats-server is not installed")
    with LocalCluster() as running:
        yield running


def test_killing_the_publishers_node_leaves_every_device_converged(
    cluster, fleet, tmp_path, caplog, monkeypatch
):
    caplog.set_level(logging.INFO, "edge_pulse")
    # Unshuffled, so that the test decides who starts on which node.
    monkeypatch.setattr(connection.SystemRandom, "sample", lambda _, urls, __: urls)
    urls, weights = cluster.urls, model(50_000)

    def robots_report(presence, receipt):
        wanted = presence, receipt.version, receipt.digest[:16]
        return [
            (device["presence"], device["held"]["version"], device["held"]["tag"]) == wanted
            for device in reported(fleet, CHANNEL).values()
            if device["held"]
        ].count(True)

    def converge(receipt):
        for robot in robots:
            assert same_bits(robot.wait(receipt.version - 1, WAIT_S).weights, weights)
        wait_until(lambda: robots_report("online", receipt) == len(NAMES), WAIT_S)

    with ExitStack() as stack:
        publisher = stack.enter_context(Publisher(fleet, urls, CHANNEL))
        uploads = stack.enter_context(Uploads(fleet, urls, CHANNEL))
        receipt, robots = publisher.publish(weights), []
        for i, name in enumerate(NAMES):
            enroll_device(fleet, name, tmp_path / str(i))
            turned = urls[i % 3 :] + urls[: i % 3]
            robot = Subscriber(tmp_path / str(i), turned, CHANNEL, report_every_s=0.5)
            robots.append(stack.enter_context(robot))
        converge(receipt)
        assert set(brokers_in(caplog, "connected")) == set(urls)
        assert publisher._connection._session._endpoint.name == urls[0]

        for update in range(10):
            receipt = publisher.publish(weights := trained(weights))
            if update == 5:
                cluster.kill(0)
        for robot in robots:
            robot.upload(robot.current, robot.name.encode() * 5000)
        converge(receipt)
        arrived = [uploads.get(WAIT_S) for _ in robots]
        assert {u.device: u.data for u in arrived} == {n: n.encode() * 5000 for n in NAMES}
        assert brokers_in(caplog, "disconnected").count(urls[0]) >= 4  # two robots, and the cloud

        # A robot that leaves without a DISCONNECT is known by its will.
        lost = robots[2]._connection
        lost._session.client.disconnect = lambda: None
        lost.close()
        wait_until(lambda: robots_report("offline", receipt) == 1, WAIT_S)
