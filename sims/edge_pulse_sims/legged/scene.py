"""The physics: an MJCF robot whose joints follow targets under PD control."""

import math
from pathlib import Path

import mujoco
import numpy as np

from edge_pulse.errors import EdgePulseError
from edge_pulse_sims.legged.controller import Controller, Floats
from edge_pulse_sims.legged.motors import motor_numbers

_LONGEST_STEP_S = 0.002  # Unitree's; a longer one can make stiff gains unstable
_MOST_TILT_RAD = 1.0  # at which Unitree's controller goes limp
_LEAST_HEIGHT = 0.4  # of the default pose's
_PLACING_STEP_M, _PLACING_STEPS = 0.005, 400


class Scene:
    """Its joints are those with an actuator, or all if there is none, in the file's order."""

    def __init__(self, path: Path) -> None:
        if not path.is_file():
            raise EdgePulseError(f"there is no file {path}; give an MJCF scene: mujoco:SCENE.xml")
        try:
            model = self._model = mujoco.MjModel.from_xml_path(str(path))
        except ValueError as error:
            reason = " ".join(str(error).split())
            raise EdgePulseError(f"MuJoCo cannot load {path}: {reason}") from error
        self._data = mujoco.MjData(model)
        limits = _torque_limits(model)
        joints = sorted(limits)
        if not joints:
            raise EdgePulseError(f"{path} has no hinge or slide joint to drive; add the robot")
        by_actuator = [list(limits).index(joint) for joint in joints]
        self.motors = motor_numbers([model.joint(joint).name for joint in joints], by_actuator)
        self._positions, self._velocities = model.jnt_qposadr[joints], model.jnt_dofadr[joints]
        self._least_torque, self._most_torque = np.array([limits[joint] for joint in joints]).T
        self._base = model.body_rootid[model.jnt_bodyid[joints[0]]]
        self._is_own_geom = model.body_rootid[model.geom_bodyid] == self._base
        self._step_s = min(model.opt.timestep, _LONGEST_STEP_S)
        self._standing_height = 0.0
        # Torques go straight to the joints, so the actuators' own gains and gears do not matter.
        model.opt.disableflags |= mujoco.mjtDisableBit.mjDSBL_ACTUATION

    def reset(self, pose: Floats) -> None:
        mujoco.mj_resetData(self._model, self._data)
        self._data.qpos[self._positions] = pose
        self._put_on_ground()
        mujoco.mj_forward(self._model, self._data)
        self._standing_height = self._height()

    def drive(self, controller: Controller, positions: Floats, velocities: Floats) -> None:
        """Simulate one control period."""
        model, data, period_s = self._model, self._data, controller.control_period_s
        steps = math.ceil(period_s / (controller.physics_step_s or self._step_s) - 1e-6)
        model.opt.timestep = period_s / steps
        for _ in range(steps):
            torque = controller.stiffness * (positions - self.joint_positions)
            torque += controller.damping * (velocities - self.joint_velocities)
            data.qfrc_applied[self._velocities] = torque.clip(self._least_torque, self._most_torque)
            mujoco.mj_step(model, data)
        # A step leaves the bodies' poses and velocities as they were before it.
        mujoco.mj_kinematics(model, data)
        mujoco.mj_comPos(model, data)
        mujoco.mj_comVel(model, data)

    @property
    def joint_positions(self) -> Floats:
        return np.asarray(self._data.qpos[self._positions])

    @property
    def joint_velocities(self) -> Floats:
        return np.asarray(self._data.qvel[self._velocities])

    @property
    def place(self) -> Floats:
        return np.array(self._data.xpos[self._base, :2])

    @property
    def gravity(self) -> Floats:
        """Its direction in the frame of the base."""
        return -np.array(self._data.xmat[self._base, 6:])

    def velocity(self) -> tuple[Floats, Floats]:
        """Linear and angular, in the frame of the base."""
        both = np.empty(6)
        kind = mujoco.mjtObj.mjOBJ_XBODY
        mujoco.mj_objectVelocity(self._model, self._data, kind, self._base, both, 1)
        return both[3:], both[:3]

    def has_blown_up(self) -> bool:
        """MuJoCo then puts the robot back at the start, upright."""
        kinds = mujoco.mjtWarning
        bad = (kinds.mjWARN_BADQPOS, kinds.mjWARN_BADQVEL, kinds.mjWARN_BADQACC)
        return any(self._data.warning[kind].number for kind in bad)

    def is_down(self) -> bool:
        is_tilted = -self.gravity[2] < math.cos(_MOST_TILT_RAD)
        return bool(is_tilted or self._height() < _LEAST_HEIGHT * self._standing_height)

    def _height(self) -> float:
        """Of the base above the robot's lowest part, which holds on slopes and stairs too."""
        base = self._data.xpos[self._base, 2]
        return float(base - self._data.geom_xpos[self._is_own_geom, 2].min(initial=base))

    def _put_on_ground(self) -> None:
        """The file's height suits its own pose, and the release has another."""
        model, qpos, root = self._model, self._data.qpos, self._model.body_jntadr[self._base]
        if root < 0 or model.jnt_type[root] != mujoco.mjtJoint.mjJNT_FREE:
            return
        height = model.jnt_qposadr[root] + 2
        was_touching = self._is_touching()
        for _ in range(_PLACING_STEPS):
            qpos[height] += _PLACING_STEP_M if was_touching else -_PLACING_STEP_M
            if self._is_touching() != was_touching:
                qpos[height] += 0 if was_touching else _PLACING_STEP_M
                return
        raise EdgePulseError(
            "the scene has no ground under the robot; give a file with a floor, such as scene.xml"
        )

    def _is_touching(self) -> bool:
        mujoco.mj_fwdPosition(self._model, self._data)
        contact = self._data.contact
        is_own = self._is_own_geom[contact.geom[contact.dist < 0]]
        return bool((is_own[:, 0] != is_own[:, 1]).any())


def _torque_limits(model: mujoco.MjModel) -> dict[int, Floats]:
    """The least and the most torque of each driven joint, in the order of the actuators."""
    simple = (int(mujoco.mjtJoint.mjJNT_HINGE), int(mujoco.mjtJoint.mjJNT_SLIDE))
    direct = (int(mujoco.mjtTrn.mjTRN_JOINT), int(mujoco.mjtTrn.mjTRN_JOINTINPARENT))
    unlimited = np.array([-np.inf, np.inf])
    limits: dict[int, Floats] = {}
    for index, (joint, _) in enumerate(model.actuator_trnid.tolist()):
        if model.actuator_trntype[index] not in direct or model.jnt_type[joint] not in simple:
            continue
        actuator, force = model.actuator(index), unlimited
        # A servo's control is a position or a speed, so its range says nothing of the force.
        if actuator.ctrllimited[0] and actuator.biastype[0] == mujoco.mjtBias.mjBIAS_NONE:
            force = np.sort(actuator.ctrlrange * actuator.gainprm[0])
        if actuator.forcelimited[0]:
            force = force.clip(*actuator.forcerange)
        limits[joint] = limits.get(joint, 0) + np.sort(force * actuator.gear[0])
    if not limits:
        limits = {j: unlimited for j, kind in enumerate(model.jnt_type) if kind in simple}
    for joint in limits:
        if model.jnt_actfrclimited[joint]:
            limits[joint] = limits[joint].clip(*model.jnt_actfrcrange[joint])
    return limits
