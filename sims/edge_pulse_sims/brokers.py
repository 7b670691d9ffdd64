"""Runs an existing MQTT broker on loopback: Mosquitto if it is installed, else amqtt."""

import getpass
import os
import shutil
import socket
import tempfile
import time
from pathlib import Path
from typing import Literal

from typing_extensions import Self

from edge_pulse.errors import EdgePulseError
from edge_pulse.extras import require_extra
from edge_pulse_sims.processes import Child, python_module

_HOST = "127.0.0.1"
_START_TIMEOUT_S = 60.0


def find_mosquitto() -> str | None:
    """The path of the `mosquitto` on PATH, if there is one."""
    return shutil.which("mosquitto")


class LocalBroker:
    """A broker in a child process, on a free loopback port, keeping nothing between starts.

    It lets anyone in. `extra_config` is appended to Mosquitto's configuration, after the listener,
    and may override that.
    """

    def __init__(
        self, kind: Literal["auto", "mosquitto", "amqtt"] = "auto", extra_config: str = ""
    ) -> None:
        if kind == "auto":
            kind = "mosquitto" if find_mosquitto() else "amqtt"
        if kind not in ("mosquitto", "amqtt"):
            raise EdgePulseError(f"unknown broker {kind!r}; choose auto, mosquitto or amqtt")
        if kind == "amqtt" and extra_config:
            raise EdgePulseError("extra_config is for Mosquitto, and this broker is amqtt")
        self.kind = kind
        self.port = free_port()
        self.url = f"mqtt://{_HOST}:{self.port}"
        self._extra_config = extra_config
        self._child: Child | None = None

    def start(self) -> None:
        """Start the broker, empty and always on the same port, and wait until it listens."""
        self.stop()
        # The files are needed only until it listens, so a killed parent leaves none behind.
        with tempfile.TemporaryDirectory(prefix="edge-pulse-broker-") as scratch:
            self._child = Child(self._command(Path(scratch)), Path(scratch, "broker.log"))
            try:
                self._wait_until_listening(self._child)
            except BaseException:
                self.kill()
                raise

    def stop(self) -> None:
        """Ask the broker to exit, and wait until it has."""
        if self._child:
            self._child.stop()

    def kill(self) -> None:
        """End the broker as a crash would."""
        if self._child:
            self._child.kill()

    @property
    def running(self) -> bool:
        return self._child is not None and self._child.exit_code is None

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def _command(self, folder: Path) -> list[str]:
        if self.kind == "amqtt":
            require_extra("sims", "amqtt")
            return [*python_module("edge_pulse_sims._amqtt_main"), str(self.port)]
        binary = find_mosquitto()
        if binary is None:
            raise EdgePulseError("mosquitto is not on PATH; install it, or use the amqtt broker")
        lines = [f"listener {self.port} {_HOST}", "allow_anonymous true", "set_tcp_nodelay true"]
        if os.geteuid() == 0:
            # Otherwise it becomes the user "mosquitto", who may not exist or read the files named.
            lines.append(f"user {getpass.getuser()}")
        config = folder / "mosquitto.conf"
        config.write_text("\n".join([*lines, self._extra_config, ""]), encoding="utf-8")
        return [binary, "-c", str(config)]

    def _wait_until_listening(self, child: Child) -> None:
        deadline = time.monotonic() + _START_TIMEOUT_S
        while child.exit_code is None and time.monotonic() < deadline:
            try:
                socket.create_connection((_HOST, self.port), timeout=1).close()
            except OSError:
                time.sleep(0.02)
            else:
                return
        raise EdgePulseError(f"{self.kind} did not start on port {self.port}:\n{child.log_tail()}")


def free_port() -> int:
    with socket.create_server((_HOST, 0)) as probe:
        return int(probe.getsockname()[1])
