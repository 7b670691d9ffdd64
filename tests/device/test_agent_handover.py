"""Real agent processes keep `current` for another runtime, and run real commands."""

import re
import resource
import shlex
import signal
import sys

import numpy as np
import psutil
import pytest

from edge_pulse import EdgePulseError
from edge_pulse.bundle.gates import Gates
from edge_pulse.cli.main import main
from edge_pulse_device.external.update_command import UpdateCommand
from support.paths import ROOT
from support.waiting import wait_until

# Notes what it was told and what `current` shows, and then does as the release's file says.
RUNTIME = """
word=$(cat "$EDGE_PULSE_RELEASE_FOLDER/word")
echo "$EDGE_PULSE_RELEASE_VERSION $word $(cat "$1/word")" >> "$TRACE_FOLDER/told"
echo "not JSON"
case $word in
    bad*) seq 100000 >&2; echo "the gains are too high" >&2; exit 3;;
    slow) trap '' TERM; sleep 600 & echo $! > "$TRACE_FOLDER/child"; wait;;
esac
"""


@pytest.fixture
def current(device):
    return device / "current"


@pytest.fixture
def runtime(current):
    return shlex.join(["sh", "-c", RUNTIME, "runtime", str(current)])


@pytest.fixture
def publish(publisher):
    return lambda word: publisher.publish({}, files={"word": word.encode()}).version


def told(agent):
    path = agent.folder / "told"
    return path.read_text().splitlines() if path.exists() else []


def child_of(agent):
    path = agent.folder / "child"
    agent.wait(lambda: path.exists() and path.read_text().endswith("\n"))
    return int(path.read_text())


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_failing_command_rejects_and_the_runtime_is_told_to_go_back(
    start_agent, publish, runtime, current
):
    agent = start_agent("--on-update", runtime)
    agent.wait_for("rejected", version=publish("bad-first"))
    assert not current.is_symlink()
    agent.wait_for("activated", version=publish("$(false);one"))
    reason = agent.wait_for("rejected", version=publish("bad"))["reason"]
    assert reason.startswith("--on-update exited with status 3: ")
    assert reason.endswith("100000\nthe gains are too high")
    assert (current / "word").read_text() == "$(false);one"
    good = "2 $(false);one $(false);one"
    assert told(agent) == ["1 bad-first bad-first", good, "3 bad bad", good]
    assert agent.stop() == 0

    rebooted = start_agent("--on-update", runtime)
    rebooted.wait_for("activated", version=2)
    rebooted.wait_for("activated", version=publish("two"))
    assert rebooted.wait_for("received", version=4)["kind"] == "patch"
    assert told(rebooted) == ["4 two two"]


def test_gates_and_a_validator_come_before_the_switch(
    start_agent, publisher, publish, runtime, current
):
    agent = start_agent("--validate", runtime, "--robot-id", "g1", "--joints", "hip, knee")
    agent.wait_for("activated", version=publish("one"))
    assert "--validate exited" in agent.wait_for("rejected", version=publish("bad"))["reason"]
    for gates, reason in [(Gates("go2"), "'g1'"), (Gates("g1", ["knee", "hip"]), "joint 1")]:
        version = publisher.publish({}, files={"gates.json": gates.to_json()}).version
        assert reason in agent.wait_for("rejected", version=version)["reason"]
    assert told(agent) == ["1 one ", "2 bad one"]
    assert (current / "word").read_text() == "one"


def test_a_slow_command_is_killed_with_its_children(start_agent, publish, runtime):
    agent = start_agent("--on-update", runtime, "--update-timeout", "2")
    assert "timeout of 2 s" in agent.wait_for("rejected", version=publish("slow"))["reason"]
    child = child_of(agent)
    wait_until(lambda: has_ended(child))


def test_a_stop_or_a_crash_in_mid_trial_is_undone_and_is_no_verdict(
    start_agent, publish, runtime, current, device
):
    agent = start_agent("--on-update", runtime)
    agent.wait_for("activated", version=publish("one"))
    slow = publish("slow")
    child = child_of(agent)
    assert agent.stop() == 0
    wait_until(lambda: has_ended(child))
    assert told(agent) == ["1 one one", "2 slow slow", "1 one one"]

    crashing = start_agent("--on-update", runtime)
    child = child_of(crashing)
    crashing.stop(signal.SIGKILL)
    psutil.Process(child).kill()
    assert (device / "current.accepted" / "word").read_text() == "one"

    rebooted = start_agent("--on-update", runtime.replace("slow)", "never)"))
    rebooted.wait_for("activated", version=slow)
    assert told(rebooted) == ["1 one one", "2 slow slow"]
    assert len(list(device.glob(".current.releases/*/files"))) == 2


def test_the_shipped_unit_never_starts_a_runtime_on_an_untried_release(
    start_agent, publish, runtime, current
):
    agent = start_agent("--on-update", runtime)
    agent.wait_for("activated", version=publish("one"))
    publish("slow")
    child = child_of(agent)
    agent.stop(signal.SIGKILL)
    psutil.Process(child).kill()
    unit = (ROOT / "device" / "edge-pulse-runtime.service").read_text()
    (link,) = re.findall(r"^ExecStart=.* /var/lib/policy/(\S+)$", unit, re.MULTILINE)
    assert (current.parent / link / "word").read_text() == "one"
    assert "\nBefore=edge-pulse-agent.service\n" in unit


