"""One MQTT session, from connecting to its end, driven by the thread that owns it."""

import logging
import socket
import ssl
import time
from collections.abc import Callable
from contextlib import suppress
from math import inf
from typing import Any

from paho.mqtt.client import Client, MQTTMessage
from paho.mqtt.enums import CallbackAPIVersion, MQTTProtocolVersion
from paho.mqtt.reasoncodes import ReasonCode

from edge_pulse.events import emit
from edge_pulse.mqtt.broker import Endpoint
from edge_pulse.protocol.actions import Publish, Subscribe, Unsubscribe

_TOPICS_PER_REQUEST = 8  # AWS IoT's limit
_GATHER_S = 0.1  # shorter than the publisher's pause before it repeats a chunk
_MOST_HOLD_S = 5.0

SEND_WINDOW = 20  # messages not yet acknowledged; Mosquitto accepts no more
KEEPALIVE_S = 30
_CONNECT_TIMEOUT_S = 15.0
_PROBE_TIMEOUT_S = 3.0  # a broker without MQTT 5 may just stay silent
_ACKNOWLEDGE_TIMEOUT_S = 90.0
_CERTIFICATE_TIME_CODES = (9, 10)  # OpenSSL's "not yet valid" and "expired"
_BAD_VERSION = "Unsupported protocol version"
_BAD_LOGIN = ("Not authorized", "Bad user name or password")


class Subscriptions:
    """Sends subscriptions in the way that clustered brokers need.

    Unsubscriptions are gathered, since NATS replicates a write to disk for each request.
    A Fetch follows its subscriptions without waiting, as most brokers take requests in order.
    Once a broker is seen not to, messages wait for them, or the chunks would come too early.
    """

    def __init__(self, client: Client) -> None:
        self._client = client
        self._unwanted: list[str] = []
        self.flush_at = inf
        self._ungranted: dict[int | None, float] = {}  # when each request was sent
        self._sent_behind: dict[int, set[int | None]] = {}
        self._can_be_overtaken = False

    @property
    def hold_until(self) -> float:
        """No message should be published before this."""
        if not (self._can_be_overtaken and self._ungranted):
            return -inf
        return max(self._ungranted.values()) + _MOST_HOLD_S

    def add(self, now: float, topics: tuple[str, ...]) -> None:
        self.flush()
        for start in range(0, len(topics), _TOPICS_PER_REQUEST):
            request = [(topic, 0) for topic in topics[start : start + _TOPICS_PER_REQUEST]]
            self._ungranted[self._client.subscribe(request)[1]] = now

    def remove(self, now: float, topics: tuple[str, ...]) -> None:
        for topic in topics:
            self._unwanted.append(topic)
            self.flush_at = min(self.flush_at, now + _GATHER_S)
            if len(self._unwanted) == _TOPICS_PER_REQUEST:
                self.flush()

    def flush(self) -> None:
        if self._unwanted:
            self._client.unsubscribe(self._unwanted)
        self._unwanted, self.flush_at = [], inf

    def answered(self, request_id: int) -> None:
        self._ungranted.pop(request_id, None)

    def published(self, message_id: int) -> None:
        self._sent_behind[message_id] = set(self._ungranted)

    def acknowledged(self, message_id: int) -> None:
        earlier = self._sent_behind.pop(message_id, set())
        self._can_be_overtaken |= not earlier.isdisjoint(self._ungranted)


