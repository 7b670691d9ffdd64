"""Where a broker is, and how to log in to it."""

import os
import re
import ssl
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from urllib.parse import unquote, urlsplit

from edge_pulse.errors import EdgePulseError
from edge_pulse.limits import require_positive

MQTT_VERSIONS = ("auto", "5", "3.1.1")
MAX_ADDRESSES = 64
CAPS = ("max_sent_messages_per_second", "max_sent_bytes_per_second", "max_sent_retained_per_second")
LEAST_RETAINED_PER_S = 0.2  # so that a publisher that closes can wait for the next turn
_DEFAULT_PORTS = {"mqtt": 1883, "mqtts": 8883, "ws": 80, "wss": 443}
_EXAMPLE = "write it as mqtt://HOST:PORT, or with mqtts://, ws:// or wss://"
_ENCODE = (
    "percent-encode the user name and password (# is %23, / is %2F, ? is %3F, @ is %40, "
    "[ is %5B, ] is %5D), or give them apart from the URL"
)
# Only before a scheme, since a password may hold a comma.
_BETWEEN_URLS = re.compile(r"[,\s](?=[a-z]+://)", re.IGNORECASE)

_File = str | os.PathLike[str] | None


@dataclass(frozen=True, repr=False)
class Broker:
    """A broker's URL with its credentials. Where a URL says it all, pass just that.

    Several URLs, in a list or separated by commas, must be nodes of one cluster, or bridged.
    `ca_file` replaces the system's certificate authorities. `cert_file` and `key_file` are a
    client certificate. The "auto" version tries MQTT 5 and then 3.1.1. The caps are for each
    connection, and for brokers that drop what is sent faster.
    """

    url: str | Sequence[str]
    _: KW_ONLY
    username: str | None = None
    password: str | None = None
    ca_file: _File = None
    cert_file: _File = None
    key_file: _File = None
    mqtt_version: str = "auto"
    max_sent_messages_per_second: float | None = None
    max_sent_bytes_per_second: float | None = None
    max_sent_retained_per_second: float | None = None

    def __post_init__(self) -> None:
        if isinstance(self.url, list):
            object.__setattr__(self, "url", tuple(self.url))

    def __repr__(self) -> str:
        return f"Broker({','.join(map(_without_password, _urls(self)))!r})"


Brokers = Broker | str | Sequence[Broker | str]


@dataclass(frozen=True)
class Endpoint:
    """One address of a Broker, whose URL and files have been checked."""

    name: str
    host: str
    port: int
    websocket_path: str | None
    tls: ssl.SSLContext | None
    username: str | None
    password: str | None = field(repr=False)
    mqtt_version: str
    max_sent_messages_per_s: float | None
    max_sent_bytes_per_s: float | None
    max_sent_retained_per_s: float | None


def endpoints_of(brokers: Brokers) -> tuple[Endpoint, ...]:
    listed = brokers if isinstance(brokers, Sequence) else [brokers]
    listed = [listed] if isinstance(listed, str) else listed
    given = [each if isinstance(each, Broker) else Broker(each) for each in listed]
    addresses = dict.fromkeys((url, broker) for broker in given for url in _urls(broker))
    if not 0 < len(addresses) <= MAX_ADDRESSES:
        raise EdgePulseError(f"{len(addresses)} broker URLs were given; give 1 to {MAX_ADDRESSES}")
    return tuple(_checked(url, broker) for url, broker in addresses)


def endpoint_of(broker: Brokers) -> Endpoint:
    """For those who cannot use more than one address."""
    endpoint, *others = endpoints_of(broker)
    if others:
        raise EdgePulseError("several broker URLs cannot be used here; give one")
    return endpoint


def _urls(broker: Broker) -> list[str]:
    texts = broker.url if isinstance(broker.url, tuple) else [broker.url]
    urls = [url.strip(", \t\r\n") for text in texts for url in _BETWEEN_URLS.split(str(text))]
    return [url for url in urls if url] or urls[:1]


