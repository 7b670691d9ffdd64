"""Joins a Subscriber to a control loop or another runtime, and reports on both."""

import dataclasses
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Protocol

from edge_pulse import Release, Subscriber
from edge_pulse.events import emit
from edge_pulse_device.event_log import counted
from edge_pulse_device.kill_record import Kill, KillRecord
from edge_pulse_device.probation import Probation
from edge_pulse_device.probation_record import RecordFile


class Runner(Protocol):
    """What puts releases to use: a Driver or a Handover."""

    take_activates: bool  # for the Subscriber
    did_robot_crash: bool  # its own code ended the run before, so no release is to blame

    @property
    def active_version(self) -> int | None: ...

    def prepare(self, release: Release) -> object:
        """The Subscriber's `prepare`, which sees a release only once it is stored."""

    def guard(self) -> AbstractContextManager[None]:
        """Entered before the Subscriber opens, and left before it closes."""

    def run(self, subscriber: Subscriber, probation: Probation, kill: Kill | None) -> None:
        """`kill` is what ended earlier runs, if it counts against a release."""


def run_agent(
    runner: Runner,
    subscribe: Callable[..., Subscriber],
    stats_every_s: float,
    probation_s: float,
    record_path: Path,
) -> None:
    """Run until a stop or the last episode. A robot is always held and closed."""
    subscriber, failure = None, None
    try:
        # The robot is left first, since closing the connection can take seconds.
        with ExitStack() as after_robot, runner.guard():
            kills = KillRecord(record_path.with_suffix(".run"), runner.did_robot_crash)
            after_robot.callback(kills.close)
            prepare = partial(_prepare, runner, kills)
            subscriber = after_robot.enter_context(
                subscribe(prepare=prepare, take_activates=runner.take_activates)
            )
            emit("started", f"started as {subscriber.name}", device=subscriber.name)
            report_stats = partial(_report, "stats", subscriber, runner)
            after_robot.enter_context(_every(stats_every_s, report_stats))
            records = after_robot.enter_context(closing(RecordFile(record_path)))
            with closing(Probation(subscriber, probation_s, records)) as probation:
                runner.run(subscriber, probation, kills.kill)
    except Exception as error:
        failure = str(error)
        raise
    finally:
        if subscriber is not None:
            _report("stopped", subscriber, runner, error=failure)


def _prepare(runner: Runner, kills: KillRecord, release: Release) -> object:
    before = kills.loading(release.version)
    try:
        return runner.prepare(release)
    except BaseException:
        kills.loading(before)
        raise


def _report(event: str, subscriber: Subscriber, runner: Runner, **more: object) -> None:
    release, stats = subscriber.current, subscriber.stats
    emit(
        event,
        f"{event}: {'no release' if release is None else f'version {release.version}'}, "
        f"{'connected' if stats.connected else 'offline'}, "
        f"{stats.bytes_received:,} bytes received, {counted(stats.patches, 'patch', 'es')}, "
        f"{counted(stats.snapshots, 'snapshot')}, "
        f"{stats.dropped} dropped, {stats.rejected} rejected"
        f"{', stale' if stats.stale else ''}",
        version=None if release is None else release.version,
        digest=None if release is None else release.digest,
        active_version=runner.active_version,
        **dataclasses.asdict(stats),
        **more,
    )


@contextmanager
def _every(period_s: float, call: Callable[[], None]) -> Iterator[None]:
    finished = threading.Event()

    def repeat() -> None:
        while not finished.wait(period_s):
            call()

    thread = threading.Thread(target=repeat, name="edge-pulse-stats", daemon=True)
    thread.start()
    try:
        yield
    finally:
        finished.set()
        thread.join()
