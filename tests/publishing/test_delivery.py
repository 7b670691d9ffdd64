"""`publish`, `wait` and `close` go by what robots say, over a real broker."""

import logging
import re
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, closing
from random import Random

import numpy as np
import pytest

from edge_pulse import EdgePulseError, Publisher, Subscriber
from edge_pulse.cli.main import main
from edge_pulse.protocol.actions import Publish, Subscribe
from edge_pulse.protocol.topics import Topics
from edge_pulse.publishing.core import PublisherCore
from edge_pulse_sims.brokers import LocalBroker
from edge_pulse_sims.link_profiles import LinkProfile
from edge_pulse_sims.links import FaultyLink
from support.events import events_in
from support.fleet_status import reported
from support.models import model
from support.waiting import wait_until


def noise(size_bytes):
    return {"w": np.random.default_rng(0).integers(0, 256, size_bytes, "u1")}


def refuse(release):
    raise ValueError(f"no room for {release.version}\x1b[2J")


def wait_for_reports(fleet, *names):
    """A served fleet gives a robot that it has never heard under a second to answer."""
    wait_until(lambda: all(reported(fleet)[name]["seen_at"] for name in names))


@pytest.fixture
def robots(enroll):
    def connected(name, url, **options):
        robot = stack.enter_context(Subscriber(enroll(name), url, **options))
        wait_until(lambda: robot.stats.bytes_sent)
        return robot

    with ExitStack() as stack:
        yield connected


@pytest.fixture
def publish(fleet, tmp_path, capsys, caplog):
    caplog.set_level(logging.INFO, "edge_pulse")

    def run(url, *options, weights=None):
        np.savez(tmp_path / "w.npz", **(weights or model(100)))
        status = main(
            ["publish", f"{tmp_path}/w.npz", f"--fleet={fleet}", "--broker", url, *options]
        )
        return status, capsys.readouterr().out, caplog.text

    return run


def test_publish_stays_for_a_robot_at_64_kbit(mosquitto, robots, publish):
    slow = LinkProfile("slow", 64e3, 64e3, delay_s=0.1)
    with FaultyLink("127.0.0.1", mosquitto.port, slow) as link:
        robot = robots("arm", link.url)
        status, out, log = publish(mosquitto.url, weights=noise(100_000))
        assert robot.current.version == 1
    assert status == 0 and "running it (1): arm" in out
    assert re.search(r"arm has [1-9][\d,]+ of 100,\d+ bytes of version 1", log)
    assert robot.stats.bytes_received < 125_000


@pytest.mark.parametrize("is_served", [False, True])
def test_publish_ends_with_each_robots_fate(fleet, broker, enroll, robots, publish, is_served):
    with ExitStack() as stack:
        if is_served:
            stack.enter_context(Publisher(fleet, broker.url))
        robots("good", broker.url)
        robots("picky", broker.url, prepare=refuse)
        robots("busy", broker.url).take()  # and never again
        enroll("off")
        if is_served:
            wait_for_reports(fleet, "good", "picky", "busy")
        status, out, _ = publish(broker.url)
    assert status == 0
    assert out.splitlines()[-5:-1] == [
        "running it (1): good",
        "stored, but not running yet (1): busy",
        r"rejected it (1): picky: no room for 1\x1b[2J",
        "offline (1): off",
    ]


def test_require_fails_for_anything_short_of_running(fleet, broker, enroll, robots, publish):
    def status(*options):
        return publish(broker.url, *options)[0]

    with Publisher(fleet, broker.url):
        assert status("--require", "online") == 3  # nobody runs it
        robots("good", broker.url)
        wait_for_reports(fleet, "good")
        assert status("--require", "all") == 0
        enroll("off")
        assert (status("--require", "online"), status("--require", "all")) == (0, 3)
        robots("picky", broker.url, prepare=refuse)
        wait_for_reports(fleet, "picky")
        assert status("--require", "online") == 3
        assert main(["pin", "1", f"--fleet={fleet}", "--device", "picky"]) == 0
        result, out, _ = publish(broker.url, "--require", "online", weights=model(100, seed=1))
        assert result == 0 and "pinned to another release (1): picky" in out
        assert main(["rollout", "enable", f"--fleet={fleet}"]) == 0
        result, out, _ = publish(broker.url, "--require", "online", weights=model(100, seed=2))
        assert result == 3 and "withheld, for a rollout" in out


