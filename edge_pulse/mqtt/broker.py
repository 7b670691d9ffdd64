"""Where a broker is, and how to log in to it."""

import os
import ssl
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from urllib.parse import unquote, urlsplit

from edge_pulse.errors import EdgePulseError

MQTT_VERSIONS = ("auto", "5", "3.1.1")
_DEFAULT_PORTS = {"mqtt": 1883, "mqtts": 8883, "ws": 80, "wss": 443}
_EXAMPLE = "write it as mqtt://HOST:PORT, or with mqtts://, ws:// or wss://"

_File = str | os.PathLike[str] | None


@dataclass(frozen=True, repr=False)
class Broker:
    """A broker's URL with its credentials. Where a URL says it all, pass just that.

    `ca_file` replaces the system's certificate authorities. `cert_file` and `key_file` are a
    client certificate. The "auto" version tries MQTT 5 and then 3.1.1.
    """

    url: str
    _: KW_ONLY
    username: str | None = None
    password: str | None = None
    ca_file: _File = None
    cert_file: _File = None
    key_file: _File = None
    mqtt_version: str = "auto"

    def __repr__(self) -> str:
        return f"Broker({_without_password(self.url)!r})"


@dataclass(frozen=True)
class Endpoint:
    """A Broker whose URL and files have been checked."""

    name: str
    host: str
    port: int
    websocket_path: str | None
    tls: ssl.SSLContext | None
    username: str | None
    password: str | None = field(repr=False)
    mqtt_version: str


def endpoint_of(broker: Broker | str) -> Endpoint:
    broker = broker if isinstance(broker, Broker) else Broker(broker)
    url = str(broker.url).strip()
    bad_url = f"bad broker URL {_without_password(url)!r}"
    try:
        parts = urlsplit(url)
    except ValueError:
        raise EdgePulseError(f"{bad_url}: it cannot be parsed; {_EXAMPLE}") from None
    if parts.scheme not in _DEFAULT_PORTS:
        raise EdgePulseError(f"{bad_url}: the scheme is missing or unknown; {_EXAMPLE}")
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
    is_websocket = parts.scheme.startswith("ws")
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
    scheme, separator, rest = url.partition("://") if "://" in url else ("", "", url)
    address = "***@" + rest.rpartition("@")[2] if "@" in rest else rest
    return scheme + separator + address.partition("?")[0]
