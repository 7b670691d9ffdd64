"""Reaches a broker step by step: its name, its port, TLS, and then MQTT.

`Probe` is a blocking client that reports the broker's answer to each request. It never retains,
and has one message in flight at a time, which any Receive Maximum allows.
"""

import secrets
import select
import socket
import ssl
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cryptography import x509
from paho.mqtt.client import topic_matches_sub

from edge_pulse.cli.doctor.findings import Finding
from edge_pulse.errors import EdgePulseError
from edge_pulse.mqtt.broker import Endpoint
from edge_pulse.mqtt.limits import ENABLE_WILDCARDS, Limits
from edge_pulse.mqtt.session import Session

_ANSWER_TIMEOUT_S = 60.0
_ARRIVAL_S = 2.0  # how long a broker may take to pass on a message that it has acknowledged
_LOGIN_WORDS = "username and password"

_TIMEOUT_S = 15.0
_RENEW_WITHIN_S = 30 * 86_400
_NOT_YET_VALID, _EXPIRED, _WRONG_NAME = 9, 10, (62, 64)  # OpenSSL's codes


@dataclass(frozen=True)
class Answer:
    refusal: str | None = None
    is_certain: bool = True  # MQTT 3.1.1 and QoS 0 do not tell of a dropped message


class Probe:
    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._peer: Probe | None = None
        self.is_mqtt5 = endpoint.mqtt_version != "3.1.1"
        self._heard: set[str] = set()  # filters that brought a message with content
        self._heard_empty: set[str] = set()
        self._filters: list[str] = []
        self._reasons: dict[int, Any] = {}
        self._session: Session

    @property
    def limits(self) -> Limits:
        return self._session.limits

    @property
    def hears_of_refusals(self) -> bool:
        return self.is_mqtt5 and self.limits.qos > 0

    def keep_alive_with(self, peer: "Probe") -> None:
        """While either waits, the other still pings the broker. Both must have logged in."""
        self._peer, peer._peer = peer, self

    def log_in(self) -> Finding:
        """Connect as a publisher or a device would. Only without a failure is the probe usable."""
        endpoint, is_auto = self._endpoint, self._endpoint.mqtt_version == "auto"
        self._connect(is_probe=is_auto)
        if is_auto and self._session.may_dislike_version:
            self.close()
            self.is_mqtt5 = False
            self._connect()
        who = f"as {endpoint.username!r}" if endpoint.username else "without a user name"
        if problem := self._session.problem:
            cause, _, remedy = problem.partition("; ")
            if self._session.may_dislike_version and not remedy:
                remedy = "check the URL's scheme and port, and --mqtt-version"
            elif _LOGIN_WORDS in remedy:
                remedy = "check --username and the password, and that the broker has reloaded them"
            message = f"cannot log in {who}: {cause}"
            return Finding("login", "failure", message, remedy or "see the broker's log")
        version = "5" if self.is_mqtt5 else "3.1.1"
        return Finding("login", "ok", f"logged in {who}, with MQTT {version}")

    def subscribe(self, topic_filter: str) -> Answer:
        self._revive()
        if cause := self.limits.forbids_filter(topic_filter):
            return Answer(cause.partition("; ")[0])
        if topic_filter not in self._filters:
            self._filters.append(topic_filter)
        answer = self._answer(self._session.client.subscribe(topic_filter)[1])
        if answer.refusal:
            self._filters.remove(topic_filter)
        return answer

    def unsubscribe(self, topic_filter: str) -> None:
        if topic_filter in self._filters:
            self._filters.remove(topic_filter)
            self._heard.discard(topic_filter)
            if not self._session.problem:
                self._session.client.unsubscribe(topic_filter)

    def publish(self, topic: str, payload: bytes = b"") -> Answer:
        for _ in range(2):  # one lost connection may be the link's fault, and no refusal
            self._revive()
            if cause := self.limits.forbids_message(topic, payload):
                return Answer(cause.partition("; ")[0])
            answer = self._answer(self._session.client.publish(topic, payload, self.limits.qos).mid)
            if not self._session.problem:
                break
        return answer if answer.refusal else Answer(is_certain=self.hears_of_refusals)

    def forget_empty(self, topic_filter: str) -> None:
        self._heard_empty.discard(topic_filter)

    def hears_empty(self, topic_filter: str, is_expected: bool) -> bool:
        """Whether a probe's message arrives. The fleet's own are never empty."""
        return self._arrives(topic_filter, self._heard_empty, _ARRIVAL_S if is_expected else 0)

    def hears(self, topic_filter: str, is_expected: bool = False) -> bool:
        """Whether a message with content arrives."""
        return self._arrives(topic_filter, self._heard, _ARRIVAL_S if is_expected else 0)

    def close(self) -> None:
        self._session.close()

    def _connect(self, is_probe: bool = False) -> None:
        client_id = f"ep-doctor-{secrets.token_hex(6)}"
        session = self._session = Session(
            self._endpoint,
            client_id,
            self.is_mqtt5,
            is_probe,
            will=None,
            on_message=self._received,
            on_acknowledged=lambda: None,
        )
        client = session.client
        self._reasons.clear()
        client.on_publish = lambda _c, _u, mid, reason, _p: self._reasons.update({mid: reason})
        client.on_subscribe = lambda _c, _u, mid, codes, _p: self._reasons.update({mid: codes[0]})
        try:
            session.connect()
        except Exception:  # paho raises many kinds on an answer that is not a WebSocket's
            session.problem = "the handshake failed; check the URL's scheme, port and path"
        self._work_until(lambda: session.accepted_at is not None, _ANSWER_TIMEOUT_S)

    def _arrives(self, topic_filter: str, heard: set[str], within_s: float) -> bool:
        if topic_filter not in heard and topic_filter in self._filters:
            self.subscribe(topic_filter)  # its answer queues behind what a slow link still holds
            self._work_until(lambda: topic_filter in heard, within_s)
        return topic_filter in heard

    def _revive(self) -> None:
        """Some brokers refuse a request by ending the session."""
        if self._session.problem:
            self.close()
            self._connect()
            if self._session.problem:
                raise EdgePulseError(f"lost the broker: {self._session.problem}")
            for topic_filter in self._filters:
                self._answer(self._session.client.subscribe(topic_filter)[1])

    def _answer(self, message_id: int | None) -> Answer:
        self._work_until(lambda: message_id in self._reasons, _ANSWER_TIMEOUT_S)
        if message_id is not None and message_id in self._reasons:
            reason = self._reasons.pop(message_id)
            return Answer(str(reason) if reason.is_failure else None)
        if not self._session.problem:
            raise EdgePulseError("the broker stopped answering; check the link, and try again")
        return Answer(self._session.problem.partition("; ")[0])

    def _work_until(self, is_done: Callable[[], bool], timeout_s: float) -> None:
        session, give_up_at = self._session, time.monotonic() + timeout_s
        while not (is_done() or session.problem) and time.monotonic() < give_up_at:
            self._work(wait_ms=20)
            if self._peer and not self._peer._session.problem:
                self._peer._work(wait_ms=0)

    def _work(self, wait_ms: int) -> None:
        session = self._session
        poller, is_readable = select.poll(), session.has_buffered_input
        if not is_readable and (connection := session.client.socket()):
            poller.register(connection.fileno(), select.POLLIN)
            is_readable = bool(poller.poll(wait_ms))
        try:
            session.work(is_readable)
        except Exception:  # paho raises many kinds on bytes that are not MQTT
            session.problem = "its answer was not valid MQTT"
            session.may_dislike_version = True

    def _received(self, topic: str, payload: bytes) -> None:
        for topic_filter in self._filters:
            if topic_matches_sub(topic_filter, topic):
                (self._heard if payload else self._heard_empty).add(topic_filter)


