"""Real agent processes go back to their last good release, and tell the cloud how they fare."""

import signal

import numpy as np
import onnx.parser
import pytest

from edge_pulse.bundle.policy import Linear, PolicyDescription

FRAGILE = ("--robot", "traced:fragile", "--report-every", "0.5")
ENDLESS_UNLESS_ZEROS = """
<ir_version: 8, opset_import: ["": 17]>
policy (float[1, 17] obs) => (float[1, 6] action)
<float[1, 6] start = {0, 0, 0, 0, 0, 0}, float zero = {0}, int64 most = {1000000000000}>
{
    sum = ReduceSum <keepdims = 0> (obs)
    go = Greater (sum, zero)
    action = Loop (most, go, start) <
        body = turn (int64 i, bool on, float[1, 6] x) => (bool still_on, float[1, 6] y) {
            still_on = Identity (on)
            y = Neg (x)
        }
    >
}
"""


@pytest.fixture
def proven(start_agent, publisher, publish_constant):
    """An agent on a long probation, whose version 1 acts with 0.25 and has passed a short one."""
    publish_constant(publisher, 0.25)
    agent = start_agent(*FRAGILE, "--probation", "0.1")
    agent.wait_for("confirmed", version=1)
    assert agent.stop() == 0
    agent = start_agent(*FRAGILE, "--probation", "1000")
    agent.wait_for("activated", version=1)
    return agent


def test_a_failing_policy_is_replaced_offline_and_the_cloud_hears_why(
    proven, publisher, publish_constant, broker, reported, start_agent
):
    agent = proven
    agent.wait_for("rejected", version=publish_constant(publisher, 9).version)
    assert agent.next_steps()[-1]["action"] == [0.25] * 6
    agent.wait(lambda: "check failed: tilted" in (reported("SELECT rejection FROM devices") or ""))
    agent.wait(lambda: reported("SELECT sum(falls) FROM tallies") == 1)
    calls = agent.calls()
    (bad,) = [at for at, call in enumerate(calls) if call.get("action") == [9] * 6]
    between = [call["call"] for call in calls[bad + 1 :]]
    assert set(between[: between.index("reset")]) == {"hold"}

    description = PolicyDescription(17, 6, (Linear("w"),)).to_json()
    touchy = publisher.publish({"w": np.ones((6, 17), "f4")}, files={"policy.json": description})
    agent.wait_for("activated", version=touchy.version)
    broker.stop()
    (agent.folder / "spike").touch()
    assert "not finite" in agent.wait_for("rejected", version=touchy.version)["reason"]
    assert agent.next_steps()[-1]["action"] == [0.25] * 6
    agent.stop(signal.SIGKILL)

    rebooted = start_agent(*FRAGILE, "--stale-after", "3")
    rebooted.wait_for("stale")
    assert rebooted.next_stats()["stale"] is True
    rebooted.next_steps()
    assert {step["action"][0] for step in rebooted.calls("step")} == {0.25}


def test_only_a_death_inside_the_runtime_is_the_releases_fault(
    proven, publisher, publish_constant, start_agent, reported
):
    publish_constant(publisher, 7)
    assert proven.wait_for_exit() == -signal.SIGSEGV

    agent = start_agent(*FRAGILE)
    assert "Segmentation fault" in agent.wait_for("rejected", version=2)["reason"]
    assert agent.next_steps()[0]["action"] == [0.25] * 6
    agent.wait(lambda: "killed the agent" in (reported("SELECT rejection FROM devices") or ""))

    publish_constant(publisher, 8)
    assert agent.wait_for_exit() == -signal.SIGSEGV
    # The robot's own code crashed, so it gets the same release again.
    for _ in range(2):  # nor do they add up, as kills do
        assert start_agent(*FRAGILE).wait_for_exit() == -signal.SIGSEGV


def test_a_policy_that_falls_at_once_is_rejected_even_after_a_restart(start_agent, publisher):
    def publish(torque):
        tensors = {"w": np.zeros((3, 11), "f4"), "b": np.full(3, torque, "f4")}
        description = PolicyDescription(11, 3, (Linear("w", "b"),))
        return publisher.publish(tensors, files={"policy.json": description.to_json()}).version

    hopper = ("--robot", "gym:Hopper-v5", "--speed", "max", "--seed", "0", "--probation", "10")
    agent = start_agent(*hopper)
    agent.wait_for("confirmed", version=publish(0))  # it stands for about 150 steps
    assert agent.stop() == 0
    bad, keeper = publish(-1), start_agent()
    keeper.wait_for("activated", version=bad)
    assert keeper.stop() == 0

    agent = start_agent(*hopper)
    agent.wait(lambda: agent.events("rejected") or agent.events("confirmed"))
    assert not agent.events("confirmed")
    assert "far more often" in agent.wait_for("rejected", version=bad)["reason"]
    agent.wait_for("episode", version=1)
    assert len(agent.events("episode", version=bad)) < 10