def _checked(url: str, broker: Broker) -> Endpoint:
    bad_url = f"bad broker URL {_without_password(url)!r}"
    try:
        parts = urlsplit(url)
    except ValueError:
        remedy = _ENCODE if "@" in url else _EXAMPLE
        raise EdgePulseError(f"{bad_url}: it cannot be parsed; {remedy}") from None
    if parts.scheme not in _DEFAULT_PORTS:
        raise EdgePulseError(f"{bad_url}: the scheme is missing or unknown; {_EXAMPLE}")
    is_websocket = parts.scheme.startswith("ws")
    # A WebSocket's path may hold an @, unless a colon before it could start a password.
    may_have_login = not is_websocket or url.rpartition("@")[0].count(":") > 1
    if may_have_login and "@" in parts.path + parts.query + parts.fragment:
        raise EdgePulseError(f"{bad_url}: a #, / or ? comes before an @; {_ENCODE}")
    if "," in parts.netloc.rpartition("@")[2]:
        raise EdgePulseError(f"{bad_url}: each address needs its own scheme; {_EXAMPLE}")
    if not parts.hostname or not _is_host_name(parts.hostname):
        raise EdgePulseError(f"{bad_url}: the host is missing or invalid; {_EXAMPLE}")
    try:
        port = _DEFAULT_PORTS[parts.scheme] if parts.port is None else parts.port
    except ValueError:
        port = 0
    if not port:
        raise EdgePulseError(
            f"{bad_url}: the port must be from 1 to 65535, and a password percent-encoded"
        )
    if not is_websocket and (parts.path.strip("/") or parts.query):
        raise EdgePulseError(f"{bad_url}: only ws:// and wss:// take a path; {_EXAMPLE}")
    if str(broker.mqtt_version) not in MQTT_VERSIONS:
        raise EdgePulseError(
            f"unknown MQTT version {broker.mqtt_version!r}; use one of {', '.join(MQTT_VERSIONS)}"
        )
    username = broker.username or unquote(parts.username or "") or None
    password = broker.password or unquote(parts.password or "") or None
    if password and not username:
        raise EdgePulseError("a broker password was given without a username; give both")
    for cap in CAPS:
        if getattr(broker, cap) is not None:
            require_positive(**{cap: getattr(broker, cap)})
    if (broker.max_sent_retained_per_second or 1) < LEAST_RETAINED_PER_S:
        raise EdgePulseError(f"max_sent_retained_per_second must be {LEAST_RETAINED_PER_S} or more")
    path = (parts.path or "/mqtt") + (f"?{parts.query}" if parts.query else "")
    return Endpoint(
        name=f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}",
        host=parts.hostname,
        port=port,
        websocket_path=path if is_websocket else None,
        tls=_tls_context(broker, is_secure=parts.scheme in ("mqtts", "wss")),
        username=username,
        password=password,
        mqtt_version=str(broker.mqtt_version),
        max_sent_messages_per_s=broker.max_sent_messages_per_second,
        max_sent_bytes_per_s=broker.max_sent_bytes_per_second,
        max_sent_retained_per_s=broker.max_sent_retained_per_second,
    )


def _tls_context(broker: Broker, is_secure: bool) -> ssl.SSLContext | None:
    ca, cert, key = (
        Path(file).expanduser() if file else None
        for file in (broker.ca_file, broker.cert_file, broker.key_file)
    )
    if not is_secure:
        if ca or cert or key:
            raise EdgePulseError("certificates were given for a plain URL; use mqtts:// or wss://")
        return None
    if key and not cert:
        raise EdgePulseError("a client key was given without its certificate; give both")
    try:
        context = ssl.create_default_context(cafile=ca)
    except OSError as error:
        raise EdgePulseError(f"cannot load the CA file {ca} ({error}); pass a PEM file") from error
    if cert:
        try:
            context.load_cert_chain(cert, key, password="")  # never prompt on a robot
        except OSError as error:
            raise EdgePulseError(
                f"cannot load the client certificate {cert} with the key {key or cert} ({error}); "
                "pass matching PEM files, the key without a passphrase"
            ) from error
    return context


def _is_host_name(host: str) -> bool:
    try:
        host.encode("idna")
    except UnicodeError:
        return False
    return host.isprintable() and " " not in host


def _without_password(url: str) -> str:
    """For any text, since it is the URLs that cannot be parsed that get shown."""
    hidden = re.sub(r"(?s)^(\w+://)?.*@", r"\1***@", url).partition("?")[0]
    # A login without its host looks like a host with a bad port.
    return re.sub(r"(?s):(?!//|\d*(/|$))[^\]]*$", ":***", hidden)
