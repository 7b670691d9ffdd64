"""Many devices in one thread. Each has its own identity, MQTT session and state machines."""

import gc
import heapq
import select
import selectors
import time
from collections import Counter
from dataclasses import dataclass, field
from math import inf
from multiprocessing.connection import Connection
from pathlib import Path
from random import Random

from msgspec.structs import replace

from benchmarks.rig import require
from edge_pulse.codec import DEFAULT_MAX_BYTES
from edge_pulse.disk import FolderDisk, make_folder
from edge_pulse.keys.folders import load_device
from edge_pulse.mqtt.broker import Endpoint, endpoint_of
from edge_pulse.mqtt.session import Session
from edge_pulse.protocol.actions import Notice, Reconnect, Subscribe
from edge_pulse.protocol.messages import Head
from edge_pulse.protocol.reports import ReportBody, tag_of
from edge_pulse.subscribing.core import SubscriberCore

BARE_TOPIC = "bare"
_KEEPALIVE_CHECK_S = 5.0


class _NoDisk:
    def names(self) -> list[str]:
        return []

    def read(self, name: str) -> bytes:
        raise FileNotFoundError(name)

    def _discard(self, *_: object) -> None:
        pass

    append = truncate = rename = remove = sync = sync_names = _discard


class _Applier(SubscriberCore):
    @property
    def held(self) -> Head | None:
        return self.store.held_head


class _Verifier(SubscriberCore):
    """Does all that a device does, except to decode and store what it has verified."""

    held: Head | None = None

    def install(self, now: float) -> bool:
        self.save(now)
        if download := self.receiver.ready(now):
            self.receiver.stored(now, download)
            self.held = download.target.head
        return download is not None

    def _report_body(self) -> ReportBody:
        body = super()._report_body()
        if self.held is None:
            return body
        version, tag = self.held.version, tag_of(self.held.digest)
        return replace(
            body, held_version=version, held_tag=tag, active_version=version, active_tag=tag
        )


@dataclass
class Record:
    """What happened to one device. Times are of the monotonic clock, which processes share."""

    applies: bool
    arrivals: list[tuple[Head, float]] = field(default_factory=list)
    bare_arrivals: dict[int, float] = field(default_factory=dict)
    notices: Counter[str] = field(default_factory=Counter)
    reconnections: int = 0


class _Device:
    def __init__(self, folder: Path, endpoint: Endpoint, applies: bool, channel: str) -> None:
        self.record, self._rng = Record(applies), Random()
        if applies:
            make_folder(folder / "releases")
        self._core = (_Applier if applies else _Verifier)(
            load_device(folder),
            channel,
            FolderDisk(folder / "releases") if applies else _NoDisk(),
            self._rng,
            prepare=None,
            max_bytes=DEFAULT_MAX_BYTES,
            max_bytes_per_s=None,
        )
        self._endpoint, self._name = endpoint, folder.name
        self.due_at, self.descriptor = inf, -1
        self.must_reconnect = self._is_booted = False

    def connect(self) -> None:
        self.session = Session(
            self._endpoint,
            self._name,
            use_mqtt5=self.record.applies,  # paho parses 3.1.1 faster, and cores are shared
            is_probe=False,
            will=self._core.reporter.will(),
            on_message=self._receive,
            on_acknowledged=lambda: None,
        )
        self.session.connect()
        self._require_session()
        self.descriptor, self._input = self.session.client.socket().fileno(), select.poll()
        self._input.register(self.descriptor, select.POLLIN)
        while self.session.accepted_at is None:
            self._input.poll(1000)
            self._read()
            self._require_session()
        self.session.perform(Subscribe((BARE_TOPIC,)))

    def reconnect(self) -> None:
        """As a device does that has fallen behind its stream, or has been thrown out."""
        self.session.close()
        self._core.disconnected()
        self.must_reconnect = False
        self.record.reconnections += 1
        self.connect()
        if self._is_booted:
            self.boot()

    def boot(self) -> None:
        self._is_booted = True
        self._core.connected(time.monotonic())

    def turn(self) -> float:
        """Return when the next turn is due, if nothing arrives before."""
        core = self._core
        self._read()
        while core.install(time.monotonic()):
            if held := core.held:
                self.record.arrivals.append((held, time.monotonic()))
                # An episode for each release, so that reports are as full as they get in training.
                core.telemetry.add_episode(tag_of(held.digest), False, self._rng.random(), False, 0)
        for action in core.poll(time.monotonic()):
            if isinstance(action, Notice):
                self.record.notices[action.event] += 1
            elif isinstance(action, Reconnect):
                self.must_reconnect = True
            elif not self.session.problem:
                self.session.perform(action)
        self.must_reconnect |= bool(self.session.problem)
        if self.must_reconnect:
            return 0.0
        self.session.subscriptions.flush()  # its next turn may be too late for that
        return 0.0 if self.session.client.want_write() else core.deadline

    def _read(self) -> None:
        """All that has come, or a device would ask again for what waits for its turn."""
        while not self.session.problem and self._input.poll(0):
            self.session.work(is_readable=True)
        self.session.work(is_readable=False)

    def _require_session(self) -> None:
        require(not self.session.problem, f"a device cannot connect: {self.session.problem}")

    def _receive(self, topic: str, payload: bytes) -> None:
        if topic == BARE_TOPIC:
            self.record.bare_arrivals[int.from_bytes(payload[:4], "big")] = time.monotonic()
        else:
            self._core.receive(time.monotonic(), topic, payload)


