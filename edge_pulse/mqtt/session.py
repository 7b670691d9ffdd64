"""One MQTT session, from connecting to its end, driven by the thread that owns it."""

import logging
import socket
import ssl
import time
from collections.abc import Callable
from contextlib import suppress
from math import inf
from typing import Any, Literal

from paho.mqtt.client import Client, MQTTMessage
from paho.mqtt.enums import CallbackAPIVersion, MQTTProtocolVersion
from paho.mqtt.properties import Properties
from paho.mqtt.reasoncodes import ReasonCode

from edge_pulse.events import emit
from edge_pulse.mqtt.broker import Endpoint
from edge_pulse.mqtt.limits import Limits
from edge_pulse.protocol.actions import Publish, Subscribe, Unsubscribe

_TOPICS_PER_REQUEST = 8  # AWS IoT's limit
_BYTES_PER_TOPIC = 270  # the most, with its share of the request's header
_GATHER_S = 0.1  # shorter than the publisher's pause before it repeats a chunk
_MOST_HOLD_S = 5.0

SEND_WINDOW = 20  # messages not yet acknowledged; Mosquitto accepts no more
KEEPALIVE_S = 30
_CONNECT_TIMEOUT_S = 15.0
_PROBE_TIMEOUT_S = 3.0  # a broker without MQTT 5 may just stay silent
_ACKNOWLEDGE_TIMEOUT_S = 90.0
_CERTIFICATE_TIME_CODES = (9, 10)  # OpenSSL's "not yet valid" and "expired"
_BAD_VERSION = "Unsupported protocol version"
_CHECK_LOGIN = "; check the username and password"
_BAD_LOGIN = ("Not authorized", "Bad user name or password")
_CHECK_CERTIFICATE = "; check the client certificate, and that the broker trusts its issuer"
_CHECK_TLS_PORT = "; check that this port speaks TLS, and whether it wants a client certificate"
_CERTIFICATE_ALERTS = ("CERTIFICATE", "UNKNOWN_CA")  # within OpenSSL's names for them
_UNUSED_TOPIC = "ep/none"


class _Client(Client):
    """Works round https://github.com/eclipse-paho/paho.mqtt.python/issues/887.

    When a frame fits only in part, paho's WebSocket returns 0 to be called again. Its caller takes
    that for the packet's end, so the next packet is dropped in place of the frame's remainder.

    It also keeps the alert that paho drops: TLS 1.3 refuses a client only after its handshake.
    """

    refusal: ssl.SSLError | None = None

    def _sock_send(self, buf: bytes | bytearray) -> int:
        try:
            sent = super()._sock_send(buf)
        except (ConnectionError, ssl.SSLError):
            with suppress(OSError):
                self._sock_recv(1)  # the broker may have said why it hung up
            raise
        if not sent:
            raise BlockingIOError  # paho then keeps the packet
        return sent

    def _sock_recv(self, bufsize: int) -> bytes:
        try:
            return super()._sock_recv(bufsize)
        except ssl.SSLError as error:
            if _refuses_certificate(error):
                self.refusal = error
            raise


