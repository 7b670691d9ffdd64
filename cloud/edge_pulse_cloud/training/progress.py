"""Shows a run's progress: as a bar on a terminal, else as plain lines or JSON lines."""

import json
import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TextIO

from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

from edge_pulse import Receipt
from edge_pulse.events import printable


@dataclass(frozen=True)
class FleetFigures:
    """`robots`, `staleness` and `reward_per_step` are the last update's. The rest are totals."""

    waiting_seconds: float
    learning_seconds: float
    uploaded_bytes: int
    robots: int
    staleness: float | None
    reward_per_step: float | None
    dropped: dict[str, int]
    malformed: dict[str, int]


@dataclass(frozen=True)
class Update:
    """One published release."""

    receipt: Receipt
    step: int
    recent_return: float | None
    steps_per_second: float
    action_error: float | None
    fleet: FleetFigures | None = None


Report = Callable[[Update], None]


@contextmanager
def show_progress(total_steps: int, json_lines: bool, is_remote: bool) -> Iterator[Report]:
    out, noun = sys.stdout, "submission" if is_remote else "version"
    if json_lines:
        with redirect_stdout(sys.stderr):  # A task's own prints must not land among the objects.
            yield lambda update: _print_json(out, "update", update)
    elif out.isatty():
        with _bar(total_steps, noun) as report:
            yield report
    else:
        yield lambda u: print(f"step {u.step:,}/{total_steps:,}  {_summary(u, noun)}", flush=True)


def show_end(last: Update, total_steps: int, checkpoint: Path, json_lines: bool) -> None:
    stopped = last.step < total_steps
    if json_lines:
        _print_json(sys.stdout, "done", last, stopped=stopped, checkpoint=str(checkpoint))
        return
    print(
        f"{'Stopped' if stopped else 'Finished'} at step {last.step:,}, "
        f"version {last.receipt.version}. Checkpoint: {printable(str(checkpoint))}\n"
        "Add --resume to train further. Run `edge-pulse serve` so that devices can still catch up."
    )


def _print_json(out: TextIO, event: str, update: Update, **more: object) -> None:
    fields = {
        "event": event,
        "version": update.receipt.version,
        "digest": update.receipt.digest,
        "step": update.step,
        "return": update.recent_return,
        "patch_bytes": update.receipt.patch_bytes,
        "action_error": update.action_error,
        "steps_per_second": round(update.steps_per_second, 1),
    }
    fields |= asdict(update.fleet) if update.fleet else {}
    print(json.dumps(fields | more), file=out, flush=True)


def _summary(update: Update, noun: str) -> str:
    mean = "-" if update.recent_return is None else f"{update.recent_return:,.0f}"
    error = "" if update.action_error is None else f"action error {update.action_error:.2g}  "
    return (
        f"{noun} {update.receipt.version}  return {mean}  {error}"
        f"{update.receipt.patch_bytes / 1000:,.1f} kB  {update.steps_per_second:,.0f} steps/s"
        f"{_fleet_summary(update.fleet) if update.fleet else ''}"
    )


def _fleet_summary(fleet: FleetFigures) -> str:
    if fleet.staleness is None:
        return ""
    return (
        f"  reward {fleet.reward_per_step:.3g}/step  {fleet.robots} robots  "
        f"staleness {fleet.staleness:.1f}  {sum(fleet.dropped.values())} dropped  "
        f"{fleet.uploaded_bytes / 1e6:,.1f} MB up  waited {fleet.waiting_seconds:,.0f} s, "
        f"learnt {fleet.learning_seconds:,.0f} s"
    )


@contextmanager
def _bar(total_steps: int, noun: str) -> Iterator[Report]:
    handlers = [
        handler
        for handler in logging.getLogger().handlers
        if isinstance(handler, logging.StreamHandler) and handler.stream is sys.stderr
    ]
    stderr = sys.stderr
    with Progress(
        TextColumn("{task.percentage:3.0f}%"),
        BarColumn(bar_width=None),
        TimeRemainingColumn(),
        TextColumn("{task.description}"),
        redirect_stderr=stderr.isatty(),
        refresh_per_second=2,
    ) as progress:
        task = progress.add_task("", total=total_steps)
        # rich has replaced sys.stderr with a stream that prints above the bar.
        for handler in handlers:
            handler.setStream(sys.stderr)
        try:
            yield lambda u: progress.update(task, completed=u.step, description=_summary(u, noun))
        finally:
            for handler in handlers:
                handler.setStream(stderr)
