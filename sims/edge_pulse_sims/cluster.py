"""Runs a cluster of nats-server on loopback, as an MQTT broker with several nodes."""

import json
import shutil
import tempfile
import time
from contextlib import ExitStack, closing, suppress
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

from typing_extensions import Self

from edge_pulse.errors import EdgePulseError
from edge_pulse.mqtt.broker import endpoint_of
from edge_pulse.mqtt.connection import Connection
from edge_pulse_sims.brokers import free_port
from edge_pulse_sims.processes import Child

_HOST = "127.0.0.1"
_NODES = 3  # the fewest that keep a majority when one is lost
_START_TIMEOUT_S = 90.0


def find_nats() -> str | None:
    """The path of `nats-server`, which Debian puts outside a user's PATH."""
    return shutil.which("nats-server") or shutil.which("/usr/sbin/nats-server")


class LocalCluster:
    """Three child processes that let anyone in, and speak MQTT 3.1.1 at `urls`."""

    def __init__(self) -> None:
        ports: set[int] = set()
        while len(ports) < 3 * _NODES:
            ports.add(free_port())
        self._mqtt, self._routes, self._monitors = (list(ports)[i::3] for i in range(3))
        self.urls = [f"mqtt://{_HOST}:{port}" for port in self._mqtt]
        self._nodes: list[Child] = []

    def __enter__(self) -> Self:
        binary = find_nats()
        if binary is None:
            raise EdgePulseError("nats-server is not on PATH; install it")
        with ExitStack() as resources:
            scratch = tempfile.TemporaryDirectory(prefix="edge-pulse-cluster-")
            folder = Path(resources.enter_context(scratch))
            for node in range(_NODES):
                config = folder / f"{node}.conf"
                config.write_text(self._config(node, folder), encoding="utf-8")
                self._nodes.append(Child([binary, "-c", str(config)], folder / f"{node}.log"))
                resources.callback(self._nodes[-1].kill)
            self._wait_until_serving()
            self._resources = resources.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._resources.close()

    def kill(self, node: int) -> None:
        """End a node with SIGKILL."""
        self._nodes[node].kill()

    def jetstream(self, node: int) -> dict[str, Any]:
        """A node's account of JetStream's leaders and streams. Node N is named "node-N"."""
        with closing(HTTPConnection(_HOST, self._monitors[node], timeout=10)) as monitor:
            monitor.request("GET", "/jsz?streams=true")
            return dict(json.load(monitor.getresponse()))

    def _config(self, node: int, folder: Path) -> str:
        routes = ", ".join(f"nats://{_HOST}:{port}" for port in self._routes)
        return f"""
            server_name: node-{node}
            listen: "{_HOST}:-1"
            http: "{_HOST}:{self._monitors[node]}"
            jetstream {{ store_dir: {json.dumps(str(folder / str(node)), ensure_ascii=False)} }}
            cluster {{ name: fleet, listen: "{_HOST}:{self._routes[node]}", routes: [{routes}] }}
            mqtt {{ listen: "{_HOST}:{self._mqtt[node]}", stream_replicas: {_NODES} }}
        """

    def _has_leader(self, node: int) -> bool:
        with suppress(OSError):
            return bool(self.jetstream(node).get("meta_cluster", {}).get("leader"))
        return False

    def _wait_until_serving(self) -> None:
        give_up_at = time.monotonic() + _START_TIMEOUT_S

        def pause() -> None:
            ended = [child for child in self._nodes if child.exit_code is not None]
            if ended or time.monotonic() > give_up_at:
                log = (ended or self._nodes)[0].log_tail()
                raise EdgePulseError(f"the nats-server cluster did not start:\n{log}")
            time.sleep(0.05)

        while not all(map(self._has_leader, range(_NODES))):
            pause()
        for url in self.urls:  # a node sets up its streams for its first MQTT client
            with closing(Connection(endpoint_of(url), "ep-cluster")) as connection:
                while not connection.is_connected:
                    pause()
