"""Publishes releases: stores each in the fleet's catalogue, and sends it in the background."""

import atexit
import logging
import math
import os
import sys
import threading
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from numbers import Real
from pathlib import Path
from random import SystemRandom
from typing import Any

from typing_extensions import Self

from edge_pulse.bundle.file_checks import check_files
from edge_pulse.bundle.gates import GATES_FILE, Gates
from edge_pulse.bundle.precision import Precision
from edge_pulse.bundle.release import ACTION_ERROR, Release, pack, recorded_error, unpack
from edge_pulse.catalogue.provenance import Provenance, guessed, provenance_of
from edge_pulse.codec import DEFAULT_MAX_BYTES, TensorSet
from edge_pulse.codec.gpu import Mirror
from edge_pulse.codec.tensors import MAX_TENSORS
from edge_pulse.codec.trees import named_tensors
from edge_pulse.errors import EdgePulseError, out_of_memory
from edge_pulse.events import emit
from edge_pulse.keys.folders import Folder, path_of
from edge_pulse.keys.trainers import is_trainer_folder
from edge_pulse.limits import require_positive
from edge_pulse.mqtt.broker import Brokers, endpoints_of
from edge_pulse.mqtt.connection import Connection
from edge_pulse.names import DEFAULT_CHANNEL, checked_name, some_names
from edge_pulse.protocol.actions import Action, Notice
from edge_pulse.protocol.messages import CHUNK_BYTES, LEAST_CHUNK_BYTES, MAX_CHUNK_BYTES
from edge_pulse.protocol.publisher.roll_call import Delivery
from edge_pulse.protocol.publisher.sender import NO_ECHO
from edge_pulse.protocol.submissions import Until
from edge_pulse.publishing.base_core import POLL_S, WAIT_S
from edge_pulse.publishing.core import PublisherCore
from edge_pulse.publishing.lease import Holder
from edge_pulse.publishing.trainer_core import TrainerCore
from edge_pulse.worker import Worker

_LOOK_S = 0.02


@dataclass(frozen=True)
class Receipt:
    """From a trainer's folder, `version` counts that folder's submissions; see `version_of`."""

    version: int
    digest: str
    patch_bytes: int


