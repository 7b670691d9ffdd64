"""The number that Unitree's SDK, and so `joint_ids_map`, gives to each joint."""

from collections.abc import Sequence

_SIDES = ("left", "right")
_LEG = ("hip_pitch", "hip_roll", "hip_yaw", "knee", "ankle_pitch", "ankle_roll")
_SHOULDER = ("shoulder_pitch", "shoulder_roll", "shoulder_yaw")
_ARM = (*_SHOULDER, "elbow", "wrist_roll", "wrist_pitch", "wrist_yaw")
_G1 = (
    *(f"{side}_{part}" for side in _SIDES for part in _LEG),
    *("waist_yaw", "waist_roll", "waist_pitch"),
    *(f"{side}_{part}" for side in _SIDES for part in _ARM),
)
_NOT_IN_23 = ("waist_roll", "waist_pitch", "wrist_pitch", "wrist_yaw")
_QUADRUPED = [f"{leg}_{p}" for leg in ("FR", "FL", "RR", "RL") for p in ("hip", "thigh", "calf")]
_KNOWN = (
    {name: number for number, name in enumerate(_QUADRUPED)},
    {name: number for number, name in enumerate(_G1)},
    {name: number for number, name in enumerate(_G1) if not name.endswith(_NOT_IN_23)},
)


def motor_numbers(names: Sequence[str], by_actuator: Sequence[int]) -> list[int]:
    """Unitree's simulator counts actuators. Others' models of its robots list them otherwise."""
    short = [name.removesuffix("_joint") for name in names]
    for known in _KNOWN:
        if sorted(short) == sorted(known):
            return [known[name] for name in short]
    return list(by_actuator)
