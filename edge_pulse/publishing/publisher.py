"""Publishes releases: stores each in the fleet's catalogue, and sends it in the background."""

import atexit
import logging
import os
import threading
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from edge_pulse.bundle.gates import GATES_FILE, Gates
from edge_pulse.bundle.precision import Precision
from edge_pulse.bundle.release import Release, pack, unpack
from edge_pulse.catalogue.audit import operator
from edge_pulse.catalogue.cache import ContentCache
from edge_pulse.catalogue.database import Database
from edge_pulse.catalogue.releases import Catalogue, History
from edge_pulse.codec import DEFAULT_MAX_BYTES, TensorSet
from edge_pulse.codec.gpu import Mirror
from edge_pulse.codec.threads import Background, usable_threads
from edge_pulse.disk import FileLock, make_folder
from edge_pulse.errors import EdgePulseError, StoreError
from edge_pulse.events import emit
from edge_pulse.keys.folders import Folder, load_publisher, path_of
from edge_pulse.limits import require_positive
from edge_pulse.mqtt.broker import Brokers, endpoints_of
from edge_pulse.names import DEFAULT_CHANNEL, checked_name, escaped
from edge_pulse.protocol.messages import LEAST_CHUNK_BYTES, MAX_CHUNK_BYTES
from edge_pulse.protocol.publisher.sender import CHUNK_BYTES
from edge_pulse.publishing.service import POLL_S, Service
from edge_pulse.worker import Worker

LINGER_S = 10.0


@dataclass(frozen=True)
class Receipt:
    version: int
    digest: str
    patch_bytes: int


