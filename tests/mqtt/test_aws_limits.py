"""A fleet on a Mosquitto that is set to AWS IoT's limits, with its traffic held to the rest."""

from contextlib import ExitStack
from random import Random

import numpy as np

from edge_pulse import Broker, Publisher, Subscriber, Uploads
from edge_pulse.keys.enrolment import enroll_device, init_fleet
from edge_pulse.protocol.topics import topic_level
from edge_pulse_sims.brokers import LocalBroker
from support.fleet_status import reported
from support.recorder import Recorder
from support.waiting import wait_until

LIMITS = "max_packet_size 131072\nmax_qos 1\nmax_inflight_messages 100"
NAME, CHANNEL = "é" * 32, "ü" * 32  # the longest that there are, once percent-encoded


def test_a_fleet_stays_within_aws_iots_limits(mosquitto_binary, tmp_path):
    fleet, weights = tmp_path / "fleet", np.random.default_rng(0).random(1_000_000, np.float32)
    init_fleet(fleet, encrypt=True)
    enroll_device(fleet, NAME, tmp_path / "robot")
    with ExitStack() as stack:
        mosquitto = stack.enter_context(LocalBroker("mosquitto", LIMITS))
        link = stack.enter_context(Recorder(mosquitto.port))
        # Above AWS's rates, to keep the test short, but low enough to hold messages back.
        caps = {"max_sent_messages_per_second": 400, "max_sent_bytes_per_second": 2e6}
        broker = Broker(link.url, mqtt_version="3.1.1", **caps)
        publisher = stack.enter_context(Publisher(fleet, broker, CHANNEL))
        uploads = stack.enter_context(Uploads(fleet, broker, CHANNEL))
        assert publisher.publish({"w": weights}).patch_bytes > 3_000_000
        robot = Subscriber(tmp_path / "robot", broker, CHANNEL, report_every_s=0.5)
        release = stack.enter_context(robot).wait(timeout=120)
        for changed in (10, 100_000, 10):
            weights[:changed] += 0.5
            release = robot.wait(publisher.publish({"w": weights}).version - 1, 120)
            assert release.weights["w"].tobytes() == weights.tobytes()
        assert (robot.stats.snapshots, robot.stats.patches) == (1, 3)
        robot.upload(release, experience := Random(0).randbytes(500_000))
        assert uploads.get(120).data == experience
        wait_until(lambda: (reported(fleet, CHANNEL)[NAME]["held"] or {}).get("version") == 4, 120)

    assert len(link.sessions) == 3  # so the broker threw nobody out
    published = [message for session in link.sessions for message in session.published]
    requests = [each for s in link.sessions for each in s.subscribes + s.unsubscribes]
    filters = {topic for request in requests for topic in request}
    topics = filters | {message.topic for message in published}
    kinds = {topic.split("/")[3] for topic in topics}
    assert kinds == {"head", "step", "chunk", "to", "from", "up"}
    assert all(len(topic.encode()) <= 256 and topic.count("/") <= 7 for topic in topics)
    assert all(message.qos <= 1 and message.packet_bytes <= 131_072 for message in published)
    assert max(map(len, requests)) <= 8
    assert max(session.most_subscriptions for session in link.sessions) <= 50
    assert all(0 < len(session.client_id.encode()) <= 128 for session in link.sessions)
    (retained,) = {message.topic for message in published if message.is_retained}
    assert retained.endswith("/head") and retained in filters
    wildcards = {topic.split("/", 3)[3] for topic in filters if {"+", "#"} & set(topic)}
    assert wildcards == {"from/+", "up/+"}


def test_names_have_levels_of_their_own():
    assert topic_level("arm-7_a~") == "arm-7_a~"
    assert topic_level("v1.2 %2E") == "v1%2E2%20%252E"
    assert topic_level(NAME) == "%C3%A9" * 10 + "%C3%%-936d418c7534dd44c3fbed499233ead9"
    assert topic_level(NAME) != topic_level(NAME[:-1] + "è")
