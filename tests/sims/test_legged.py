"""A small quadruped in MuJoCo, under both of Unitree's dialects."""

import json

import numpy as np
import pytest
from numpy.testing import assert_allclose

from edge_pulse import Publisher, Release
from edge_pulse.errors import EdgePulseError
from edge_pulse_sims.legged.motors import motor_numbers
from edge_pulse_sims.legged.robot import make_robot
from support.commands import Command
from support.trotter import POSE, dumped, gym_file, lab_file, save_policy, scene, term, trot

SHUFFLED = [3, 0, 6, 1, 7, 4, 2, 5]
ACTION = np.linspace(-0.4, 0.3, 8)


def release(files):
    return Release(1, "digest", {}, files, {})


def use(robot, document):
    robot.use_settings(robot.settings_for(release({"params/deploy.yaml": dumped(document)})))


@pytest.fixture
def start(tmp_path):
    def started(document=None, xml=None, options=""):
        path = tmp_path / "scène, 1.xml"
        path.write_text(xml or scene())
        robot = make_robot(f"{path}{options}")
        use(robot, document or lab_file())
        robot.reset(0)
        return robot

    return started


def after(robot, action=ACTION, steps=5):
    for _ in range(steps):
        robot.step(action)
    return robot.observe()


def episode(robot, weight):
    outcomes = [robot.step(weight @ robot.observe())]
    while not outcomes[-1].done:
        outcomes.append(robot.step(weight @ robot.observe()))
    return sum(outcome.reward for outcome in outcomes), len(outcomes), outcomes[-1].fell


def test_the_agent_walks_it_for_20_seconds(mosquitto, fleet, enroll, tmp_path):
    (tmp_path / "scene.xml").write_text(scene())
    folder = save_policy(tmp_path / "policy", trot(), lab_file())
    where = ["--identity", str(enroll("sim")), "--broker", mosquitto.url]
    options = ["--episodes", "1", "--speed", "max", "--seed", "0", "--json"]
    with Publisher(fleet, mosquitto.url) as publisher:
        publisher.publish({}, files={path.name: path.read_bytes() for path in folder.iterdir()})
        robot = ["--robot", f"mujoco:{tmp_path}/scene.xml"]
        with Command(["agent", *where, *robot, *options], tmp_path) as agent:
            assert agent.wait_for_exit() == 0
    events = map(json.loads, agent.stdout.splitlines())
    (event,) = (event for event in events if event["event"] == "episode")
    assert (event["steps"], event["fell"]) == (1000, False)
    assert 7 < event["distance_m"] < 13 and 10 < event["return"] < 20


def test_the_return_measures_the_users_command(start):
    still = np.zeros((8, 10))
    assert episode(start(), still)[0] == pytest.approx(20 / np.e, abs=0.2)
    assert episode(start(options=",vx=0"), still)[0] == pytest.approx(20, abs=0.2)


def test_the_policy_sees_the_command_within_its_ranges(start):
    document = lab_file(observations={"velocity_commands": term(command_name="base_velocity")})
    assert_allclose(start(document, options=",yaw=0.2,VX=3").observe(), [1, 0, 0.2])


@pytest.mark.parametrize(
    "document",
    [
        lab_file(stiffness=[0] * 8, damping=[0] * 8),  # it sinks without tilting
        lab_file(damping=[1e9] * 8),
    ],
)
def test_a_collapse_or_a_blow_up_is_a_fall(start, document):
    robot = start(document, scene('<motor joint="{}"/>'))
    _, steps, fell = episode(robot, np.zeros((8, 10)))
    assert fell and steps < 100 and robot.episode_fields()["distance_m"] < 1
    use(robot, lab_file())
    robot.reset(None)
    assert not robot.step(np.zeros(8)).done


