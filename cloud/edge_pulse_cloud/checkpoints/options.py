"""How to read a checkpoint, and the command-line options that say it."""

import argparse
from dataclasses import dataclass
from pathlib import Path

from edge_pulse.cli.options import joint_names, number
from edge_pulse.errors import EdgePulseError
from edge_pulse_cloud.checkpoints.layers import ACTIVATION_NAMES, activation_steps

NO_NORMALIZER = "none"


@dataclass(frozen=True)
class ReadOptions:
    files: bool = False
    include: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    activation: str | None = None
    normalizer: Path | str | None = None  # a file, NO_NORMALIZER, or None to look for one
    robot_id: str | None = None
    joints: tuple[str, ...] | None = None
    probes: Path | None = None
    probe_tolerance: float = 1e-3
    action_output: str | None = None
    allow_infinite: tuple[str, ...] = ("*",)  # in files; a Publisher decides for other tensors

    def __post_init__(self) -> None:
        if self.activation is not None:
            activation_steps(self.activation)
        if self.files and (self.include or self.exclude or self.activation or self.normalizer):
            raise EdgePulseError(
                "--files ships bytes as they are; leave out --include, --exclude, --activation "
                "and --normalizer"
            )
        if self.action_output is not None and not self.files:
            raise EdgePulseError("--action-output is for an ONNX model; pass --files with it")


def add_read_arguments(parser: argparse.ArgumentParser, offer_probes: bool = True) -> None:
    add = parser.add_argument_group("what to ship").add_argument
    add("--files", action="store_true", help="a file or a folder, byte for byte")
    add("--action-output", metavar="NAME", help="the ONNX model's output that is the action")
    add("--include", action="append", metavar="PATTERN", help="these tensors too; may be repeated")
    add("--exclude", action="append", metavar="PATTERN", help="not these; may be repeated")
    add("--activation", metavar="NAME", help=f"if the file does not say: {ACTIVATION_NAMES}")
    add(
        "--normalizer",
        type=_file_or_none,
        metavar="FILE",
        help=f"SB3's VecNormalize file, or {NO_NORMALIZER} (default: look beside the model)",
    )
    add = parser.add_argument_group("what robots check before they run it").add_argument
    add("--robot-id", metavar="NAME", help="the kind of robot that it was trained for")
    add("--joints", nargs="+", metavar="NAME", help="the joints, in the order of the actions")
    probes = add(
        "--probes", type=Path, metavar="FILE", help="an npz with `observations` and `actions`"
    )
    tolerance = add(
        "--probe-tolerance",
        type=number(0),
        default=ReadOptions.probe_tolerance,
        metavar="E",
        help="how far a robot's action may be from a probe's (default: %(default)s)",
    )
    if not offer_probes:  # still parsed, so that the command can say why it refuses them
        probes.help = tolerance.help = argparse.SUPPRESS


def _file_or_none(text: str) -> Path | str:
    return NO_NORMALIZER if text.lower() == NO_NORMALIZER else Path(text)


def read_options_from(args: argparse.Namespace) -> ReadOptions:
    return ReadOptions(
        files=args.files,
        include=tuple(args.include or ()),
        exclude=tuple(args.exclude or ()),
        activation=args.activation,
        normalizer=args.normalizer,
        robot_id=args.robot_id,
        joints=joint_names(args.joints),
        probes=args.probes,
        probe_tolerance=args.probe_tolerance,
        action_output=getattr(args, "action_output", None),
        allow_infinite=tuple(getattr(args, "allow_infinite", ["*"]) or ()),
    )
