"""Real agent processes refuse what is not theirs, and keep recurrent state only when it fits."""

import numpy as np

from edge_pulse.bundle.gates import Gates
from edge_pulse.cli.main import main
from support.onnx_models import counter


def test_a_policy_for_another_robot_with_the_same_shapes_is_refused(
    start_agent, fleet, broker, publisher, publish_constant
):
    agent = start_agent("--robot", "traced:cheetah")
    good = publish_constant(publisher, 0.25, gates=Gates("HalfCheetah-v4"))
    agent.wait_for("activated", version=good.version)
    train = ["train", "walker2d", "--fleet", str(fleet), "--broker", broker.url, "--steps", "1"]
    assert main(train) == 0
    reason = agent.wait_for("rejected", version=publisher.latest.version)["reason"]
    assert "robot 'Walker2d-v5' and this one is 'HalfCheetah'" in reason
    assert agent.next_steps()[-1]["action"] == [0.25] * 6
    assert len(agent.events("activated")) == 1


def test_rejected_releases_leave_the_old_policy_and_later_patches_apply(
    start_agent, publisher, publish_constant
):
    def gates(robot="rig", joints="abcdef", action=0.5):
        return Gates(robot, list(joints), np.ones(17), [action] * 6)

    agent = start_agent("--robot", "traced:still", "--robot-id", "rig")
    agent.wait_for("activated", version=publish_constant(publisher, 0.25).version)
    for wrong, reason in [
        (gates(robot="go2"), "'go2' and this one is 'rig'"),
        (gates(joints="abcdfe"), "joint 5 is 'f' in the release and 'e' on this robot"),
        (gates(action=0.4), "0.5 here and 0.4 in the trainer"),
    ]:
        version = publish_constant(publisher, 0.5, gates=wrong).version
        assert reason in agent.wait_for("rejected", version=version)["reason"]
    agent.next_steps()
    assert {step["action"][0] for step in agent.calls("step")} == {0.25}

    version = publish_constant(publisher, 0.5, gates=gates()).version
    agent.wait_for("activated", version=version)
    assert agent.wait_for("received", version=version)["kind"] == "patch"
    assert agent.next_steps()[-1]["action"] == [0.5] * 6


def test_recurrent_state_resets_at_a_swap_to_an_unlike_policy_and_not_on_a_duplicate(
    start_agent, publisher
):
    def publish(stride):
        probes = Gates(observations=np.zeros((2, 17)), actions=[[stride] * 6, [2 * stride] * 6])
        files = {"policy.onnx": counter(stride), "gates.json": probes.to_json()}
        agent.wait_for("activated", version=publisher.publish({}, files=files).version)
        agent.next_steps()

    agent = start_agent("--robot", "traced:still")
    far = 2**20
    for stride in (1, 1, far):
        publish(stride)
    first_episode = agent.end_episode()["steps"]
    agent.next_steps()
    assert agent.stop() == 0

    actions = [step["action"][0] for step in agent.calls("step")]
    swap = actions.index(far)
    assert actions[:swap] == list(range(1, swap + 1))
    for run in (actions[swap:first_episode], actions[first_episode:]):
        assert run == [far * (step + 1) for step in range(len(run))]
