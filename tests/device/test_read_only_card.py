"""Real processes boot from a device folder that is mounted read-only, for them alone."""

import shutil
import subprocess
import sys

import pytest

from edge_pulse import Subscriber
from edge_pulse_sims.processes import EDGE_PULSE, Child
from support.paths import ROOT

MOUNT = 'mount --bind "$0" "$0" && mount -o remount,bind,ro "$0" && exec "$@"'
OWN_LOOP = """
import sys
from edge_pulse import Subscriber
with Subscriber(*sys.argv[1:]) as subscriber:
    print(subscriber.wait(timeout=0).version)
"""


@pytest.fixture
def read_only(device):
    prefix = ["unshare", "--map-root-user", "--mount", "sh", "-c", MOUNT, device]
    if not shutil.which("unshare") or subprocess.run([*prefix, "true"]).returncode:
        pytest.skip("mount namespaces are not available")
    return prefix


@pytest.fixture
def start_read_only(read_only, device, broker, tmp_path, monkeypatch):
    monkeypatch.setenv("TRACE_FOLDER", str(tmp_path))
    agent = [*read_only, *EDGE_PULSE, "agent", "--identity", device, "--broker", broker.url]

    def start(*options):
        command = [*agent, "--json", "--report-every", "0.5", *options]
        return Child(command, tmp_path / "agent.log", cwd=ROOT / "tests" / "device" / "robots")

    return start


@pytest.fixture
def stored(device, broker, publisher, publish_constant):
    publish_constant(publisher, 0.25)
    with Subscriber(device, broker.url) as subscriber:
        subscriber.wait(timeout=60)


def test_a_subscriber_opens_with_its_release(stored, read_only, device, no_broker):
    command = [*read_only, sys.executable, "-c", OWN_LOOP, device, no_broker]
    assert subprocess.run(command, capture_output=True, text=True).stdout == "1\n"


def test_the_agent_drives_alone_and_says_that_it_cannot_update(
    stored, start_read_only, publisher, publish_constant, reported
):
    with start_read_only("--robot", "traced:still", "--probation", "0.1") as agent:
        agent.wait_for("confirmed", version=1)
        with start_read_only("--robot", "traced:still") as second:
            assert second.process.wait(60) == 1
            assert "another agent is driving" in second.log.read_text()
        publish_constant(publisher, 0.5)
        agent.wait(lambda: "Read-only" in (reported("SELECT rejection FROM devices") or ""))
        assert reported("SELECT active_version FROM devices") == 1
        assert agent.stop() == 0


def test_the_accepted_copy_stays_in_use_when_a_newer_cannot_be_written(
    stored, start_agent, start_read_only, device, broker, publisher, publish_constant, reported
):
    agent = start_agent()
    agent.wait_for("activated", version=1)
    assert agent.stop() == 0
    publish_constant(publisher, 0.5)
    with Subscriber(device, broker.url) as subscriber:
        subscriber.wait(1, timeout=60)
    with start_read_only() as agent:
        agent.wait(lambda: "Read-only" in (reported("SELECT rejection FROM devices") or ""))
        assert reported("SELECT active_version FROM devices") == 1
        assert (device / "current" / "policy.json").exists()
        assert agent.stop() == 0
