"""Real agent processes: booting, waiting, stopping and failing."""

import resource
import signal
import sys
import time

import numpy as np
import pytest

from edge_pulse.cli.main import main
from edge_pulse.cli.signals import FORCE_AFTER_S


def last_calls(agent):
    return [call["call"] for call in agent.calls()[-2:]]


def test_it_waits_then_drives_then_boots_offline(start_agent, publisher, publish_constant, broker):
    agent = start_agent("--robot", "traced:still")
    agent.wait_for("waiting")
    agent.wait(lambda: len(agent.calls()) >= 10)
    assert {call["call"] for call in agent.calls()} == {"hold"}
    assert agent.next_stats()["version"] is None

    receipt = publish_constant(publisher, 0.25)
    agent.wait_for("activated", version=receipt.version, digest=receipt.digest)
    assert agent.stop() == 0
    broker.stop()

    agent = start_agent("--robot", "traced:still")
    assert agent.next_steps()[0]["action"] == [0.25] * 6
    assert not agent.events("waiting")
    assert agent.next_stats()["connected"] is False
    assert agent.stop() == 0


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_holds_and_closes_the_robot(start_agent, publisher, publish_constant, number):
    receipt = publish_constant(publisher, 0.25)
    agent = start_agent("--robot", "traced:still")
    agent.next_steps()
    # This robot prints, and its rewards are NaN; the output must still be JSON.
    assert agent.end_episode()["return"] is None

    assert agent.stop(number) == 0
    assert last_calls(agent) == ["hold", "close"]
    stopped = agent.events()[-1]
    assert (stopped["event"], stopped["error"]) == ("stopped", None)
    assert (stopped["version"], stopped["digest"]) == (receipt.version, receipt.digest)
    assert stopped["bytes_received"] > 0
    assert "chatters" in agent.stderr


def test_a_second_signal_frees_a_hung_robot(start_agent, publisher, publish_constant):
    publish_constant(publisher, 0.25)
    agent = start_agent("--robot", "traced:hanging")
    agent.wait(lambda: agent.calls("step"))
    while agent.process.poll() is None and "close" not in last_calls(agent):
        agent.process.terminate()
        time.sleep(FORCE_AFTER_S / 10)
    assert agent.wait_for_exit() == 1
    assert last_calls(agent) == ["hold", "close"]
    assert "second signal" in agent.stderr


@pytest.mark.parametrize(
    ("factory", "message"),
    [
        ("overheating", "step() raised RuntimeError: motor 3 is too hot (at "),
        ("unholdable", "hold() raised OSError: the bus is down (at "),
    ],
)
def test_a_failing_robot_is_held_and_closed(
    start_agent, publisher, publish_constant, factory, message
):
    publish_constant(publisher, 0.25)
    agent = start_agent("--robot", f"traced:{factory}")
    assert agent.wait_for_exit() == 1
    assert last_calls(agent) == ["hold", "close"]
    assert message in agent.stderr
    assert message in agent.events()[-1]["error" if factory == "overheating" else "reason"]
    assert "Traceback" not in agent.stderr


def test_seeded_gym_episodes_repeat_and_end_the_run(start_agent, publisher, publish_constant):
    version = publish_constant(publisher, 0.25).version
    options = ["--robot", "gym:HalfCheetah-v5", "--episodes", "2", "--speed", "max", "--seed", "5"]
    first = start_agent(*options)
    assert first.wait_for_exit() == 0
    episodes = first.events("episode", version=version, steps=1000, missed_deadlines=0)
    assert len({episode["return"] for episode in episodes}) == 2

    readable = start_agent(*options, as_json=False)
    assert readable.wait_for_exit() == 0
    assert readable.stdout == ""
    assert all(episode["message"] in readable.stderr for episode in episodes)
    assert first.stderr == "", "MuJoCo's warnings belong in the log, not in a file or on stderr"


def test_without_a_robot_it_stores_anything_and_loads_no_simulator(start_agent, publisher):
    agent = start_agent(python_options=["-X", "importtime"])
    agent.wait_for("started", device="robot-1")
    agent.wait_for("waiting")
    receipt = publisher.publish({}, files={"notes.txt": b"not a policy"})
    agent.wait_for("activated", version=receipt.version, digest=receipt.digest)
    assert agent.stop() == 0

    imported = {line.split("|")[-1].strip().split(".")[0] for line in agent.stderr.splitlines()}
    assert {"numpy", "paho"} <= imported
    assert not imported & {"torch", "mujoco", "gymnasium"}


def test_a_missing_identity_is_found_before_the_robot_is_touched(start_agent, tmp_path):
    agent = start_agent("--robot", "traced:still", "--identity", str(tmp_path / "nobody"))
    assert agent.wait_for_exit() == 1
    assert "nobody" in agent.stderr
    assert "Traceback" not in agent.stderr
    assert not agent.calls()


def test_a_second_agent_does_not_touch_the_robot(start_agent):
    start_agent("--robot", "traced:still").wait_for("started")
    second = start_agent("--robot", "traced:still")
    assert second.wait_for_exit() == 1
    assert "another agent" in second.stderr
    assert not second.calls()


def test_a_release_over_the_size_limit_is_rejected(start_agent, publisher):
    receipt = publisher.publish({"w": np.random.default_rng(0).random(1000)})
    agent = start_agent("--max-release-bytes", "4000")
    assert "4000" in agent.wait_for("rejected", version=receipt.version)["reason"]


@pytest.mark.skipif(sys.platform != "linux", reason="needs prlimit")
def test_a_policy_drives_only_once_it_is_stored(start_agent, publisher, publish_constant):
    publish_constant(publisher, 0.25)
    agent = start_agent("--robot", "traced:still")
    agent.next_steps()
    _, hard = resource.prlimit(agent.process.pid, resource.RLIMIT_FSIZE)
    resource.prlimit(agent.process.pid, resource.RLIMIT_FSIZE, (1_500_000, hard))
    too_large = {"b": np.ones(6, np.float32), "ballast": np.random.default_rng(0).random(300_000)}
    publisher.publish({**publisher.latest.weights, **too_large}, files=publisher.latest.files)
    agent.wait_for("store_error")
    assert agent.next_steps()[-1]["action"] == [0.25] * 6


COMMAND = ["agent", "--identity", "unused", "--broker", "mqtt://127.0.0.1:1883"]


@pytest.mark.parametrize(
    "option", ["--speed=0", "--speed=nan", "--episodes=0", "--seed=-1", "--stats-every=soon"]
)
def test_bad_numbers_are_refused(option, capsys):
    with pytest.raises(SystemExit, match="2"):
        main([*COMMAND, option])
    assert "is not a" in capsys.readouterr().err


def test_a_command_is_not_silently_ignored_with_a_robot(capsys):
    assert main([*COMMAND, "--robot=gym:Hopper-v5", "--on-update=true"]) == 1
    assert "--on-update is for an agent without --robot" in capsys.readouterr().err


def test_robot_options_need_a_robot(capsys):
    assert main([*COMMAND, "--episodes=3"]) == 1
    assert "--episodes needs a robot" in capsys.readouterr().err
