"""Serves the page, its data and the metrics over HTTP, from threads of its own."""

import ipaddress
import logging
import socket
import socketserver
import sys
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from importlib.resources import files
from pathlib import PurePath
from typing import Any
from urllib.parse import parse_qs

from typing_extensions import Self

from edge_pulse.errors import EdgePulseError
from edge_pulse.events import emit
from edge_pulse.worker import start_thread
from edge_pulse_cloud.dashboard.address import DEFAULT_ADDRESS, LOOPBACK, Address, is_allowed_host
from edge_pulse_cloud.dashboard.feed import Feed
from edge_pulse_cloud.status.view import FleetView

MAX_CONNECTIONS = 32
CONNECTION_S = 20.0  # from its start to its end, however slowly its bytes come

_TEXT, _JSON = "text/plain; charset=utf-8", "application/json"
_PAGE_TYPES = {
    ".html": "text/html; charset=utf-8",
    ".css": "text/css; charset=utf-8",
    ".js": "text/javascript; charset=utf-8",
    ".svg": "image/svg+xml",
}
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; "
    "img-src 'self'; connect-src 'self'; base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'none'; require-trusted-types-for 'script'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
}


class Dashboard:
    """Without an address, it takes the default one or, if that is taken, a free loopback port."""

    def __init__(
        self, view: FleetView, address: Address | None = None, host_names: Iterable[str] = ()
    ) -> None:
        wanted = address or DEFAULT_ADDRESS
        try:
            self._server = _Server(wanted, Feed(view))
        except (OSError, UnicodeError) as error:
            cause = getattr(error, "strerror", None) or error
            if address is not None:
                raise EdgePulseError(
                    f"the dashboard cannot listen on {address} ({cause}); "
                    "choose another --listen, or pass --no-dashboard"
                ) from error
            self._server = _Server(Address(LOOPBACK, 0), Feed(view))
            emit("dashboard_moved", f"{wanted} is taken ({cause}); the dashboard uses a free port")
        self._server.host_names |= {wanted.host, *host_names}
        host, port = self._server.socket.getsockname()[:2]
        bound = ipaddress.ip_address(host)
        self.url = f"http://{Address('localhost' if bound.is_unspecified else host, port)}/"
        if not bound.is_loopback:
            self._server.host_names.add(socket.gethostname().lower())
            message = f"the dashboard has no login; whoever reaches {wanted} can see the fleet"
            emit("dashboard_exposed", message, logging.WARNING)
        thread = threading.Thread(
            target=self._server.serve_forever, args=[0.2], name="edge-pulse dashboard", daemon=True
        )
        start_thread(thread)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._server.shutdown()
        self._server.server_close()
        self._server.cut_connections(older_than_s=0)


class _Server(socketserver.ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True
    request_queue_size = 2 * MAX_CONNECTIONS

    def __init__(self, address: Address, feed: Feed) -> None:
        self.feed, self.host_names = feed, {"localhost"}
        self.pages = {
            f"/{file.name}": (kind, file.read_bytes())
            for file in files(__package__).joinpath("page").iterdir()
            if (kind := _PAGE_TYPES.get(PurePath(file.name).suffix))
        }
        self.pages["/"] = self.pages.pop("/index.html")
        self._opened_at: dict[Any, float] = {}
        self.address_family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
        super().__init__(address, _Handler)

    def verify_request(self, request: Any, client_address: object) -> bool:
        self._opened_at[request] = time.monotonic()
        return len(self._opened_at) <= MAX_CONNECTIONS

    def close_request(self, request: Any) -> None:
        self._opened_at.pop(request, None)
        super().close_request(request)

    def service_actions(self) -> None:
        self.cut_connections(older_than_s=CONNECTION_S)

    def cut_connections(self, older_than_s: float) -> None:
        for connection, opened_at in self._opened_at.copy().items():
            if time.monotonic() - opened_at >= older_than_s:
                with suppress(OSError):
                    connection.shutdown(socket.SHUT_RDWR)

    def handle_error(self, request: object, client_address: object) -> None:
        if not isinstance(error := sys.exc_info()[1], OSError):  # a viewer may leave at any time
            emit("dashboard_error", f"the dashboard failed a request: {error!r}", logging.ERROR)


class _Handler(BaseHTTPRequestHandler):
    """One request a connection. Other methods than GET are refused by the base class."""

    server: _Server
    error_message_format, error_content_type = "%(code)d %(explain)s\n", _TEXT

    def do_GET(self) -> None:
        if not is_allowed_host(self.headers.get("Host", ""), self.server.host_names):
            remedy = b"Unknown host name; use the address, or pass it to serve with --allow-host\n"
            self._send(_TEXT, remedy, HTTPStatus.MISDIRECTED_REQUEST)
            return
        try:
            self._answer()
        except EdgePulseError:  # its text has paths, which are not for viewers
            problem = b"The fleet folder cannot be read; edge-pulse status says why\n"
            self._send(_TEXT, problem, HTTPStatus.SERVICE_UNAVAILABLE)

    def _answer(self) -> None:
        path, _, query = self.path.partition("?")
        feed, asked = self.server.feed, parse_qs(query)
        channel, device = (asked.get(name, [""])[0] for name in ("channel", "device"))
        if path in self.server.pages:
            self._send(*self.server.pages[path])
        elif path == "/status.json" and (edition := feed.edition(channel)):
            is_gzipped = "gzip" in self.headers.get("Accept-Encoding", "")
            body = edition.gzipped_json if is_gzipped else edition.json
            self._send(_JSON, body, is_gzipped=is_gzipped)
        elif path == "/metrics":
            self._send("text/plain; version=0.0.4; charset=utf-8", feed.metrics())
        elif path == "/events.json" and (events := feed.events_json(device, channel)):
            self._send(_JSON, events)
        else:
            self.send_error(HTTPStatus.NOT_FOUND)

    def _send(
        self, kind: str, body: bytes, status: HTTPStatus = HTTPStatus.OK, is_gzipped: bool = False
    ) -> None:
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(body)))
        if is_gzipped:
            self.send_header("Content-Encoding", "gzip")
        self.end_headers()
        self.wfile.write(body)

    def end_headers(self) -> None:
        for name, value in _HEADERS.items():
            self.send_header(name, value)
        super().end_headers()

    def version_string(self) -> str:
        return "edge-pulse"

    def log_message(self, format: str, *args: object) -> None:
        """A page that keeps asking would drown the sender's log."""
