"""Keeps a broker connected in a thread of its own, so that no other work delays the keepalive."""

import logging
import selectors
import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from itertools import cycle
from math import inf
from random import SystemRandom
from typing import Protocol

from edge_pulse.events import emit
from edge_pulse.mqtt.broker import Endpoint
from edge_pulse.mqtt.session import KEEPALIVE_S, SEND_WINDOW, Session
from edge_pulse.protocol.actions import Action, Notice, Publish, Reconnect, Subscribe, Unsubscribe
from edge_pulse.protocol.messages import MAX_MESSAGE_BYTES
from edge_pulse.protocol.pacing import RateLimit, ReconnectBackoff
from edge_pulse.worker import start_thread

_HEADER_BYTES = 10  # the most that MQTT adds to our topic and payload

MAX_INBOX_MESSAGES = 2048
_MESSAGES_PER_TURN = 64
_HARD_SEND_LIMIT = 2 * SEND_WINDOW


class Address:
    """What a connection keeps of one broker address from session to session."""

    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        self.use_mqtt5 = endpoint.mqtt_version != "3.1.1"
        self.is_version_known = endpoint.mqtt_version != "auto"
        self.problem: str | None = None  # the last one told of
        self._messages = RateLimit(endpoint.max_sent_messages_per_s or inf, burst=0)
        self._bytes = RateLimit(endpoint.max_sent_bytes_per_s or inf, burst=0)

    @property
    def may_send_at(self) -> float:
        return max(self._messages.open_at, self._bytes.open_at)

    def admits(self, now: float, message: Publish) -> bool:
        """Count the message against the caps, or return False if it must wait."""
        if now < self.may_send_at:
            return False
        self._messages.take(now)
        self._bytes.take(now, len(message.topic) + len(message.payload) + _HEADER_BYTES)
        return True


class Machine(Protocol):
    def connected(self, now: float) -> None: ...

    def disconnected(self) -> None: ...

    def receive(self, now: float, topic: str, payload: bytes) -> None: ...