class Publisher:
    """Publishes to one channel of a fleet, and answers its devices for as long as it is open.

    `precision` is "exact", or "bf16" or "fp16" to round a copy of the weights. `keep_exact` and
    `allow_infinite` take tensor names or shell patterns. A device that is further behind than
    `history` releases, or `history_bytes` of them, gets a snapshot. Once given, those two hold for
    every publisher of the channel; at first they are 64 and 1 GiB. `keep_gpu_copy` spends GPU
    memory on one copy of the published CUDA tensors, so that only their changes cross to the host.
    `label` and `provenance` hold for each of its releases, unless `publish` says otherwise.

    Given a trainer's folder in place of the fleet's, it submits each release to `edge-pulse serve`.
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
        history: int | None = None,
        history_bytes: int | None = None,
        max_release_bytes: int = DEFAULT_MAX_BYTES,
        chunk_bytes: int = CHUNK_BYTES,
        keep_gpu_copy: bool = True,
        label: str | None = None,
        provenance: Mapping[str, str | float] | None = None,
    ) -> None:
        provenance_of(provenance or {}, label)  # raises if either is wrong
        self.provenance = {**(provenance or {}), **({} if label is None else {"label": label})}
        if chunk_bytes not in range(LEAST_CHUNK_BYTES, MAX_CHUNK_BYTES + 1):
            raise EdgePulseError(
                f"chunk_bytes is {chunk_bytes!r}; use {LEAST_CHUNK_BYTES} to {MAX_CHUNK_BYTES}"
            )
        given = {"history": history, "history_bytes": history_bytes}
        retention = {name: value for name, value in given.items() if value is not None}
        require_positive(**retention, max_release_bytes=max_release_bytes)
        self._precision = Precision(precision, keep_exact, allow_infinite)
        self._is_exact = str(precision).lower() == "exact"
        self._mirror = Mirror(keep_gpu_copy)
        self._max_release_bytes = max_release_bytes
        self._channel, self._endpoints = checked_name("channel", channel), endpoints_of(broker)
        self._addresses = ",".join(endpoint.name for endpoint in self._endpoints)
        self._lock = threading.RLock()
        self._is_closed = self._is_in_use = self._close_wanted = False
        self._patience_s = math.inf  # the least that `close` has been asked to wait
        self._pid = os.getpid()
        folder = path_of(fleet)
        kind = (
            TrainerCore
            if is_trainer_folder(folder)
            else partial(PublisherCore, max_release_bytes=max_release_bytes)
        )
        self._core = kind(
            time.monotonic(),
            folder,
            self._channel,
            SystemRandom(),
            time.time,
            holder=f"{self._pid} {self._addresses}",
            chunk_bytes=int(chunk_bytes),
            history=None if history is None else max(int(history), 1),
            history_bytes=None if history_bytes is None else max(int(history_bytes), 1),
        )
        if isinstance(self._core, PublisherCore) and self._core.service is None:
            self._report_standby()
        self._connection: Connection | None = None  # a standby has one only while it waits
        self._is_leaving, self._has_left = threading.Event(), threading.Event()
        self._is_woken, self._has_job = threading.Event(), threading.Event()
        self._worker = Worker("edge-pulse publisher", self._turn)
        self._encoder = Worker("edge-pulse encoder", self._encode)
        with ExitStack() as on_failure:
            on_failure.callback(self._core.close)  # or it would keep the lease, and never send
            on_failure.callback(self._encoder.stop, self._has_job.set)
            self._encoder.start()
            self._worker.start()
            on_failure.pop_all()
        atexit.register(self._close_at_exit)  # or a script's last release would stay on its disk

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is KeyboardInterrupt:
            self._patience_s = 0
        self.close()  # a subclass's may take no arguments

    def publish(
        self,
        weights: object,
        *,
        files: Mapping[str, bytes] | None = None,
        metadata: Mapping[str, Any] | None = None,
        gates: Gates | None = None,
        label: str | None = None,
        provenance: Mapping[str, str | float] | None = None,
    ) -> Receipt:
        """Copy and store one release. It is on disk when this returns, and is sent afterwards.

        `weights` is a mapping or nested tree of any framework's tensors, or a torch or Keras model.
        If they come from an action budget, the metadata gets their `action_error`.

        `label` and `provenance` (`file`, `step`, `run`, `trainer` and keys of your own) are for
        operators. Unlike `metadata`, they stay in the fleet folder, and change no patch or digest.
        """
        provenance_of(provenance or {})
        given = {**self.provenance, **(provenance or {})}
        source = provenance_of(_known_of(metadata) | given, label)
        with suppress(MemoryError):
            return self._publish(weights, files, metadata, gates, source)
        # Raised out here, since a chained traceback would keep all that was allocated.
        raise out_of_memory("publish this release, which takes up to twice its size besides")

    def _publish(
        self,
        weights: object,
        files: Mapping[str, bytes] | None,
        metadata: Mapping[str, Any] | None,
        gates: Gates | None,
        source: Provenance,
    ) -> Receipt:
        weights = named_tensors(weights)
        if len(weights) > MAX_TENSORS:
            raise EdgePulseError(
                f"{len(weights)} tensors are too many; the most is {MAX_TENSORS}, so join some"
            )
        measured = getattr(weights, ACTION_ERROR, None)
        if isinstance(measured, float) and self._is_exact:  # rounding again would make it untrue
            metadata = {ACTION_ERROR: recorded_error(measured), **(metadata or {})}
        if gates is not None:
            if not isinstance(gates, Gates) or GATES_FILE in (files or {}):
                raise EdgePulseError(f"gates must be a Gates, and files then has no {GATES_FILE}")
            files = {**(files or {}), GATES_FILE: gates.to_json()}
        prepared = self._precision.prepare_marked(weights, self._mirror)
        packed = pack(prepared, files or {}, metadata or {})
        try:
            check_files(files or {})
        except EdgePulseError as error:  # a program may mean to, and has always been allowed to
            emit("suspect_files", f"publishing all the same: {error}", logging.WARNING)
        size = sum(array.nbytes for array in packed.values())
        if size > self._max_release_bytes:
            raise EdgePulseError(
                f"the release takes {size} bytes and the limit is {self._max_release_bytes}; "
                "raise max_release_bytes here and on the devices"
            )
        with self._in_use():
            entry = self._core.add(packed, source)
        self._wake()
        return Receipt(entry.version, entry.digest.hex(), entry.patch_bytes)

    @property
    def latest(self) -> Release | None:
        """The channel's newest release, as devices will hold it."""
        with suppress(MemoryError):
            with self._in_use():
                newest = self._core.releases.newest_content()
            return unpack(newest[0].version, TensorSet.copy_of(newest[1])) if newest else None
        raise out_of_memory("load the newest release")

    def wait(
        self, receipt: Receipt, timeout: float = WAIT_S, *, until_running: bool = False
    ) -> Delivery:
        """Wait until each online device has the release or has rejected it, or for `timeout` s.

        With `until_running`, also wait for those that have it to switch to it.
        """
        delivery = self._follow(receipt, timeout, "running" if until_running else "stored")
        _warn_of(delivery)
        return delivery

    def version_of(self, receipt: Receipt, timeout: float = WAIT_S) -> int:
        """The version under which the fleet has a release. A trainer waits until it has one."""
        if not isinstance(self._core, TrainerCore):
            return _checked_receipt(receipt).version
        if not (delivery := self._follow(receipt, timeout, "released")).version:
            raise EdgePulseError(
                f"the fleet has not released submission {receipt.version}: {delivery.problem}"
            )
        return delivery.version

    def _follow(self, receipt: Receipt, timeout: float, until: Until) -> Delivery:
        release = _checked_receipt(receipt).version, bytes.fromhex(receipt.digest)
        give_up_at = time.monotonic() + _checked(timeout)
        with self._in_use():
            wait: Any = self._core.begin_wait(time.monotonic(), *release, until)
        try:
            self._wake()
            while not (wait.is_over or self._is_closed) and time.monotonic() < give_up_at:
                time.sleep(_LOOK_S)
        finally:
            delivery = self._core.end_wait(wait)
        return delivery

    def close(self, timeout: float = WAIT_S) -> None:
        """Stop, once online devices have the newest release, or after `timeout` s of waiting.

        The broker gets ten seconds more. If another process sends the channel, it does not wait.
        A trainer waits only until the fleet has the release, but does so through any outage.
        """
        self._patience_s = min(self._patience_s, _checked(timeout))
        with self._lock:
            self._close_wanted = True
            # In use despite the lock means a signal handler; the interrupted call will close.
            if self._is_closed or self._is_in_use or os.getpid() != self._pid:
                return
            self._is_closed = True
        atexit.unregister(self._close_at_exit)
        self._mirror.close()
        try:
            self._linger()
        finally:
            self._worker.stop(self._wake)
            if self._connection:
                self._connection.close()
            for notice in self._core.give_up():
                emit(notice.event, notice.message, notice.level, **notice.fields)
            self._core.stop_jobs()
            self._encoder.stop(self._has_job.set)
            self._core.close()
        for delivery in self._core.deliveries_at_close[-1:]:
            _warn_of(delivery)

    def _close_at_exit(self) -> None:
        self.__exit__(getattr(sys, "last_type", None))  # what ended the program, if anything did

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
        holder = Holder(self._core.lease.holder)
        pid, broker = holder.pid, holder.brokers
        message = f"process {pid} sends channel {self._channel!r}, including what is published here"
        if not broker or set(broker.split(",")) & set(self._addresses.split(",")):
            emit("standby", message)
        else:
            remedy = f"but through {broker}; stop it if {self._addresses} is the right broker"
            emit("standby", f"{message}, {remedy}", logging.WARNING)

    def _linger(self) -> None:
        core, failures = self._core, self._worker.failures
        core.begin_leaving(time.monotonic(), self._patience_s)
        self._is_leaving.set()
        self._wake()
        while not self._has_left.wait(_LOOK_S):
            is_cut_off = (connection := self._connection) and connection.problem
            is_late = time.monotonic() >= core.give_up_at
            is_over = (is_cut_off or is_late) and not core.is_patient
            if is_over or self._worker.failures > failures:
                return

    def _wake(self) -> None:
        self._is_woken.set()
        if connection := self._connection:
            connection.wake()

    def _turn(self) -> None:
        core, connection = self._core, self._connection
        is_flushed = connection is not None and connection.is_flushed
        if self._is_leaving.is_set() and core.leave(time.monotonic(), is_flushed):
            self._has_left.set()
            self._worker.stopping.wait()
            return
        core.serve(time.monotonic())
        if not core.needs_broker:
            if connection:
                self._connection = None
                connection.close()
                core.disconnected()
            self._is_woken.wait(POLL_S)
            self._is_woken.clear()
        elif connection is None:
            self._connection = Connection(self._endpoints, f"ep-{core.fleet_id}-publisher")
        else:
            due_in_s = core.deadline(time.monotonic(), connection.room) - time.monotonic()
            connection.deliver(core, min(due_in_s, POLL_S))
            if refusal := connection.take_refusal():
                core.abandon_waits(refusal)
            link = connection.room, connection.is_flushed, connection.problem
            connection.perform([*map(self._named, core.poll(time.monotonic(), *link))])
            if core.job:
                self._has_job.set()

    def _named(self, action: Action) -> Action:
        """One process may serve many channels."""
        if not isinstance(action, Notice) or self._channel == DEFAULT_CHANNEL:
            return action
        start = f"channel {self._channel!r}: "
        fields = {"channel": self._channel, **action.fields}
        return replace(action, message=start + action.message, fields=fields)

    def _encode(self) -> None:
        self._has_job.wait()
        self._has_job.clear()
        if (job := self._core.job) and not self._encoder.stopping.is_set():
            try:
                self._core.run(job)
            finally:
                self._wake()


