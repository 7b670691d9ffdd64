"""Reads other trainers' checkpoints, without torch and without running anything that they hold."""

from edge_pulse_cloud.checkpoints.contents import IncompleteError, NotACheckpointError
from edge_pulse_cloud.checkpoints.options import ReadOptions, add_read_arguments, read_options_from
from edge_pulse_cloud.checkpoints.reader import Checkpoint, read_checkpoint

__all__ = [
    "Checkpoint",
    "IncompleteError",
    "NotACheckpointError",
    "ReadOptions",
    "add_read_arguments",
    "read_checkpoint",
    "read_options_from",
]
