"""Show what updates between your own checkpoints would cost. It needs no keys or broker."""

import argparse
import json
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING

from edge_pulse.bundle.precision import PRECISIONS
from edge_pulse.bundle.release import pack
from edge_pulse.errors import EdgePulseError
from edge_pulse_cloud.checkpoints import (
    Checkpoint,
    ReadOptions,
    add_read_arguments,
    read_checkpoint,
    read_options_from,
)
from edge_pulse_cloud.commands.options import add_budget_arguments, budget_from, imply_files
from edge_pulse_cloud.estimate.baselines import Weights
from edge_pulse_cloud.estimate.measure import BUDGET, EXACT, OURS, Estimate, measure
from edge_pulse_cloud.estimate.report import as_text, bits_per_second, summarise
from edge_pulse_cloud.watch.names import precedes

if TYPE_CHECKING:
    from edge_pulse_cloud.rounding.checkpoint_budget import CheckpointBudget, Rounded
    from edge_pulse_cloud.rounding.observations import Sample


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
    add = parser.add_argument_group("to estimate an action budget too").add_argument
    add_budget_arguments(add, add)


def run(args: argparse.Namespace) -> int:
    imply_files(args, args.first)
    options, paths = read_options_from(args), [args.first, *args.later]
    budget, sample = budget_from(args) or (None, None)
    if budget and not sample:
        raise EdgePulseError("--action-error needs --observations FILE to measure the error on")
    estimate = measure(
        ((str(path), _tensors_of(_read(path, options, paths[0], bool(budget)))) for path in paths),
        [EXACT] if options.files else list(PRECISIONS),
        args.keep_exact or (),
    )
    if budget and sample:
        checkpoints = ((str(path), _read(path, options, paths[0], True)) for path in paths)
        _add_budget(estimate, checkpoints, budget, sample)
    for old, new in pairwise(paths):
        if precedes(str(new), str(old)):
            estimate.notes.append(f"{new} comes after {old} here; did the shell sort them as text?")
    report = summarise(estimate, args.link)
    print(json.dumps(report) if args.json else as_text(report))
    return 0


def _add_budget(
    estimate: Estimate,
    checkpoints: Iterable[tuple[str, Checkpoint]],
    budget: "CheckpointBudget",
    sample: "Sample",
) -> None:
    errors: list[float] = []
    last: list[Rounded] = []

    def rounded() -> Iterator[tuple[str, Weights]]:
        for name, checkpoint in checkpoints:
            last[:] = [budget.round(checkpoint, sample, last[0].progress if last else None)]
            errors.append(last[0].error)
            yield name, _tensors_of(last[0].checkpoint)

    costs = estimate.costs[BUDGET] = measure(rounded(), [EXACT]).costs[EXACT]
    estimate.budget = {
        "max_error": budget.max_error,
        "action_errors": errors,
        "costliest": last[0].costs,
    }
    if advice := last[0].advice(costs.updates[-1].bytes[OURS]):
        estimate.notes += [f"In the budget's last update, {advice[0]}", *advice[1:]]


def _tensors_of(checkpoint: Checkpoint) -> Weights:
    """What `publish` would ship of it."""
    return checkpoint.weights or pack({}, checkpoint.files, {})


def _read(path: Path, options: ReadOptions, first: Path, is_run: bool) -> Checkpoint:
    try:
        checkpoint = read_checkpoint(path, options)
    except EdgePulseError as error:
        if is_run or options.activation or "which activation" not in str(error):
            raise
        # Unless it is run, any activation gives the same figures.
        return read_checkpoint(path, replace(options, activation="elu"))
    files = dict(checkpoint.files)
    if options.files and path.name in files and not path.is_dir():
        files[first.name] = files.pop(path.name)  # each stands in for the one before
    return replace(checkpoint, files=files)