def test_a_release_whose_trial_keeps_killing_the_agent_is_rejected(start_agent, publish, current):
    command = 'grep -q good "$EDGE_PULSE_RELEASE_FOLDER/word" || kill -s KILL $PPID'
    agent = start_agent("--on-update", command)
    agent.wait_for("activated", version=publish("good"))
    publish("greedy")
    assert agent.wait_for_exit() == -signal.SIGKILL
    assert start_agent("--on-update", command).wait_for_exit() == -signal.SIGKILL
    agent = start_agent("--on-update", command)
    assert "died 2 times" in agent.wait_for("rejected", version=2)["reason"]
    agent.wait_for("activated", version=1)
    assert (current / "word").read_text() == "good"


def test_a_release_is_reported_as_active_only_once_the_runtime_has_it(
    start_agent, publish, runtime, reported
):
    agent = start_agent("--on-update", runtime, "--report-every", "0.5")
    agent.wait_for("activated", version=publish("one"))
    agent.wait(lambda: reported("SELECT active_version FROM devices") == 1)
    publish("slow")
    child_of(agent)
    assert agent.stop() == 0
    wait_until(lambda: reported("SELECT is_online FROM devices") == 0)
    assert reported("SELECT held_version FROM devices") == 2
    assert reported("SELECT active_version FROM devices") == 1
    assert "1 patch, 1 snapshot," in agent.wait_for("stopped")["message"]


def test_a_damaged_folder_is_written_again_at_boot_with_no_network(
    start_agent, publish, runtime, current, broker
):
    agent = start_agent()
    agent.wait_for("activated", version=publish("one"))
    assert agent.stop() == 0
    broker.stop()
    (current / "word").write_text("ome")
    rebooted = start_agent("--on-update", runtime)
    rebooted.wait_for("activated", version=1)
    assert told(rebooted) == ["1 one one"]
    assert rebooted.events("store_damaged")


@pytest.mark.skipif(sys.platform != "linux", reason="needs prlimit")
def test_a_full_disk_is_not_the_releases_fault(start_agent, publisher, publish, current, reported):
    agent = start_agent()
    agent.wait_for("activated", version=publish("one"))
    limits = resource.prlimit(agent.process.pid, resource.RLIMIT_FSIZE)
    resource.prlimit(agent.process.pid, resource.RLIMIT_FSIZE, (1_500_000, limits[1]))
    version = publisher.publish({"small only when coded": np.zeros(300_000)}).version
    assert "current" in agent.wait_for("store_error")["message"]
    agent.wait(lambda: "cannot update" in (reported("SELECT rejection FROM devices") or ""))
    assert (current / "word").read_text() == "one"
    resource.prlimit(agent.process.pid, resource.RLIMIT_FSIZE, limits)
    agent.wait_for("activated", version=version)
    assert not agent.events("rejected")


def test_a_second_channel_needs_a_folder_of_its_own(start_agent, publish, current, tmp_path):
    start_agent("--channel", "arm").wait_for("started")
    second = start_agent()
    assert second.wait_for_exit() == 1
    assert "--current PATH" in second.stderr
    start_agent("--current", str(tmp_path / "legs")).wait_for("activated", version=publish("one"))
    assert (tmp_path / "legs" / "word").read_text() == "one"
    assert not current.exists()


@pytest.mark.parametrize("command", ["./no-such-reload.sh now", "no-such-reload"])
def test_a_misspelt_program_is_found_before_it_rejects_anything(command, device, broker, capsys):
    agent = ["agent", "--identity", str(device), "--broker", broker.url]
    assert main([*agent, "--on-update", command]) == 1
    assert f"cannot run {command.split()[0]}" in capsys.readouterr().err


@pytest.mark.parametrize("first_line", ["#!/bin/sh\r", "#!/usr/bin/env sh\r", "#!/no/such/python"])
def test_a_script_that_cannot_start_rejects_nothing(first_line, tmp_path):
    script = tmp_path / "reload.sh"
    script.touch(0o755)
    command = UpdateCommand("--on-update", str(script), 1)
    for good in ("#!/bin/sh -e", "#!/usr/bin/env sh", "true"):
        script.write_text(f"{good}\n")
        command.require_program()
    script.write_text(f"{first_line}\n")
    with pytest.raises(EdgePulseError, match="mend its #! line"):
        command.require_program()


def test_a_runtime_started_by_a_command_can_log_after_the_agent_has_gone(start_agent, publish):
    logs = "for i in $(seq 20); do seq 20000 >&2 || exit; done"
    waits = "for i in $(seq 600); do [ -e go ] && break; sleep 0.1; done"
    agent = start_agent("--on-update", f'(cd "$TRACE_FOLDER"; {waits}; {logs}; touch alive) &')
    agent.wait_for("activated", version=publish("one"))
    agent.stop(signal.SIGKILL)
    (agent.folder / "go").touch()
    wait_until((agent.folder / "alive").exists)


def test_an_accepted_release_that_now_fails_a_gate_is_withdrawn(
    start_agent, publisher, current, device
):
    agent = start_agent()
    publisher.publish({}, files={"gates.json": Gates("go2").to_json()})
    agent.wait_for("activated", version=1)
    assert agent.stop() == 0
    other = start_agent("--robot-id", "g1")
    other.wait_for("rejected", version=1)
    other.wait(lambda: not current.is_symlink())
    assert not (device / "current.accepted").is_symlink()
    assert other.stop() == 0
    start_agent("--robot-id", "go2").wait_for("activated", version=1)
    assert (current / "gates.json").exists()
