"""Receives what a channel's devices upload, in the background."""

import threading
import time
from collections import OrderedDict, deque
from dataclasses import dataclass, field
from random import SystemRandom

from typing_extensions import Self

from edge_pulse.keys.folders import Folder, load_publisher, path_of, trust_stamp
from edge_pulse.mqtt.broker import Brokers, endpoints_of
from edge_pulse.mqtt.connection import Connection
from edge_pulse.names import DEFAULT_CHANNEL, checked_name
from edge_pulse.protocol.messages import Package
from edge_pulse.protocol.publisher.gatherer import Gatherer
from edge_pulse.trust.credentials import Certificate, PublisherIdentity
from edge_pulse.worker import Worker

MAX_WAITING = 1024
MAX_WAITING_BYTES = 256 * 2**20
_POLL_S = 0.25


@dataclass(frozen=True)
class Upload:
    """Signed by `device`, which says that it came from the release with this version."""

    device: str
    version: int
    data: bytes = field(repr=False)


class Uploads:
    """Fetches each upload once. Open one for a channel; it needs no lease.

    An upload from before `oldest_version` is declined without being fetched. That may be raised
    at any time, and `declined` counts them. While many uploads wait to be taken, devices keep
    theirs.
    """

    def __init__(self, fleet: Folder, broker: Brokers, channel: str = DEFAULT_CHANNEL) -> None:
        self.oldest_version = self.declined = 0
        self._folder, self._channel = path_of(fleet), checked_name("channel", channel)
        self._changed = threading.Condition()
        self._waiting: deque[Upload] = deque()
        self._waiting_bytes = 0
        self._finished: OrderedDict[tuple[str, bytes], None] = OrderedDict()
        self._stamp, identity = trust_stamp(self._folder), load_publisher(self._folder)
        self._gatherer = self._new_gatherer(identity)
        self._connection = Connection(endpoints_of(broker), f"ep-{identity.fleet.id}-uploads")
        self._worker = Worker("edge-pulse uploads", self._turn)
        self._worker.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def get(self, timeout: float | None = None) -> Upload | None:
        """Return the next upload, or None after `timeout` seconds or once closed."""
        limit_s = None if timeout is None else min(timeout, threading.TIMEOUT_MAX)
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or self._worker.stopping.is_set(), limit_s)
            if not self._waiting:
                return None
            self._waiting_bytes -= len(self._waiting[0].data)
            return self._waiting.popleft()

    def close(self) -> None:
        self._worker.stop(self._connection.wake)
        self._connection.close()
        with self._changed:
            self._changed.notify_all()

    def _new_gatherer(self, identity: PublisherIdentity) -> Gatherer:
        return Gatherer(
            identity,
            self._channel,
            SystemRandom(),
            finished=self._finished,
            is_wanted=lambda version: version >= self.oldest_version,
            has_room=lambda _: (
                len(self._waiting) < MAX_WAITING and self._waiting_bytes < MAX_WAITING_BYTES
            ),
            hand_over=self._hand_over,
            on_declined=self._count_declined,
        )

    def _count_declined(self) -> None:
        self.declined += 1

    def _hand_over(self, device: Certificate, package: Package) -> None:
        if trust_stamp(self._folder) != self._stamp:
            self._finished.pop((device.name, package.id), None)  # it may just have been revoked
            return
        with self._changed:
            self._waiting.append(Upload(device.name, package.version, package.data))
            self._waiting_bytes += len(package.data)
            self._changed.notify()

    def _turn(self) -> None:
        connection = self._connection
        due_in_s = self._gatherer.deadline - time.monotonic() if connection.room else _POLL_S
        connection.deliver(self._gatherer, min(due_in_s, _POLL_S))
        if (stamp := trust_stamp(self._folder)) != self._stamp:
            self._gatherer, self._stamp = self._new_gatherer(load_publisher(self._folder)), stamp
            connection.introduce_again()
        connection.perform(self._gatherer.poll(time.monotonic(), connection.room))