class Swarm:
    """Its devices are connected to the broker, and silent until `boot`."""

    def __init__(
        self, folders: list[Path], url: str, applies: bool, channel: str = "default"
    ) -> None:
        self._devices = [_Device(folder, endpoint_of(url), applies, channel) for folder in folders]
        self._selector, self._stall_s = selectors.DefaultSelector(), 0.0
        self._timers: list[tuple[float, int]] = []
        for index, device in enumerate(self._devices):
            device.connect()
            self._selector.register(device.descriptor, selectors.EVENT_READ, index)
            self._turn(index)
        gc.freeze()  # a real device does not pause to collect the garbage of hundreds

    def count(self) -> int:
        return len(self._devices)

    def boot(self) -> None:
        for index, device in enumerate(self._devices):
            device.boot()
            self._turn(index)

    def stall(self, seconds: float) -> None:
        """Stop all work, as on a machine that is too slow, once the caller has been answered."""
        self._stall_s = seconds

    def count_behind(self, order: tuple[int, int]) -> int:
        arrivals = (device.record.arrivals for device in self._devices)
        return sum(not each or each[-1][0].order < order for each in arrivals)

    def records(self) -> list[Record]:
        return [device.record for device in self._devices]

    def work_until_readable(self, pipe: Connection) -> None:
        time.sleep(self._stall_s)
        self._stall_s = 0.0
        self._selector.register(pipe, selectors.EVENT_READ)
        is_asked = False
        while not is_asked:
            wait_s = self._timers[0][0] - time.monotonic() if self._timers else None
            for key, _ in self._selector.select(wait_s):
                if key.fileobj is pipe:
                    is_asked = True
                else:
                    self._turn(key.data)
            now = time.monotonic()
            while self._timers and self._timers[0][0] <= now:
                due_at, index = heapq.heappop(self._timers)
                if due_at == self._devices[index].due_at:
                    self._devices[index].due_at = inf
                    self._turn(index)
        self._selector.unregister(pipe)

    def close(self) -> None:
        for device in self._devices:
            device.session.close()

    def _turn(self, index: int) -> None:
        device = self._devices[index]
        due_at, now = device.turn(), time.monotonic()
        if device.must_reconnect:
            self._selector.unregister(device.descriptor)
            device.reconnect()
            self._selector.register(device.descriptor, selectors.EVENT_READ, index)
        due_at = min(max(due_at, now), now + _KEEPALIVE_CHECK_S)
        if due_at < device.due_at:
            device.due_at = due_at
            heapq.heappush(self._timers, (due_at, index))
