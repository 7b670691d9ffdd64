"""A small quadruped, its YAML in both of Unitree's dialects, and a trot that follows the clock."""

import numpy as np
import yaml
from onnx import helper

from support.onnx_models import model, tensor, value

LEGS = {"fl": (0.2, 0.12), "fr": (0.2, -0.12), "hl": (-0.2, 0.12), "hr": (-0.2, -0.12)}
JOINTS = [f"{leg}_{part}" for leg in LEGS for part in ("hip", "knee")]
POSE = [0.5, -1.0] * 4
MOTOR = '<motor joint="{}" ctrlrange="-20 20"/>'


def scene(actuator=MOTOR, order=range(8), extra=""):
    legs = "".join(
        f"""<body pos="{x} {y} 0"><joint name="{leg}_hip"/><geom fromto="0 0 0 0 0 -.15"/>
        <body pos="0 0 -.15"><joint name="{leg}_knee"/><geom fromto="0 0 0 0 0 -.15"/></body>
        </body>"""
        for leg, (x, y) in LEGS.items()
    )
    return f"""<mujoco>
    <default>
      <joint axis="0 1 0" armature=".01"/><geom type="capsule" size=".02" conaffinity="0"/>
    </default>
    <worldbody>
      <geom type="plane" size="0 0 1" conaffinity="1"/>{extra}
      <body pos="0 0 1"><freejoint/><geom type="box" size=".22 .1 .03" mass="3"/>{legs}</body>
    </worldbody>
    <actuator>{"".join(actuator.format(JOINTS[joint]) for joint in order)}</actuator>
    </mujoco>"""


def gym_file(**changes):
    return {
        "simulation_dt": 0.004,
        "control_decimation": 5,
        "kps": [60, 40] * 4,
        "kds": [1, 0.5] * 4,
        "default_angles": POSE,
        "ang_vel_scale": 0.25,
        "dof_pos_scale": 1.0,
        "dof_vel_scale": 0.05,
        "action_scale": 0.25,
        "cmd_scale": [2.0, 2.0, 0.25],
        "num_actions": 8,
        "num_obs": 35,
    } | changes


def term(history=1, scale=None, clip=None, **params):
    return {"params": params, "clip": clip, "scale": scale, "history_length": history}


def lab_file(joint_map=range(8), **changes):
    pose = [POSE[joint] for joint in joint_map]
    action = {"clip": None, "scale": [0.25] * 8, "offset": pose, "joint_ids": None}
    return {
        "joint_ids_map": list(joint_map),
        "step_dt": 0.02,
        "stiffness": [60, 40] * 4,
        "damping": [1, 0.5] * 4,
        "default_joint_pos": pose,
        "commands": {"base_velocity": {"ranges": {"lin_vel_x": [-0.5, 1.0], "heading": None}}},
        "actions": {"JointPositionAction": action},
        "observations": {"joint_pos_rel": term(), "gait_phase": term(period=0.4)},
    } | changes


def dumped(document):
    return yaml.dump(document, sort_keys=False).encode()


def trot(inputs=10, stride=0.5):
    """The matrix of a policy whose last two inputs are the gait's phase."""
    weight = np.zeros((8, inputs), np.float32)
    for leg, sign in enumerate((1, -1, -1, 1)):
        weight[2 * leg, -2], weight[2 * leg + 1, -1] = sign * stride, sign
    return weight


def save_policy(folder, weight, document):
    folder.mkdir(exist_ok=True)
    nodes = [helper.make_node("MatMul", ["obs", "w"], ["actions"])]
    ends = [value("obs", 1, weight.shape[1])], [value("actions", 1, len(weight))]
    (folder / "policy.onnx").write_bytes(model(nodes, *ends, [tensor("w", weight.T)]))
    (folder / "deploy.yaml").write_bytes(dumped(document))
    return folder
