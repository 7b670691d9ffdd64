"""Checks the way to the broker, one layer at a time: DNS, TCP, TLS."""

import socket
import ssl
import time
from collections.abc import Iterator
from pathlib import Path

from cryptography import x509

from edge_pulse.cli.doctor.findings import Finding
from edge_pulse.mqtt.broker import Endpoint

_TIMEOUT_S = 15.0
_RENEW_WITHIN_S = 30 * 86_400
_NOT_YET_VALID, _EXPIRED, _WRONG_NAME = 9, 10, (62, 64)  # OpenSSL's codes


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