def _known_of(metadata: Mapping[str, Any] | None) -> dict[str, object]:
    """What a release's source is taken to be, unless the caller says."""
    script = Path(getattr(sys.modules.get("__main__"), "__file__", None) or "")
    is_users = script.suffix == ".py" and script.stem != "__main__"
    facts = {"trainer": script.name if is_users else None}
    if isinstance(metadata, Mapping):
        facts |= {key: metadata.get(key) for key in ("step", "run")}
    return guessed(facts)


def _checked_receipt(receipt: Receipt) -> Receipt:
    if not isinstance(receipt, Receipt):
        raise EdgePulseError(f"expected the Receipt that publish returned, not {receipt!r}")
    return receipt


def _checked(timeout: float) -> float:
    if not isinstance(timeout, Real) or not 0 <= timeout < math.inf:
        raise EdgePulseError(f"timeout is {timeout!r}; give a number of seconds, 0 or more")
    return timeout


def _warn_of(delivery: Delivery) -> None:
    pending = [name for name, state in delivery.states.items() if state == "pending"]
    if delivery.problem == NO_ECHO:
        emit("no_echo", NO_ECHO, logging.WARNING)
    elif pending and not delivery.problem:
        message = (
            f"stopped waiting for {some_names(pending)} to get version {delivery.version}; a "
            "download resumes while `edge-pulse serve` or any Publisher runs"
        )
        emit("still_fetching", message, logging.WARNING, version=delivery.version)