class Listener(Probe):
    """Hands on each message that it gets."""

    def __init__(self, endpoint: Endpoint, hear: Callable[[str, bytes], None]) -> None:
        super().__init__(endpoint)
        self._hear = hear

    def listen_until(self, is_done: Callable[[], bool], timeout_s: float) -> None:
        self._work_until(is_done, timeout_s)

    def _received(self, topic: str, payload: bytes) -> None:
        self._hear(topic, payload)


def check_limits(limits: Limits) -> Iterator[Finding]:
    numbers = (
        ("Receive Maximum {:,}", limits.receive_maximum),
        ("Maximum Packet Size {:,} bytes", limits.max_packet_bytes),
        ("Server Keep Alive {:,} s", limits.keepalive_s),
    )
    if kept := [text.format(number) for text, number in numbers if number]:
        yield Finding("broker", "ok", f"clients keep to its limits: {', '.join(kept)}")
    if not limits.qos:
        message = "the broker allows only QoS 0, so it does not tell of a message that it denies"
        yield Finding("broker", "warning", message, "enable QoS 1")
    if not limits.retains:
        message = (
            "the broker allows no retained messages, so a device learns of a release only from "
            "a running publisher"
        )
        yield Finding("broker", "warning", message, "enable retained messages")
    if not limits.has_wildcards:
        message = "the broker allows no wildcard subscriptions"
        yield Finding("broker", "failure", message, ENABLE_WILDCARDS)