class Connection:
    """One worker thread calls `deliver` and `perform`; `wake` and `close` are for any thread.

    It goes round the addresses in an order of its own, and pauses only when all have failed.
    """

    def __init__(
        self,
        endpoints: Endpoint | Sequence[Endpoint],
        client_id_prefix: str,
        will: Callable[[], Publish] | None = None,
    ) -> None:
        self._will, self._rng = will, SystemRandom()
        endpoints = [endpoints] if isinstance(endpoints, Endpoint) else endpoints
        self._addresses = [Address(each) for each in self._rng.sample(endpoints, len(endpoints))]
        # The suffix keeps two holders of one identity from throwing each other off the broker.
        self._client_id = f"{client_id_prefix}-{self._rng.randbytes(4).hex()}"
        self._client_id = self._client_id.replace(".", "_")  # NATS refuses a dot
        self._changed = threading.Condition()
        self._inbox: deque[tuple[str, bytes]] = deque()
        self._outbox: deque[Publish | Subscribe | Unsubscribe | Reconnect] = deque()
        self._held: dict[str, Publish] = {}  # by topic, the newest that waits to be retained
        self._session: Session | None = None
        self._worker_session: Session | None = None  # the one that the worker has been told of
        self._unacknowledged = 0
        self._is_woken = False
        self._closing = threading.Event()
        self._bell, self._bell_pull = socket.socketpair()
        self._bell_pull.setblocking(False)
        self.problem: str | None = None  # set once every address has failed
        self.bytes_received = self.bytes_sent = 0
        self._thread = threading.Thread(target=self._run, name="edge-pulse mqtt", daemon=True)
        with ExitStack() as on_failure:
            on_failure.enter_context(self._bell)
            on_failure.enter_context(self._bell_pull)
            start_thread(self._thread)
            on_failure.pop_all()

    @property
    def is_connected(self) -> bool:
        return self._session is not None

    @property
    def room(self) -> int:
        """How many more messages fit the send window."""
        return max(SEND_WINDOW - self._unacknowledged, 0)

    @property
    def is_flushed(self) -> bool:
        """Whether the broker has acknowledged all, with no retained message held back."""
        with self._changed:
            return self._session is self._worker_session is not None and self._has_sent_all()

    def take_refusal(self) -> str | None:
        """Return why the broker's limits kept a message back, if they did since the last call."""
        session, refusal = self._session, None
        if session:
            refusal, session.refusal = session.refusal, None
        return refusal

    def deliver(self, machine: Machine, timeout_s: float) -> None:
        """Wait until something happens, and tell `machine` of it."""
        with self._changed:
            if not (self._inbox or self._is_woken or self._session is not self._worker_session):
                self._changed.wait(max(timeout_s, 0))
            self._is_woken = False
            before, session = self._worker_session, self._session
            self._worker_session = session
            count = min(len(self._inbox), _MESSAGES_PER_TURN)
            messages = [self._inbox.popleft() for _ in range(count)]
        if session is not before:
            machine.disconnected()
            if session:
                machine.connected(time.monotonic())
        for topic, payload in messages:
            machine.receive(time.monotonic(), topic, payload)

    def perform(self, actions: list[Action]) -> None:
        for action in actions:
            if isinstance(action, Notice):
                emit(action.event, action.message, action.level, **action.fields)
                continue
            with self._changed:
                if self._session is None or self._session is not self._worker_session:
                    continue  # meant for a session that has ended
                if isinstance(action, Publish):
                    if self._unacknowledged >= _HARD_SEND_LIMIT:
                        continue  # one more lost message, which the protocol repairs
                    self._unacknowledged += 1
                    self.bytes_sent += len(action.payload)
                self._outbox.append(action)
        if self._outbox:
            self._ring()

    def introduce_again(self) -> None:
        """Have `deliver` tell of the session anew, for a machine that has just been replaced."""
        with self._changed:
            self._worker_session = None

    def flush(self, timeout_s: float) -> None:
        """Wait for the broker to acknowledge what was sent. The worker must have stopped."""
        with self._changed:
            self._changed.wait_for(self._has_sent_all, timeout_s)

    def wake(self) -> None:
        with self._changed:
            self._is_woken = True
            self._changed.notify()

    def close(self) -> None:
        self._closing.set()
        self._ring()
        # A thread that is still connecting cannot be interrupted; it ends by itself.
        self._thread.join(1.0 if self.is_connected else 0.05)

    def _has_sent_all(self) -> bool:
        return not (self._unacknowledged or self._held)

    def _ring(self) -> None:
        with suppress(OSError):
            self._bell_pull.send(b"!")

    def _run(self) -> None:
        backoff, addresses, failures = ReconnectBackoff(self._rng), cycle(self._addresses), 0
        with self._bell, self._bell_pull:
            while not self._closing.is_set():
                address = next(addresses)
                session = self._attend(address)
                if session.may_dislike_version and not address.is_version_known:
                    address.use_mqtt5 = not address.use_mqtt5
                    if not address.use_mqtt5 and not self._closing.is_set():
                        session = self._attend(address)
                        address.use_mqtt5 = (
                            session.may_dislike_version and not address.is_version_known
                        )
                if self._closing.is_set():
                    return
                lasted_s = time.monotonic() - (session.accepted_at or float("inf"))
                if backoff.was_useful(lasted_s, session.bytes_received):
                    backoff.reset()
                    failures = 0
                failures += 1
                is_last = failures == len(self._addresses)
                self._report(address, session, is_last)
                if is_last:
                    failures = 0
                    self._closing.wait(backoff.next_delay_s())

    def _attend(self, address: Address) -> Session:
        """Run one session to its end."""
        session = Session(
            address.endpoint,
            self._client_id,
            address.use_mqtt5,
            is_probe=address.use_mqtt5 and not address.is_version_known,
            will=self._will() if self._will else None,
            on_message=self._enqueue,
            on_acknowledged=self._acknowledged,
        )
        try:
            session.connect()
            self._drive(address, session)
        except Exception as error:  # paho raises many kinds on bytes that are not MQTT
            session.problem = f"it sent something that is not MQTT ({error!r})"
            session.may_dislike_version = True
        self._set_session(None)
        session.close()
        address.is_version_known |= session.accepted_at is not None
        return session

    def _drive(self, address: Address, session: Session) -> None:
        # Not select(), which fails in a process with more than 1,024 open files.
        with selectors.PollSelector() as selector:
            selector.register(self._bell, selectors.EVENT_READ)
            while not session.problem and not self._closing.is_set():
                connection = session.client.socket()
                if connection is None:
                    session.work(is_readable=False)
                    continue
                writing = selectors.EVENT_WRITE if session.client.want_write() else 0
                descriptor = connection.fileno()
                selector.register(descriptor, selectors.EVENT_READ | writing)
                is_readable = session.has_buffered_input
                wait_s = 0 if is_readable else self._idle_s(address, session)
                for key, events in selector.select(wait_s):
                    if key.fileobj is self._bell:
                        self._bell.recv(4096)
                    elif events & selectors.EVENT_READ:
                        is_readable = True
                selector.unregister(descriptor)
                self._release_held(session)
                while self._outbox:
                    action, now = self._outbox[0], time.monotonic()
                    if isinstance(action, Publish) and (
                        now < session.may_publish_at or not address.admits(now, action)
                    ):
                        break
                    self._outbox.popleft()
                    if isinstance(action, Reconnect):
                        return
                    if isinstance(action, Publish) and action.retain:
                        action = self._paced(session, action)
                    session.perform(action)
                session.work(is_readable)
                if session.accepted_at is not None and self._session is None:
                    self.problem = address.problem = None
                    self._set_session(session)
                    name = address.endpoint.name
                    emit("connected", f"connected to {name}", broker=name)

    def _paced(self, session: Session, message: Publish) -> Publish:
        """If it is too soon to retain it, those who listen get it now, and it is held for later."""
        with self._changed:
            if time.monotonic() >= session.may_retain_at:
                self._held.pop(message.topic, None)
                return message
            self._held[message.topic] = message
            return replace(message, retain=False)

    def _release_held(self, session: Session) -> None:
        if time.monotonic() >= session.may_retain_at:
            with self._changed:
                while self._held:  # to the front, since whatever waits there is newer
                    self._outbox.appendleft(self._held.popitem()[1])
                    self._unacknowledged += 1

    def _idle_s(self, address: Address, session: Session) -> float:
        due_at = min(session.subscriptions.flush_at, session.may_retain_at if self._held else inf)
        if self._outbox:
            due_at = min(due_at, max(address.may_send_at, session.may_publish_at))
        # paho pings once the keepalive is over, and the broker waits only half as long again.
        keepalive_s = session.limits.keepalive_s or KEEPALIVE_S
        return min(max(due_at - time.monotonic(), 0), keepalive_s / 8, 1.0)

    def _set_session(self, session: Session | None) -> None:
        with self._changed:
            self._session, self._unacknowledged = session, 0
            self._outbox.clear()
            self._held.clear()
            self._changed.notify()

    def _report(self, address: Address, session: Session, is_last: bool) -> None:
        if session.problem is None:
            return
        name, reason = address.endpoint.name, session.problem
        verb = "cannot reach" if session.accepted_at is None else "disconnected from"
        problem = f"{verb} {name}: {reason}"
        is_new, address.problem = problem != address.problem, problem
        if is_last:
            self.problem = problem
        if is_new:
            message = f"{problem} ({'retrying' if is_last else 'trying the next address'})"
            emit("disconnected", message, logging.WARNING, reason=reason, broker=name)

    def _enqueue(self, topic: str, payload: bytes) -> None:
        with self._changed:
            self.bytes_received += len(payload)
            if len(self._inbox) < MAX_INBOX_MESSAGES:
                # One byte over the limit is enough for the protocol to refuse and count it.
                self._inbox.append((topic, payload[: MAX_MESSAGE_BYTES + 1]))
                self._changed.notify()

    def _acknowledged(self) -> None:
        with self._changed:
            self._unacknowledged -= 1
        self.wake()