class Session:
    """A fresh paho client each time, so that nothing queued in an old session is ever resent."""

    def __init__(
        self,
        endpoint: Endpoint,
        client_id: str,
        use_mqtt5: bool,
        is_probe: bool,
        will: Publish | None,
        on_message: Callable[[str, bytes], None],
        on_acknowledged: Callable[[], None],
    ) -> None:
        self._endpoint = endpoint
        self._handshake_timeout_s = _PROBE_TIMEOUT_S if is_probe else _CONNECT_TIMEOUT_S
        self._on_message, self._on_acknowledged = on_message, on_acknowledged
        self.accepted_at: float | None = None
        self.problem: str | None = None  # why it ended
        self.may_dislike_version = False
        self.bytes_received = self._unacknowledged = 0
        self._waiting_since = time.monotonic()
        self._has_warned = False

        client = self.client = Client(
            CallbackAPIVersion.VERSION2,
            client_id,
            protocol=MQTTProtocolVersion.MQTTv5 if use_mqtt5 else MQTTProtocolVersion.MQTTv311,
            transport="websockets" if endpoint.websocket_path else "tcp",
            reconnect_on_failure=False,
        )
        self.subscriptions = Subscriptions(client)
        client.connect_timeout = _CONNECT_TIMEOUT_S
        client.max_inflight_messages = SEND_WINDOW
        if endpoint.websocket_path:
            client.ws_set_options(endpoint.websocket_path)
        if endpoint.tls:
            client.tls_set_context(endpoint.tls)
        if endpoint.username:
            client.username_pw_set(endpoint.username, endpoint.password)
        if will:
            client.will_set(will.topic, will.payload, qos=1)
        client.on_socket_open = _send_without_delay
        client.on_connect = self._connected
        client.on_disconnect = self._disconnected
        client.on_message = self._received
        client.on_publish = self._acknowledged
        client.on_subscribe = self._subscribed

    def connect(self) -> None:
        endpoint = self._endpoint
        try:
            # No MQTT 5 properties: amqtt hangs on them instead of refusing the version.
            self.client.connect(endpoint.host, endpoint.port, KEEPALIVE_S)
        except OSError as error:
            self.problem = _explained(error)
        self._waiting_since = time.monotonic()

    def perform(self, action: Publish | Subscribe | Unsubscribe) -> None:
        if isinstance(action, Publish):
            if not self._unacknowledged:
                self._waiting_since = time.monotonic()
            self._unacknowledged += 1
            # The acknowledgement paces us; delivery is the protocol's business.
            sent = self.client.publish(action.topic, action.payload, qos=1, retain=action.retain)
            self.subscriptions.published(sent.mid)
        elif isinstance(action, Subscribe):
            self.subscriptions.add(time.monotonic(), action.topics)
        else:
            self.subscriptions.remove(time.monotonic(), action.topics)

    @property
    def has_buffered_input(self) -> bool:
        """Whether TLS has decrypted bytes that the socket no longer shows."""
        pending = getattr(self.client.socket(), "pending", None)
        return bool(pending and pending())

    def work(self, is_readable: bool) -> None:
        client = self.client
        if time.monotonic() >= self.subscriptions.flush_at:
            self.subscriptions.flush()
        failed = (is_readable and client.loop_read()) or client.loop_write() or client.loop_misc()
        waited_s = time.monotonic() - self._waiting_since
        if self.problem:
            return
        if failed or client.socket() is None:
            self._end("the connection was lost")
        elif self.accepted_at is None and waited_s > self._handshake_timeout_s:
            self._end("it does not answer")
        elif self._unacknowledged and waited_s > _ACKNOWLEDGE_TIMEOUT_S:
            self._end("it stopped acknowledging messages")

    def close(self) -> None:
        self.client.on_disconnect = None  # leaving on purpose is no problem to report
        with suppress(OSError):
            self.client.disconnect()
        if connection := self.client.socket():
            connection.close()

    def _end(self, problem: str) -> None:
        if self.problem is None and self.accepted_at is None:
            self.may_dislike_version = True
            problem = (
                "the MQTT handshake was cut off; if that repeats on a good link, check the URL's "
                "scheme and port, and whether the broker wants a client certificate"
            )
        self.problem = self.problem or problem

    def _connected(self, _c: Client, _u: Any, _f: Any, reason: ReasonCode, _p: Any) -> None:
        if not reason.is_failure:
            self.accepted_at = time.monotonic()
            return
        self.may_dislike_version = str(reason) == _BAD_VERSION
        remedy = "; check the username and password" if str(reason) in _BAD_LOGIN else ""
        self.problem = f"it refused the connection ({reason}){remedy}"

    def _disconnected(self, _c: Client, _u: Any, flags: Any, reason: ReasonCode, _p: Any) -> None:
        by_broker = flags.is_disconnect_packet_from_server
        self._end(f"it ended the session ({reason})" if by_broker else "the connection was lost")

    def _received(self, _c: Client, _u: Any, message: MQTTMessage) -> None:
        self.bytes_received += len(message.payload)
        self._on_message(message.topic, bytes(message.payload))

    def _acknowledged(self, _c: Client, _u: Any, mid: int, reason: ReasonCode, _p: Any) -> None:
        self.subscriptions.acknowledged(mid)
        self._unacknowledged -= 1
        self._waiting_since = time.monotonic()
        self._warn_if_denied("a message", reason)
        self._on_acknowledged()

    def _subscribed(self, _c: Client, _u: Any, mid: int, codes: list[ReasonCode], _p: Any) -> None:
        self.subscriptions.answered(mid)
        for reason in codes:
            self._warn_if_denied("a subscription", reason)

    def _warn_if_denied(self, what: str, reason: ReasonCode) -> None:
        if reason.is_failure and not self._has_warned:
            self._has_warned = True
            name = self._endpoint.name
            message = f"{name} refused {what} ({reason}); check its ACL and limits"
            emit("denied", message, logging.WARNING, reason=str(reason), broker=name)


def _send_without_delay(_client: Client, _user: Any, connection: Any) -> None:
    # Options belong to the socket, so a duplicate reaches one that a WebSocket wraps too.
    with suppress(OSError), socket.fromfd(connection.fileno(), socket.AF_INET, 1) as duplicate:
        duplicate.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)


def _explained(error: OSError) -> str:
    if isinstance(error, ssl.SSLCertVerificationError):
        if error.verify_code in _CERTIFICATE_TIME_CODES:
            today = time.strftime("%Y-%m-%d", time.gmtime())
            return (
                f"TLS failed ({error.verify_message}), and this machine's clock says "
                f"{today}; set the clock, or renew the certificate"
            )
        return f"TLS failed ({error.verify_message}); check the CA file and the host name"
    if isinstance(error, ssl.SSLError):
        return f"TLS failed ({error.reason or error}); check the port and the client certificate"
    return f"{error.strerror or error}; check the URL, and that the broker is running"
