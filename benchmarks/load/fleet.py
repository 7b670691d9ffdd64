"""Takes one fleet through first boots, a stream of releases, bare messages and a rotation."""

import multiprocessing
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import psutil
from typing_extensions import Self

from benchmarks.load.devices import Record, Swarm
from benchmarks.load.publisher import MeteredPublisher, Meters
from benchmarks.rig import CheckFailed, last_reports, require, wait_for
from edge_pulse.catalogue.reports import LastReport
from edge_pulse.catalogue.schema import REPORTS
from edge_pulse.keys.rotation import rotate_keys
from edge_pulse_sims.brokers import LocalBroker
from edge_pulse_sims.sites import new_site

_REPLY_TIMEOUT_S = 600
# Seldom, since asking costs CPU that is measured.
_wait_for = partial(wait_for, poll_s=0.1, timeout_s=_REPLY_TIMEOUT_S)


@dataclass(frozen=True)
class Shape:
    devices: int
    appliers: int
    releases: int
    bare_messages: int
    processes: int = 2  # for each of the two kinds of device
    period_s: float = 1.0
    stall_s: float = 0.0  # for which the devices stop after the first release of the stream


@dataclass
class Phase:
    started_at: float
    lasted_s: float = 0.0
    cpu_s: dict[str, float] = field(default_factory=dict)  # by party
    meters: Meters = field(default_factory=Meters)


@dataclass
class Outcome:
    shape: Shape
    phases: dict[str, Phase] = field(default_factory=dict)
    snapshot_bytes: int = 0
    patch_bytes: list[int] = field(default_factory=list)
    published_at: dict[int, float] = field(default_factory=dict)  # by version
    bare_bytes: int = 0
    bare_published_at: list[float] = field(default_factory=list)
    records: list[Record] = field(default_factory=list)
    memory_bytes: dict[str, int] = field(default_factory=dict)  # resident, after the stream
    reports_bytes: int = 0


def measure(shape: Shape, releases: Path, rotates: bool) -> Outcome:
    with ExitStack() as stack:
        run = _Run(shape, releases, stack)
        run.boot()
        run.stream()
        run.send_bare_messages()
        if rotates:
            run.rotate()
        run.outcome.records = [record for part in run.ask_swarms("records") for record in part]
        return run.outcome


