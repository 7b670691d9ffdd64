"""Show what updates between your own checkpoints would cost. It needs no keys or broker."""

import argparse
import json
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

from edge_pulse.bundle.precision import PRECISIONS
from edge_pulse.bundle.release import pack
from edge_pulse.errors import EdgePulseError
from edge_pulse_cloud.checkpoints import (
    ReadOptions,
    add_read_arguments,
    read_checkpoint,
    read_options_from,
)
from edge_pulse_cloud.estimate.baselines import Weights
from edge_pulse_cloud.estimate.measure import EXACT, measure
from edge_pulse_cloud.estimate.report import as_text, bits_per_second, summarise
from edge_pulse_cloud.watch.names import precedes


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("first", type=Path, metavar="A", help="the checkpoint that a robot holds")
    add("later", type=Path, nargs="+", metavar="B", help="those that follow it, in order")
    add(
        "--link",
        type=bits_per_second,
        default="1Mbit/s",
        metavar="RATE",
        help="such as 64kbit or 100kB/s (default: %(default)s)",
    )
    add("--json", action="store_true", help="print one JSON object")
    add_read_arguments(parser)


def run(args: argparse.Namespace) -> int:
    options, paths = read_options_from(args), [args.first, *args.later]
    estimate = measure(
        ((str(path), _tensors_in(path, options, paths[0])) for path in paths),
        [EXACT] if options.files else list(PRECISIONS),
    )
    for old, new in pairwise(paths):
        if precedes(str(new), str(old)):
            estimate.notes.append(f"{new} comes after {old} here; did the shell sort them as text?")
    report = summarise(estimate, args.link)
    print(json.dumps(report) if args.json else as_text(report))
    return 0


def _tensors_in(path: Path, options: ReadOptions, first: Path) -> Weights:
    """What `publish` would ship of it."""
    if options.files:
        files = dict(read_checkpoint(path, options).files)
        if path.name in files and not path.is_dir():  # each stands in for the one before
            files[first.name] = files.pop(path.name)
        return pack({}, files, {})
    try:
        return read_checkpoint(path, options).weights
    except EdgePulseError as error:
        if options.activation or "which activation" not in str(error):
            raise
        # Nothing is run here, so any activation gives the same tensors.
        return read_checkpoint(path, replace(options, activation="elu")).weights