def test_publish_says_when_its_wait_ran_out(broker, robots, publish):
    robots("arm", broker.url, max_bytes_per_second=1000)
    status, out, log = publish(broker.url, "--wait", "2", weights=noise(100_000))
    assert status == 0 and "no answer yet (1): arm" in out and "stopped waiting for arm" in log


def test_publish_says_when_the_broker_is_out_of_reach(no_broker, enroll, publish):
    enroll("arm")
    status, out, _ = publish(no_broker)
    assert status == 0 and "not delivered: cannot reach" in out
    assert publish(no_broker, "--require", "online")[0] == 3


def test_publish_notices_a_broker_that_acknowledges_and_drops(
    mosquitto_binary, tmp_path, publish, monkeypatch
):
    monkeypatch.setattr("edge_pulse.protocol.publisher.roll_call._ECHO_S", 0.5)
    (tmp_path / "acl").write_text("pattern read #\n")
    with LocalBroker("mosquitto", f"acl_file {tmp_path}/acl") as broker:
        status, out, _ = publish(broker.url, "--mqtt-version", "3.1.1")
    assert status == 0 and "not delivered" in out and "do not come back" in out


def test_wait_can_last_until_the_robot_switches(fleet, broker, robots, caplog):
    caplog.set_level(logging.INFO, "edge_pulse")
    robot = robots("arm", broker.url)
    robot.take()
    with Publisher(fleet, broker.url) as publisher:
        receipt = publisher.publish(model(100))
        stored = publisher.wait(receipt)
        assert (stored.states, stored.is_complete) == ({"arm": "stored"}, False)
        threading.Timer(0.5, robot.take).start()
        assert publisher.wait(receipt, until_running=True).is_complete
        for wrong in (-1, float("inf"), None):
            with pytest.raises(EdgePulseError, match="number of seconds"):
                publisher.wait(receipt, wrong)
    assert not events_in(caplog, "still_fetching") + events_in(caplog, "unsent")


def test_robots_of_another_channel_are_left_out(fleet, broker, robots):
    robots("arm", broker.url)
    robots("leg", broker.url, channel="legs")
    with Publisher(fleet, broker.url, "legs") as legs, Publisher(fleet, broker.url) as arms:
        legs.publish(model(100))
        wait_until(lambda: reported(fleet, "legs")["leg"]["held"])
        assert arms.wait(arms.publish(model(100))).states == {"arm": "running"}


def test_a_publisher_that_published_nothing_owes_nothing(fleet, no_broker, caplog):
    with Publisher(fleet, no_broker) as publisher:
        publisher.publish(model(100))
    Publisher(fleet, no_broker).close()
    assert len(events_in(caplog, "unsent")) == 1


@pytest.mark.parametrize("is_served", [False, True])
def test_a_robot_that_is_slow_to_prepare_is_not_offline(
    fleet, broker, robots, publish, monkeypatch, is_served
):
    monkeypatch.setattr("edge_pulse.protocol.publisher.roll_call._EXPECTED_S", 0.5)
    with ExitStack() as stack:
        if is_served:
            stack.enter_context(Publisher(fleet, broker.url))
        robots("arm", broker.url, prepare=lambda _: time.sleep(4))
        if is_served:
            wait_for_reports(fleet, "arm")
        else:
            time.sleep(2)  # its first report has gone unheard
        assert "running it (1): arm" in publish(broker.url)[1]