def check_network(endpoint: Endpoint, cert_file: Path | None) -> Iterator[Finding]:
    host, port = endpoint.host, endpoint.port
    try:
        addresses = {str(found[4][0]) for found in socket.getaddrinfo(host, port)}
    except OSError as error:
        message = f"{host} has no address ({error.strerror})"
        yield Finding("dns", "failure", message, "check its spelling, and this machine's DNS")
        return
    if addresses != {host}:
        yield Finding("dns", "ok", f"{host} is {', '.join(sorted(addresses))}")
    try:
        connection = socket.create_connection((host, port), _TIMEOUT_S)
    except OSError as error:
        message = f"cannot connect to port {port} of {host} ({error.strerror or error})"
        remedy = "check the port, the firewall, and that the broker listens on that address"
        yield Finding("tcp", "failure", message, remedy)
        return
    with connection:
        yield Finding("tcp", "ok", f"port {port} of {host} is open")
        if endpoint.tls:
            yield from _check_tls(connection, endpoint.tls, host)
        elif endpoint.password:
            message = "the password crosses the network as plain text"
            yield Finding("tls", "warning", message, "use mqtts:// or wss://")
    if cert_file:
        yield _check_client_certificate(cert_file)


def _check_tls(connection: socket.socket, context: ssl.SSLContext, host: str) -> Iterator[Finding]:
    try:
        with context.wrap_socket(connection, server_hostname=host) as secured:
            version, certificate = secured.version(), secured.getpeercert() or {}
    except ssl.SSLCertVerificationError as error:
        message = f"the broker's certificate is refused: {error.verify_message}"
        yield Finding("tls", "failure", message, _certificate_remedy(error.verify_code, host))
    except OSError as error:
        cause = getattr(error, "reason", None) or error.strerror or error
        remedy = "check that this port speaks TLS, and whether it wants a client certificate"
        yield Finding("tls", "failure", f"the TLS handshake failed ({cause})", remedy)
    else:
        yield Finding("tls", "ok", f"{version}, with a trusted certificate for {host}")
        ends_at = ssl.cert_time_to_seconds(str(certificate["notAfter"]))
        yield _check_expiry("the broker's certificate", ends_at)


def _certificate_remedy(code: int, host: str) -> str:
    if code == _NOT_YET_VALID:
        return f"set this machine's clock, which says {_date(time.time())}"
    if code == _EXPIRED:
        return f"renew it, unless this machine's clock is wrong: it says {_date(time.time())}"
    if code in _WRONG_NAME:
        return f"connect by a name that it covers, or issue one that covers {host}"
    return "pass the certificate of the authority that issued it with --ca-file"


def _check_client_certificate(path: Path) -> Finding:
    try:
        certificate = x509.load_pem_x509_certificate(path.expanduser().read_bytes())
    except ValueError:
        return Finding("tls", "unknown", f"could not tell when {path} expires")
    return _check_expiry("the client certificate", certificate.not_valid_after_utc.timestamp())


def _check_expiry(what: str, ends_at: float) -> Finding:
    left_s = ends_at - time.time()
    if left_s < 0:
        message = f"{what} expired on {_date(ends_at)}"
        return Finding("tls", "failure", message, _certificate_remedy(_EXPIRED, ""))
    if left_s < _RENEW_WITHIN_S:
        return Finding("tls", "warning", f"{what} expires on {_date(ends_at)}", "renew it")
    return Finding("tls", "ok", f"{what} is valid until {_date(ends_at)}")


def _date(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(seconds))
