"""The agent that runs on a robot."""

from edge_pulse_device.robot import Outcome, Robot

__all__ = ["Outcome", "Robot"]