def test_a_robot_shows_itself_when_the_push_overtakes_the_call(fleet, broker, robots, monkeypatch):
    monkeypatch.setattr("edge_pulse.protocol.publisher.roll_call._EXPECTED_S", 0.5)
    is_preparing = threading.Event()
    robots("arm", broker.url, prepare=lambda _: is_preparing.set() or time.sleep(4))
    time.sleep(2)  # its first report has gone unheard
    with Publisher(fleet, broker.url) as publisher:
        receipt = publisher.publish(model(100))
        wait_until(is_preparing.is_set)
        assert publisher.wait(receipt).states == {"arm": "running"}


def test_a_publisher_listens_before_it_calls_a_robot(fleet, enroll):
    enroll("arm")
    core = PublisherCore(0, fleet, "default", Random(0), time.time, holder="1", chunk_bytes=4096)
    with closing(core):
        entry = core.add(model(100))
        core.begin_wait(0, entry.version, entry.digest)
        core.connected(0)
        first, *later = core.poll(0, 20, True, None)
    topics = Topics(core.fleet_id, "default")
    assert isinstance(first, Subscribe) and topics.from_any_device in first.topics
    assert topics.to_device("arm") in [each.topic for each in later if isinstance(each, Publish)]


def test_a_signal_handler_can_close_during_a_wait_without_a_broker(fleet, no_broker):
    program = f"""
import signal, edge_pulse, numpy
publisher = edge_pulse.Publisher({str(fleet)!r}, {no_broker!r})
receipt = publisher.publish({{"w": numpy.ones(3)}})
edge_pulse.publishing.publisher._LOOK_S = 2  # so that the signal finds it waiting
signal.signal(signal.SIGALRM, lambda *_: publisher.close(0))
signal.setitimer(signal.ITIMER_REAL, 0.01)
publisher.wait(receipt)
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=25)


def test_a_close_that_interrupts_a_publish_keeps_its_timeout(fleet, broker, robots, monkeypatch):
    robot = robots("arm", broker.url, max_bytes_per_second=5000)
    publisher, add = Publisher(fleet, broker.url), PublisherCore.add
    monkeypatch.setattr(PublisherCore, "add", lambda *args: publisher.close(0) or add(*args))
    publisher.publish(noise(60_000))
    assert robot.current is None


def test_a_subclass_may_have_a_close_without_arguments(fleet, no_broker):
    class Own(Publisher):
        def close(self):
            super().close()

    with Own(fleet, no_broker):
        pass


def test_content_that_failed_its_check_once_is_not_rejected_when_sent_again(fleet, broker, robots):
    robot = robots("arm", broker.url, prepare=lambda release: release.version > 1 or 1 / 0)
    robot.take()
    with Publisher(fleet, broker.url) as publisher:
        assert publisher.wait(publisher.publish(model(100))).states == {"arm": "rejected"}
        wait_until(lambda: "rejected" in reported(fleet)["arm"]["problems"])
        receipt = publisher.publish(model(100))
        assert publisher.wait(receipt).states == {"arm": "stored"}
        wait_until(lambda: reported(fleet)["arm"]["held"]["version"] == 2)
        assert publisher.wait(receipt).states == {"arm": "stored"}  # also after stored reports
        robot.reject(robot.take(), "it falls")
        assert publisher.wait(publisher.publish(model(100))).states == {"arm": "rejected"}


def test_wait_does_not_last_for_a_robot_that_stored_it_and_left(fleet, broker, robots, monkeypatch):
    monkeypatch.setattr("edge_pulse.publishing.delivery._SLOWEST_ANSWER_S", 0.5)
    robot = robots("arm", broker.url)
    robot.take()
    with Publisher(fleet, broker.url) as publisher:
        receipt = publisher.publish(model(100))
        publisher.wait(receipt)
        robot.close()
        wait_until(lambda: reported(fleet)["arm"]["held"])
        waiting = threading.Thread(
            target=publisher.wait, args=[receipt], kwargs={"until_running": True}
        )
        waiting.start()
        wait_until(lambda: not waiting.is_alive())