def test_a_runtime_that_hangs_is_rejected_and_the_robot_held(proven, publisher, publish_constant):
    agent = proven
    for value in (6, 5):  # while driving, and while loading
        version = publish_constant(publisher, value).version
        assert "no answer within" in agent.wait_for("rejected", version=version)["reason"]
        assert agent.next_steps()[-1]["action"] == [0.25] * 6
    calls = [call["call"] for call in agent.calls()]
    assert "hold" in calls[calls.index("step") :]
    agent.wait_for("activated", version=publish_constant(publisher, 0.5).version)
    assert agent.stop() == 0


def test_a_longer_hang_timeout_gives_a_slow_load_its_time(start_agent, publisher, publish_constant):
    agent = start_agent("--robot", "traced:slow_to_load", "--hang-timeout", "60")
    publish_constant(publisher, 0.25)
    agent.wait(lambda: agent.events("activated") or agent.events("rejected"))
    assert not agent.events("rejected")


def test_an_agent_whose_onnx_calls_hang_exits_in_order(start_agent, publisher):
    model = onnx.parser.parse_model(ENDLESS_UNLESS_ZEROS).SerializeToString()
    agent = start_agent("--robot", "traced:tidy", "--hang-timeout", "0.05", "--probation", "0")
    publisher.publish({}, files={"policy.onnx": model})
    agent.wait_for("fault")
    assert agent.stop() == 0
    assert [call["call"] for call in agent.calls()[-3:]] == ["hold", "close", "exit"]


def test_a_kill_for_memory_rejects_for_good_and_other_kills_until_a_reboot(
    proven, publisher, publish_constant, start_agent, tmp_path
):
    def reboot():
        (tmp_path / "boot").write_text((tmp_path / "boot").read_text() + " again")

    publish_constant(publisher, 3)
    assert proven.wait_for_exit() == -signal.SIGKILL
    agent = start_agent(*FRAGILE)
    assert "memory ran out" in agent.wait_for("rejected", version=2)["reason"]
    agent.stop(signal.SIGKILL)
    reboot()
    agent = start_agent(*FRAGILE)
    assert agent.next_steps()[0]["action"] == [0.25] * 6

    publish_constant(publisher, 4)
    assert agent.wait_for_exit() == -signal.SIGKILL
    reboot()  # so that was a power cut, and does not count
    for _ in range(2):
        assert start_agent(*FRAGILE).wait_for_exit() == -signal.SIGKILL
    agent = start_agent(*FRAGILE)
    assert "died 2 times" in agent.wait_for("rejected", version=3)["reason"]
    assert agent.next_steps()[0]["action"] == [0.25] * 6
    assert agent.stop() == 0
    reboot()
    assert start_agent(*FRAGILE).wait_for_exit() == -signal.SIGKILL


def test_a_runtime_left_dead_gets_the_fallback_and_does_not_cost_it(
    start_agent, publisher, device, tmp_path
):
    def publish(word):
        return publisher.publish({}, files={"word": word.encode()}).version

    dead, word = tmp_path / "dead", device / "current.accepted" / "word"
    alive = f"[ ! -e '{dead}' ]"
    options = ["--on-update", alive, "--health-command", alive, "--health-every", "0.05"]
    agent = start_agent(*options, "--probation", "0.1")
    agent.wait_for("confirmed", version=publish("good"))
    assert agent.stop() == 0
    agent = start_agent(*options, "--probation", "1000")
    agent.wait_for("activated", version=publish("greedy"))
    dead.touch()
    agent.wait_for("restore_failed", version=1)
    assert word.read_text() == "good"
    agent.wait_for("rejected", version=2)
    assert len(agent.events("rejected")) == 1

    dead.unlink()
    agent.wait_for("activated", version=publish("takes the agent with it"))
    agent.stop(signal.SIGKILL)
    dead.touch()
    agent = start_agent(*options, "--probation", "0.3")
    assert "did not come up" in agent.wait_for("rejected", version=3)["reason"]
    agent.wait_for("activated", version=1)
    assert word.read_text() == "good"


def test_a_health_command_sends_another_runtime_back(start_agent, publisher, device):
    def publish(word):
        return publisher.publish({}, files={"word": word.encode()}).version

    word = '"$EDGE_PULSE_RELEASE_FOLDER/word"'
    health = f'[ ! -e "$TRACE_FOLDER/down" ] && ! grep bad {word} >&2'
    options = ["--health-command", health, "--health-every", "0.05", "--probation", "0.2"]
    agent = start_agent(*options, "--on-update", f'cat {word} >> "$TRACE_FOLDER/told"')
    agent.wait_for("rejected", version=publish("bad-alone "))
    agent.wait(lambda: not (device / "current").is_symlink())
    agent.wait_for("confirmed", version=publish("good "))

    reason = agent.wait_for("rejected", version=publish("bad "))["reason"]
    assert reason == "on probation, --health-command exited with status 1: bad"
    agent.wait(lambda: len(agent.events("activated", version=2)) == 2)
    assert (device / "current" / "word").read_text() == "good "

    (agent.folder / "down").touch()
    innocent = publish("innocent")
    agent.wait_for("fault", version=innocent, cause="health")
    (agent.folder / "down").unlink()
    agent.wait_for("confirmed", version=innocent)
    assert (agent.folder / "told").read_text() == "bad-alone good bad good innocent"