def test_the_gym_observation_is_that_of_unitrees_script(start):
    robot = start(gym_file())
    seen, data = after(robot), robot._scene._data
    w, x, y, z = data.qpos[3:7]
    gravity = [2 * (w * y - z * x), -2 * (z * y + w * x), 1 - 2 * (w * w + z * z)]
    phase = 2 * np.pi * 0.1 / 0.8
    joints = [*(data.qpos[7:] - POSE), *data.qvel[6:] * 0.05, *ACTION]
    expected = [*data.qvel[3:6] * 0.25, *gravity, 1, 0, 0, *joints, np.sin(phase), np.cos(phase)]
    assert_allclose(seen, expected, atol=1e-9)
    assert_allclose(after(start(gym_file(num_obs=33))), seen[:-2])
    with_speed = after(start(gym_file(num_obs=36)))
    assert_allclose(with_speed[3:], seen[:-2])
    assert np.linalg.norm(with_speed[:3]) == pytest.approx(2 * np.linalg.norm(data.qvel[:3]))


def test_the_joint_map_reorders_all_but_the_gains(start):
    terms = {name: term() for name in ("joint_pos_rel", "joint_vel_rel", "last_action")}
    plain = after(start(lab_file(observations=terms))).reshape(3, 8)
    mapped = after(start(lab_file(SHUFFLED, observations=terms)), ACTION[SHUFFLED])
    assert_allclose(mapped.reshape(3, 8), plain[:, SHUFFLED])


def test_motors_are_counted_by_actuator_and_gym_joints_by_joint(start):
    shuffled, plain = scene(order=SHUFFLED), lab_file()
    by_motor = {key: [plain[key][joint] for joint in SHUFFLED] for key in ("stiffness", "damping")}
    document = lab_file(joint_ids_map=np.argsort(SHUFFLED).tolist(), **by_motor)
    assert_allclose(after(start(document, shuffled)), after(start(plain)))
    assert_allclose(after(start(gym_file(), shuffled)), after(start(gym_file())))


def test_unitrees_quadrupeds_have_the_real_motor_numbers():
    legs, parts = ("FL", "FR", "RL", "RR"), ("hip", "thigh", "calf")
    names = [f"{leg}_{part}_joint" for leg in legs for part in parts]
    assert motor_numbers(names, range(12)) == [3, 4, 5, 0, 1, 2, 9, 10, 11, 6, 7, 8]


@pytest.mark.parametrize(
    "xml",
    [
        scene('<motor joint="{}" gear="-4" ctrlrange="-1 1"/>'),
        scene('<position joint="{}" kp="500" ctrlrange="-1 1" forcerange="-4 4"/>'),
        scene('<velocity joint="{}" kv="5" forcerange="-4 4"/>'),
        scene('<general joint="{}" gainprm="2" ctrlrange="-2 2"/>'),
        scene("").replace("<joint name", '<joint actuatorfrcrange="-4 4" name'),
        scene(
            '<motor joint="{}" ctrlrange="-4 4"/>',
            extra='<body pos="5 5 1"><freejoint/><geom type="sphere"/></body>',
        ),
    ],
    ids=["gear", "position", "velocity", "general", "none", "a ball first"],
)
def test_any_actuator_gives_the_same_limited_torque(start, xml):
    expected = after(start(xml=scene('<motor joint="{}" ctrlrange="-4 4"/>')), 4 * ACTION)
    assert_allclose(after(start(xml=xml), 4 * ACTION), expected, atol=1e-4)
    assert not np.allclose(after(start(), 4 * ACTION), expected, atol=0.01)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({}, [2, 4, 0.5, 0.5]),
        ({"scale_first": True}, [2, 2, 0.5, 0.5]),
        ({"use_gym_history": True}, [2, 0.5, 4, 0.5]),
    ],
)
@pytest.mark.parametrize("is_grouped", [False, True])
def test_history_clip_and_scale(start, flags, expected, is_grouped):
    terms = flags | {"last_action": term(2, [2], [-2, 2]), "velocity_commands": term(2)}
    actions = {"JointPositionAction": {"scale": [0.01], "offset": [0.5], "joint_ids": [2]}}
    robot = start(lab_file(actions=actions, observations={"obs": terms} if is_grouped else terms))
    robot.step(np.array([1.0]))
    robot.step(np.array([3.0]))
    robot.observe()  # looking is no tick
    seen = robot.observe()
    assert robot.observation_size == 8 and list(seen[seen != 0]) == expected