class Subscriptions:
    """Sends subscriptions in the way that clustered brokers need.

    Unsubscriptions are gathered, since NATS replicates a write to disk for each request.
    A Fetch follows its subscriptions without waiting, as most brokers take requests in order.
    Once a broker is seen not to, messages wait for them, or the chunks would come too early.
    """

    def __init__(self, client: Client) -> None:
        self._client = client
        self._per_request = _TOPICS_PER_REQUEST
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

    def fit_into(self, packet_bytes: int) -> None:
        self._per_request = min(max(packet_bytes // _BYTES_PER_TOPIC, 1), _TOPICS_PER_REQUEST)

    def add(self, now: float, topics: tuple[str, ...]) -> None:
        self.flush()
        for start in range(0, len(topics), self._per_request):
            request = [(topic, 0) for topic in topics[start : start + self._per_request]]
            self._ungranted[self._client.subscribe(request)[1]] = now

    def remove(self, now: float, topics: tuple[str, ...]) -> None:
        for topic in topics:
            self._unwanted.append(topic)
            self.flush_at = min(self.flush_at, now + _GATHER_S)
            if len(self._unwanted) == self._per_request:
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
        self.limits = Limits()
        self.may_retain_at = -inf
        self._retained_id: int | None = None  # of a paced message that is not yet acknowledged
        self._receipts: set[int] = set()  # requests whose answer stands for an acknowledgement
        self._told: set[str] = set()
        self.refusal: str | None = None  # why the last message that was left unsent had to be

        client = self.client = _Client(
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
            # It is sent before the limits are known, and every subscription is at QoS 0 anyway.
            client.will_set(will.topic, will.payload, qos=0)
        client.on_socket_open = _send_without_delay
        client.on_connect = self._connected
        client.on_disconnect = self._disconnected
        client.on_message = self._received
        client.on_publish = self._acknowledged
        client.on_subscribe = self._subscribed
        client.on_unsubscribe = self._unsubscribed

    def connect(self) -> None:
        endpoint = self._endpoint
        try:
            # No MQTT 5 properties: amqtt hangs on them instead of refusing the version.
            self.client.connect(endpoint.host, endpoint.port, KEEPALIVE_S)
        except OSError as error:
            self.problem = _explained(error)
        self._waiting_since = time.monotonic()

    @property
    def may_publish_at(self) -> float:
        """Never, while the broker's Receive Maximum is reached. paho does not keep to that."""
        is_full = self._unacknowledged >= (self.limits.receive_maximum or inf)
        return inf if is_full else self.subscriptions.hold_until

    def perform(self, action: Publish | Subscribe | Unsubscribe) -> None:
        """What the broker's limits forbid is logged in place of being sent."""
        if isinstance(action, Publish):
            self._publish(action)
        elif isinstance(action, Subscribe):
            self.subscriptions.add(time.monotonic(), tuple(filter(self._allows, action.topics)))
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

    def _publish(self, message: Publish) -> None:
        if cause := self.limits.forbids_message(message.topic, message.payload):
            self._tell_of_limit("a message", cause)
            self.refusal = f"cannot send a message to {self._endpoint.name}: {cause}"
            self._on_acknowledged()  # nothing is left to wait for
            return
        if not self._unacknowledged:
            self._waiting_since = time.monotonic()
        self._unacknowledged += 1
        # The acknowledgement paces us; delivery is the protocol's business.
        qos, retain = self.limits.qos, message.retain and self.limits.retains
        message_id = self.client.publish(message.topic, message.payload, qos, retain).mid
        if not qos:
            # QoS 0 has none, so a request that changes nothing follows, to be answered in turn.
            message_id = self.client.unsubscribe(_UNUSED_TOPIC)[1] or 0
            self._receipts.add(message_id)
        self.subscriptions.published(message_id)
        if retain and self._endpoint.max_sent_retained_per_s:
            self._retained_id, self.may_retain_at = message_id, inf

    def _pause_retaining(self) -> None:
        if self.limits.retains and (per_s := self._endpoint.max_sent_retained_per_s):
            self._retained_id, self.may_retain_at = None, time.monotonic() + 1 / per_s

    def _allows(self, topic_filter: str) -> bool:
        if cause := self.limits.forbids_filter(topic_filter):
            self._tell_of_limit("a subscription", cause)
        return not cause

    def _end(self, problem: str) -> None:
        if self.client.refusal:
            problem = _explained(self.client.refusal)
        elif self.problem is None and self.accepted_at is None:
            self.may_dislike_version = True
            problem = (
                "the MQTT handshake was cut off; if that repeats on a good link, check the URL's "
                "scheme and port, and whether the broker wants a client certificate"
            )
        self.problem = self.problem or problem

    def _connected(
        self, _c: Client, _u: Any, _f: Any, reason: ReasonCode, connack: Properties | None
    ) -> None:
        if not reason.is_failure:
            self.accepted_at = time.monotonic()
            self.limits = Limits.announced_in(connack)
            if self.limits.max_packet_bytes:
                self.subscriptions.fit_into(self.limits.max_packet_bytes)
            self._pause_retaining()  # an earlier session, or process, may just have sent one
            return
        self.may_dislike_version = str(reason) == _BAD_VERSION
        remedy = _CHECK_LOGIN if str(reason) in _BAD_LOGIN else ""
        self.problem = f"it refused the connection ({reason}){remedy}"

    def _disconnected(self, _c: Client, _u: Any, flags: Any, reason: ReasonCode, _p: Any) -> None:
        by_broker = flags.is_disconnect_packet_from_server
        self._end(f"it ended the session ({reason})" if by_broker else "the connection was lost")

    def _received(self, _c: Client, _u: Any, message: MQTTMessage) -> None:
        self.bytes_received += len(message.payload)
        self._on_message(message.topic, bytes(message.payload))

    def _acknowledged(self, _c: Client, _u: Any, mid: int, reason: ReasonCode, _p: Any) -> None:
        if self.limits.qos:  # at QoS 0, paho calls this as soon as it has written
            self._warn_if_denied("a message", reason)
            self._settle(mid)

    def _unsubscribed(self, _c: Client, _u: Any, mid: int, _codes: Any, _p: Any) -> None:
        if mid in self._receipts:
            self._receipts.remove(mid)
            self._settle(mid)

    def _settle(self, message_id: int) -> None:
        self.subscriptions.acknowledged(message_id)
        self._unacknowledged -= 1
        self._waiting_since = time.monotonic()
        if message_id == self._retained_id:
            self._pause_retaining()  # only from now, since a slow link brings messages closer
        self._on_acknowledged()

    def _subscribed(self, _c: Client, _u: Any, mid: int, codes: list[ReasonCode], _p: Any) -> None:
        self.subscriptions.answered(mid)
        for reason in codes:
            self._warn_if_denied("a subscription", reason)

    def _warn_if_denied(self, what: str, reason: ReasonCode) -> None:
        if reason.is_failure and "denied" not in self._told:
            self._told.add("denied")
            name = self._endpoint.name
            message = f"{name} refused {what} ({reason}); check its ACL and limits"
            emit("denied", message, logging.WARNING, reason=str(reason), broker=name)

    def _tell_of_limit(self, what: str, cause: str) -> None:
        if what not in self._told:
            self._told.add(what)
            name = self._endpoint.name
            message = f"cannot send {what} to {name}: {cause}"
            emit("broker_limit", message, logging.ERROR, reason=cause, broker=name)


def _send_without_delay(_client: Client, _user: Any, connection: Any) -> None:
    # Options belong to the socket, so a duplicate reaches one that a WebSocket wraps too.
    with suppress(OSError), socket.fromfd(connection.fileno(), socket.AF_INET, 1) as duplicate:
        duplicate.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)


def cause_of(problem: str) -> Literal["login", "certificate", "network"]:
    """Of a problem in this module's words."""
    if problem.endswith(_CHECK_LOGIN):
        return "login"
    is_refused = "TLS failed (" in problem and not problem.endswith(_CHECK_TLS_PORT)
    return "certificate" if is_refused else "network"


def _refuses_certificate(error: ssl.SSLError) -> bool:
    reason = getattr(error, "reason", None) or ""
    return "ALERT" in reason and any(name in reason for name in _CERTIFICATE_ALERTS)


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
        remedy = _CHECK_CERTIFICATE if _refuses_certificate(error) else _CHECK_TLS_PORT
        return f"TLS failed ({error.reason or error}){remedy}"
    return f"{error.strerror or error}; check the URL, and that the broker is running"