class Publisher:
    """Publishes to one channel of a fleet, and answers its devices for as long as it is open.

    `precision` is "exact", or "bf16" or "fp16" to round a copy of the weights. `keep_exact` and
    `allow_infinite` take tensor names or shell patterns. A device that is further behind than
    `history` releases, or `history_bytes` of them, gets a snapshot. `keep_gpu_copy` spends GPU
    memory on one copy of the published CUDA tensors, so that only their changes cross to the host.
    """

    def __init__(
        self,
        fleet: Folder,
        broker: Brokers,
        channel: str = DEFAULT_CHANNEL,
        *,
        precision: str = "exact",
        keep_exact: Iterable[str] = (),
        allow_infinite: Iterable[str] = (),
        history: int = History.releases,
        history_bytes: int = History.max_bytes,
        max_release_bytes: int = DEFAULT_MAX_BYTES,
        chunk_bytes: int = CHUNK_BYTES,
        keep_gpu_copy: bool = True,
    ) -> None:
        if chunk_bytes not in range(LEAST_CHUNK_BYTES, MAX_CHUNK_BYTES + 1):
            raise EdgePulseError(
                f"chunk_bytes is {chunk_bytes!r}; use {LEAST_CHUNK_BYTES} to {MAX_CHUNK_BYTES}"
            )
        require_positive(
            history=history, history_bytes=history_bytes, max_release_bytes=max_release_bytes
        )
        self._precision = Precision(precision, keep_exact, allow_infinite)
        self._mirror = Mirror(keep_gpu_copy)
        self._max_release_bytes, self._chunk_bytes = max_release_bytes, int(chunk_bytes)
        self._channel, self._endpoints = checked_name("channel", channel), endpoints_of(broker)
        self._addresses = ",".join(endpoint.name for endpoint in self._endpoints)
        self._folder = folder = path_of(fleet)
        load_publisher(folder)  # fail now, not when the lease comes free
        self._lock = threading.RLock()
        self._is_closed = self._is_in_use = self._close_wanted = False
        self._pid = os.getpid()
        self._service: Service | None = None
        self._flush_wanted, self._flushed = False, threading.Event()

        with ExitStack() as resources:
            kept, contents = History(int(history), int(history_bytes)), ContentCache()

            def catalogue() -> Catalogue:
                database = Database.open(folder)
                resources.callback(database.close)
                return Catalogue(database, self._channel, kept, contents, time.time, operator())

            # One each, so that a long publish does not stop the sending.
            self._catalogue, self._sent_catalogue = catalogue(), catalogue()
            self._lease = _lease_of(folder, self._channel)
            resources.callback(self._lease.close)
            self._take_lease()
            self._resources = resources.pop_all()
        self._worker = Worker("edge-pulse publisher", self._turn)
        self._worker.start()
        atexit.register(self.close)  # or a script's last release would stay on its disk
        if self._service is None:
            self._report_standby()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def publish(
        self,
        weights: Mapping[str, Any],
        *,
        files: Mapping[str, bytes] | None = None,
        metadata: Mapping[str, Any] | None = None,
        gates: Gates | None = None,
    ) -> Receipt:
        """Copy and store one release. It is on disk when this returns, and is sent afterwards."""
        if gates is not None:
            if not isinstance(gates, Gates) or GATES_FILE in (files or {}):
                raise EdgePulseError(f"gates must be a Gates, and files then has no {GATES_FILE}")
            files = {**(files or {}), GATES_FILE: gates.to_json()}
        prepared = self._precision.prepare_marked(weights, self._mirror)
        packed = pack(prepared, files or {}, metadata or {})
        size = sum(array.nbytes for array in packed.values())
        if size > self._max_release_bytes:
            raise EdgePulseError(
                f"the release takes {size} bytes and the limit is {self._max_release_bytes}; "
                "raise max_release_bytes here and on the devices"
            )
        with self._in_use():
            entry = self._catalogue.add(lambda previous: _hashed_copy(packed, previous))
        self._wake()
        return Receipt(entry.version, entry.digest.hex(), entry.patch_bytes)

    @property
    def latest(self) -> Release | None:
        """The channel's newest release, as devices will hold it."""
        with self._in_use():
            newest = self._catalogue.newest_content()
        return unpack(newest[0].version, TensorSet.copy_of(newest[1])) if newest else None

    def close(self) -> None:
        """Stop, after at most ten seconds for the newest release to be handed over."""
        with self._lock:
            self._close_wanted = True
            # In use despite the lock means a signal handler; the interrupted call will close.
            if self._is_closed or self._is_in_use or os.getpid() != self._pid:
                return
            self._is_closed = True
        atexit.unregister(self.close)
        self._mirror.close()
        try:
            self._linger()
        finally:
            self._worker.stop(self._wake)
            if self._service:
                self._service.close()
            self._resources.close()

    @contextmanager
    def _in_use(self) -> Iterator[None]:
        if os.getpid() != self._pid:
            raise EdgePulseError(
                "this Publisher was opened before a fork; open one in this process"
            )
        with self._lock:
            if self._is_closed or self._is_in_use:
                raise EdgePulseError(
                    "this Publisher is closed; open a new one"
                    if self._is_closed
                    else "this Publisher was interrupted in mid-call; set a flag in signal handlers"
                )
            self._is_in_use = True
            try:
                yield
            finally:
                self._is_in_use = False
        if self._close_wanted:
            self.close()

    def _report_standby(self) -> None:
        pid, _, broker = self._lease.holder.partition(" ")
        message = f"process {pid} sends channel {self._channel!r}, including what is published here"
        if not broker or set(broker.split(",")) & set(self._addresses.split(",")):
            emit("standby", message)
        else:
            remedy = f"but through {broker}; stop it if {self._addresses} is the right broker"
            emit("standby", f"{message}, {remedy}", logging.WARNING)

    def _linger(self) -> None:
        if self._service is None:
            return
        connection = self._service.connection
        self._flush_wanted = True
        connection.wake()
        give_up_at = time.monotonic() + LINGER_S
        while not self._flushed.wait(0.02):
            if connection.problem or time.monotonic() > give_up_at:
                with suppress(StoreError):
                    if newest := self._catalogue.newest():
                        message = (
                            f"version {newest.version} is stored but may not have been sent; "
                            "devices will get it from `edge-pulse serve` or any Publisher"
                        )
                        emit("unsent", message, logging.WARNING, version=newest.version)
                return

    def _wake(self) -> None:
        if self._service:
            self._service.connection.wake()

    def _take_lease(self) -> None:
        if self._lease.acquire(holder=f"{self._pid} {self._addresses}"):
            self._service = Service(
                self._folder, self._sent_catalogue, self._endpoints, self._chunk_bytes
            )

    def _turn(self) -> None:
        if self._service is None:
            if not self._worker.stopping.wait(POLL_S):
                self._take_lease()
            return
        self._service.turn()
        if self._flush_wanted and self._service.finish():
            self._flushed.set()


def _hashed_copy(tensors: Mapping[str, object], previous: TensorSet) -> TensorSet:
    content = TensorSet.copy_of(tensors, like=previous)
    with Background(usable_threads()) as background:
        content.start_hashing(background)
        background.finish()
    return content


def _lease_of(folder: Path, channel: str) -> FileLock:
    try:
        make_folder(folder / "leases")
        return FileLock(folder / "leases" / escaped(channel))
    except OSError as error:
        raise StoreError(
            f"cannot write in {folder} ({error.strerror}); it must be writable by this user"
        ) from error