def test_position_and_velocity_actions(start):
    legs = {"scale": [2, 2], "offset": [0.1, 0.1], "clip": [[-9, 9], [0, 1]], "joint_ids": [0, 1]}
    actions = {"JointPositionAction": legs, "JointVelocityAction": {"scale": 5, "joint_ids": [2]}}
    files = {"deploy.yaml": dumped(lab_file(SHUFFLED, actions=actions))}
    positions, velocities = start().settings_for(release(files)).targets(np.ones(3))
    assert_allclose(positions, [1, -1, 0.5, 2.1, *POSE[4:]])
    assert_allclose(velocities, [0, 0, 0, 0, 0, 0, 5, 0])


def test_a_swap_keeps_the_last_action_the_history_and_the_phase(start):
    terms = {"last_action": term(3), "joint_pos_rel": term(3), "gait_phase": term(period=0.4)}
    robot = start(lab_file(observations=terms))
    before = after(robot, steps=2)
    use(robot, lab_file(observations=terms, stiffness=[50] * 8))
    assert_allclose(robot.observe(), before)
    use(robot, lab_file(SHUFFLED, observations={"last_action": term(3)}))
    assert_allclose(robot.observe().reshape(3, 8), before[:24].reshape(3, 8)[:, SHUFFLED])


def test_a_file_as_people_save_it_works_beside_a_trainers_others(start):
    text = dumped(lab_file(observations={"joint_pos": term(asset_cfg={"joint_ids": slice(None)})}))
    text = b"\xef\xbb\xbf" + text.replace(b"0.02", b"2e-2").replace(b"\n", b"\r\n")
    files = {"Deploy.YML": text, "agent.yaml": b"seed: 1", "env.yaml": b"{"}
    settings = start().settings_for(release(files))
    assert (settings.control_period_s, settings.observation_size) == (0.02, 8)


@pytest.mark.parametrize(
    ("document", "message"),
    [
        (lab_file(observations={"height_scan": term()}), "term 'height_scan'"),
        (lab_file(actions={"JointEffortAction": {}}), "term 'JointEffortAction'"),
        (lab_file(range(6)), "joint_ids_map has 6 joints, and the scene has 8"),
        (lab_file([0] * 8), "joint_ids_map lacks the scene's motor 1"),
        (lab_file(stiffness=[1] * 9), "stiffness has 9 values"),
        (lab_file(damping=[float("nan")] * 8), "damping"),
        (lab_file(step_dt=0), "step_dt"),
        (lab_file(observations={"gait_phase": term()}), "gait_phase needs a period"),
        (lab_file(observations={"last_action": term(scale=[1])}), "scale of last_action"),
        (lab_file(observations={"last_action": term(999)}), "history_length"),
        (lab_file(observations={"joint_pos": term(asset_cfg={"joint_ids": [8]})}), "joint_ids"),
        (gym_file(num_actions=12), "num_actions is 12, and the scene has 8"),
        (gym_file(num_obs=50), "num_obs is 50"),
        (gym_file(kds=[1]), "kds has 1"),
        ({"kps": [1] * 8}, "missing required field `kds`"),
    ],
)
def test_a_wrong_file_is_refused_by_name(start, document, message):
    with pytest.raises(EdgePulseError, match=rf"params/deploy\.yaml: .*{message}"):
        use(start(), document)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, "no YAML file"),
        ({"deploy.yaml": b"kps: [1"}, r"deploy\.yaml: while parsing"),
        ({"a.yaml": dumped(gym_file()), "b.yaml": dumped(lab_file())}, r"a\.yaml.*b\.yaml"),
    ],
)
def test_a_missing_or_ambiguous_file_is_refused(start, files, message):
    with pytest.raises(EdgePulseError, match=message):
        start().settings_for(release(files))


@pytest.mark.parametrize(
    ("xml", "options", "message"),
    [
        (None, ".gone", "there is no file"),
        ("<robot", "", "cannot load"),
        ("<mujoco/>", "", "no hinge or slide joint"),
        (scene().replace('conaffinity="1"', ""), "", "no ground"),
        (None, ",speed=1", "speed=1"),
        (None, ",vx=fast", "vx=fast"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_wrong_scene_or_command_is_explained(start, xml, options, message):
    with pytest.raises(EdgePulseError, match=message):
        start(xml=xml, options=options)