class _Run:
    def __init__(self, shape: Shape, releases: Path, stack: ExitStack) -> None:
        self._shape, self.outcome = shape, Outcome(shape)
        site = stack.enter_context(new_site(shape.devices, "robot-{:04d}", encrypt=True))
        self._fleet, folders = site.fleet, site.devices

        others = psutil.Process().children()
        broker = stack.enter_context(LocalBroker("mosquitto"))
        children = [child for child in psutil.Process().children() if child not in others]
        self._publisher = stack.enter_context(
            Remote(MeteredPublisher, self._fleet, "127.0.0.1", broker.port, releases)
        )
        self._parties = {"broker": children, "publisher": [self._publisher.process]}
        self._swarms: list[Remote] = []
        kinds = {"appliers": folders[: shape.appliers], "verifiers": folders[shape.appliers :]}
        for kind, group in kinds.items():
            parts = filter(None, (group[i :: shape.processes] for i in range(shape.processes)))
            swarms = [
                stack.enter_context(Remote(Swarm, part, broker.url, kind == "appliers"))
                for part in parts
            ]
            self._swarms += swarms
            self._parties[kind] = [swarm.process for swarm in swarms]
        require(sum(self.ask_swarms("count")) == shape.devices, "not every device connected")

    def boot(self) -> None:
        self.outcome.snapshot_bytes = self._publisher.call("publish", 0)[1].patch_bytes
        while not self._publisher.call("take_meters").sent["Head"]:
            time.sleep(0.05)  # what it sent until then reached nobody
        with self._phase("boot"):
            self.ask_swarms("boot")
            self._wait_until_held(epoch=1, version=1)
            self._wait_until_reported(lambda _: True)
            self._wait_until_quiet()

    def stream(self) -> None:
        outcome = self.outcome
        with self._phase("stream"):
            for index in self._beats(self._shape.releases):
                started_at, receipt = self._publisher.call("publish", 1 + index)
                outcome.published_at[receipt.version] = started_at
                outcome.patch_bytes.append(receipt.patch_bytes)
                if index == 0 and self._shape.stall_s:
                    self._wait_until_held(epoch=1, version=receipt.version)
                    self.ask_swarms("stall", self._shape.stall_s)
            self._wait_until_held(epoch=1, version=max(outcome.published_at))
        for party in ("broker", "publisher"):
            outcome.memory_bytes[party] = sum(p.memory_info().rss for p in self._parties[party])
        outcome.reports_bytes = (self._fleet / REPORTS.file).stat().st_size

    def send_bare_messages(self) -> None:
        outcome, meters = self.outcome, self.outcome.phases["stream"].meters
        outcome.bare_bytes = meters.sent_bytes["Chunk"] // meters.sent["Chunk"]
        # Their last reports first, or they would slow the bare messages down.
        self._wait_until_reported(lambda report: report.held_version == max(outcome.published_at))
        with self._phase("bare"):
            for index in self._beats(self._shape.bare_messages):
                sent_at = self._publisher.call("publish_bare", index, outcome.bare_bytes)
                outcome.bare_published_at.append(sent_at)

    def rotate(self) -> None:
        with self._phase("rotation"):
            rotate_keys(self._fleet)
            self._wait_until_held(epoch=2, version=max(self.outcome.published_at))
            self._wait_until_reported(lambda report: report.epoch == 2)
            self._wait_until_quiet()

    def ask_swarms(self, method: str, *args: object) -> list:
        for swarm in self._swarms:
            swarm.ask(method, *args)
        return [swarm.reply() for swarm in self._swarms]

    def _beats(self, count: int) -> Iterator[int]:
        """By the clock, however late the fleet is, or a backlog could not show."""
        started_at = time.monotonic()
        for index in range(count):
            yield index
            time.sleep(max(started_at + (index + 1) * self._shape.period_s - time.monotonic(), 0))

    @contextmanager
    def _phase(self, name: str) -> Iterator[None]:
        self._publisher.call("take_meters")
        phase, before = Phase(time.monotonic()), self._cpu_s()
        yield
        phase.lasted_s = time.monotonic() - phase.started_at
        phase.cpu_s = {party: spent_s - before[party] for party, spent_s in self._cpu_s().items()}
        phase.meters = self._publisher.call("take_meters")
        self.outcome.phases[name] = phase

    def _cpu_s(self) -> dict[str, float]:
        return {party: sum(map(_used_cpu_s, group)) for party, group in self._parties.items()}

    def _wait_until_held(self, epoch: int, version: int) -> None:
        what = f"every device to hold version {version} of epoch {epoch}"
        _wait_for(lambda: not any(self.ask_swarms("count_behind", (epoch, version))), what)

    def _wait_until_reported(self, condition: Callable[[LastReport], bool]) -> None:
        what, devices = "every device's report", self._shape.devices
        _wait_for(lambda: sum(map(condition, last_reports(self._fleet))) == devices, what)

    def _wait_until_quiet(self) -> None:
        """Replies that are still queued belong to this phase's bytes."""
        what = "the publisher to send its last replies"
        _wait_for(lambda: self._publisher.call("quiet_for_s") > self._shape.period_s, what)


class Remote:
    """Keeps `make(*args)` in a process of its own, which ends when its parent does.

    The object has `close()`, and `work_until_readable(pipe)` for idle time.
    """

    def __init__(self, make: Callable[..., Any], *args: object) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, far_end = context.Pipe()
        self._child = context.Process(target=_serve, args=(far_end, make, args), daemon=True)
        self._child.start()
        far_end.close()
        self.process = psutil.Process(self._child.pid)

    def ask(self, method: str, *args: object) -> None:
        with suppress(ConnectionError):  # `reply` tells why
            self._pipe.send((method, args))

    def reply(self) -> Any:
        require(self._pipe.poll(_REPLY_TIMEOUT_S), "a process of the benchmark does not answer")
        try:
            answer = self._pipe.recv()
        except (EOFError, ConnectionError) as error:
            raise CheckFailed("a process of the benchmark has ended; see above") from error
        if isinstance(answer, CheckFailed):
            raise answer
        return answer

    def call(self, method: str, *args: object) -> Any:
        self.ask(method, *args)
        return self.reply()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._pipe.close()
        self._child.join(15)
        self._child.kill()


def _used_cpu_s(process: psutil.Process) -> float:
    times = process.cpu_times()
    return times.user + times.system


def _serve(pipe: Connection, make: Callable[..., Any], args: tuple[object, ...]) -> None:
    with suppress(EOFError, ConnectionError, KeyboardInterrupt):
        try:
            with closing(make(*args)) as held:
                while True:
                    held.work_until_readable(pipe)
                    method, arguments = pipe.recv()
                    pipe.send(getattr(held, method)(*arguments))
        except CheckFailed as failure:
            pipe.send(failure)
