"""The compose file, and its Mosquitto configuration and ACL under the native binary."""

import getpass
import json
import os
import queue
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import paho.mqtt.client as mqtt
import pytest

from edge_pulse import Broker, Publisher, Subscriber
from edge_pulse.cli.main import _parser, main
from edge_pulse.keys.folders import load_fleet
from edge_pulse_sims.processes import Child
from support.paths import ROOT
from support.waiting import wait_until

CLOUD = ROOT / "cloud"
OTHER = "bras%20%C3%A9%2F%23"  # The device "bras é/#", as a user name and a folder.
TIMEOUT_S = 30


def make_secrets(out, *more):
    command = [sys.executable, CLOUD / "make_secrets.py", "--out", out, *more]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def files_under(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def made_once(tmp_path_factory):
    out = tmp_path_factory.mktemp("made") / "secrets"
    result = make_secrets(out, "--device", "bras é/#")
    assert result.returncode == 0, result.stderr
    return out


@pytest.fixture
def secrets(made_once, tmp_path):
    return shutil.copytree(made_once, tmp_path / "secrets")


class Deployment:
    """The shipped configuration, with only its paths and its listener changed."""

    def __init__(self, binary, secrets, stack):
        self._binary, self._secrets, self._stack = binary, secrets, stack
        self.channel = f"ep/{load_fleet(secrets / 'fleet').id}/default"
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        config = (CLOUD / "mosquitto" / "mosquitto.conf").read_text()
        for shipped, local in {
            "listener 8883": f"listener {self.port} 127.0.0.1",
            "/mosquitto/secrets": secrets / "broker",
            "/mosquitto/data": secrets / "broker-data",
        }.items():
            assert shipped in config
            config = config.replace(shipped, str(local))
        if os.geteuid() == 0:  # Otherwise it becomes a user who cannot read the test's folder.
            config += f"user {getpass.getuser()}\n"
        self._config = secrets.parent / "mosquitto.conf"
        self._config.write_text(config)

    def start(self):
        command = [self._binary, "-c", str(self._config)]
        self.process = self._stack.enter_context(Child(command, self._config.with_suffix(".log")))

        def listening():
            assert self.process.exit_code is None, self.process.log_tail()
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", self.port)) == 0

        wait_until(listening)

    def login(self, user):
        folder = self._secrets / ("cloud" if user == "@cloud" else f"devices/{user}")
        password = (folder / "broker.password").read_text().strip()
        url = f"mqtts://127.0.0.1:{self.port}"
        return Broker(url, username=user, password=password, ca_file=folder / "ca.crt")

    def connect(self, user, password=None):
        if user and password is None:
            password = self.login(user).password
        client = Client(self.port, self.channel, self._secrets / "ca" / "ca.crt", user, password)
        self._stack.callback(client.close)
        return client


class Client:
    """Speaks MQTT 5, in which the broker says why it refuses."""

    def __init__(self, port, channel, ca_file, user, password):
        self.channel = channel
        self._answers, self._topics = queue.Queue(), queue.Queue()
        self._paho = paho = mqtt.Client(
            mqtt.CallbackAPIVersion.VERSION2, protocol=mqtt.MQTTv5, reconnect_on_failure=False
        )
        paho.on_connect = paho.on_publish = paho.on_subscribe = lambda *a: self._answers.put(a[3])
        paho.on_disconnect = lambda *_: self._answers.put("Disconnected")
        paho.on_message = lambda *a: self._topics.put(a[2].topic.removeprefix(f"{channel}/"))
        paho.tls_set(str(ca_file))
        paho.username_pw_set(user, password)
        paho.connect("127.0.0.1", port)
        paho.loop_start()
        self.verdict = self._answer()

    def publish(self, topic, payload=b"x", retain=False):
        self._paho.publish(f"{self.channel}/{topic}", payload, qos=1, retain=retain)
        return self._answer()

    def subscribe(self, topic_filter):
        self._paho.subscribe(topic_filter, qos=1)
        self._answer()

    def topics_until(self, last):
        topics = [self._topics.get(timeout=TIMEOUT_S)]
        return topics if topics == [last] else topics + self.topics_until(last)

    def close(self):
        self._paho.disconnect()
        self._paho.loop_stop()

    def _answer(self):
        return str(self._answers.get(timeout=TIMEOUT_S))


@pytest.fixture
def deployment(mosquitto_binary, secrets):
    with ExitStack() as stack:
        deployment = Deployment(str(mosquitto_binary), secrets, stack)
        deployment.start()
        yield deployment


@pytest.mark.parametrize("user", ["robot-1", OTHER])
def test_a_snapshot_and_a_patch_arrive_over_tls_with_passwords(deployment, secrets, user):
    weights = {"w": np.random.default_rng(0).standard_normal(50_000, dtype=np.float32)}
    with Publisher(secrets / "fleet", broker=deployment.login("@cloud")) as publisher:
        publisher.publish({"w": -weights["w"]})
        first = publisher.publish(weights)
        with Subscriber(secrets / "devices" / user, broker=deployment.login(user)) as subscriber:
            assert subscriber.wait(first.version - 1, TIMEOUT_S).digest == first.digest
            weights["w"][:10] = 0
            publisher.publish(weights)
            release = subscriber.wait(first.version, TIMEOUT_S)
    assert release.weights["w"].tobytes() == weights["w"].tobytes()


def test_a_wrong_password_and_anonymous_access_are_refused(deployment):
    assert deployment.connect("robot-1").verdict == "Success"
    assert deployment.connect("robot-1", "wrong").verdict == "Not authorized"
    assert deployment.connect("@cloud", deployment.login("robot-1").password).verdict != "Success"
    assert deployment.connect(None).verdict == "Not authorized"


def test_a_device_writes_only_its_own_topic(deployment):
    cloud, robot = deployment.connect("@cloud"), deployment.connect("robot-1")
    cloud.subscribe("#")
    for topic in ("head", "step", "chunk/ab/0", "to/robot-1", f"to/{OTHER}", f"from/{OTHER}"):
        assert robot.publish(topic, retain=True) == "Not authorized", topic
    assert robot.publish("from/robot-1") == "Success"
    assert cloud.topics_until("from/robot-1") == ["from/robot-1"]


def test_a_device_reads_no_other_devices_topics(deployment):
    cloud, robot, other = map(deployment.connect, ("@cloud", "robot-1", OTHER))
    for topic_filter in ("#", f"{robot.channel}/to/{OTHER}", f"{robot.channel}/from/{OTHER}"):
        robot.subscribe(topic_filter)
    other.subscribe("#")
    other.publish(f"from/{OTHER}")
    shared = ["head", "step", "chunk/ab/0"]
    for topic in (*shared, f"to/{OTHER}", "to/robot-1"):
        cloud.publish(topic)

    assert robot.topics_until("to/robot-1") == [*shared, "to/robot-1"]
    assert other.topics_until(f"to/{OTHER}") == [*shared, f"to/{OTHER}"]


def test_no_login_reaches_another_fleets_topics(deployment):
    for user, topic in (("@cloud", "head"), ("robot-1", "from/robot-1")):
        client = deployment.connect(user)
        client.channel = "ep/0123456789abcdef/default"
        assert client.publish(topic) == "Not authorized"


def test_a_revoked_device_loses_its_login_at_a_reload(deployment, secrets):
    password, connected = deployment.login(OTHER).password, deployment.connect(OTHER)
    assert main(["revoke", str(secrets / "fleet"), "bras é/#"]) == 0
    assert make_secrets(secrets).returncode == 0
    deployment.process.send_signal(signal.SIGHUP)

    assert connected._answer() == "Disconnected"
    assert deployment.connect(OTHER, password).verdict == "Not authorized"
    assert deployment.connect("robot-1").verdict == "Success"


def test_an_oversized_packet_ends_the_connection(deployment):
    robot = deployment.connect("robot-1")
    assert robot.publish("from/robot-1", bytes(20_000)) != "Disconnected"
    assert robot.publish("from/robot-1", bytes(70_000)) == "Disconnected"


def test_a_retained_head_survives_a_restart(deployment):
    deployment.connect("@cloud").publish("head", retain=True)
    deployment.process.stop()
    deployment.start()
    robot = deployment.connect("robot-1")
    robot.subscribe(f"{robot.channel}/head")
    assert robot.topics_until("head") == ["head"]


def test_a_renewed_certificate_needs_no_change_on_devices(deployment, secrets):
    before = files_under(secrets / "ca"), files_under(secrets / "devices")
    deployment.process.stop()
    (secrets / "broker" / "server.crt").unlink()
    assert make_secrets(secrets, "--host", "Fleet.example").returncode == 0
    deployment.start()

    assert deployment.connect("robot-1").verdict == "Success"
    assert (files_under(secrets / "ca"), files_under(secrets / "devices")) == before


def test_secrets_are_private_and_a_second_run_only_adds(secrets):
    before = files_under(secrets)
    assert make_secrets(secrets, "--device", "robot-2").returncode == 0

    after, table = files_under(secrets), secrets / "broker" / "passwords"
    assert after[table].removeprefix(before.pop(table)).startswith(b"robot-2:$7$")
    for rewritten in ("broker/acl", "broker/logins.json", "fleet/catalogue.sqlite"):
        del before[secrets / rewritten]
    assert before.items() <= after.items()
    assert secrets / "devices" / "robot-2" / "device.key" in after
    assert not any(path.stat().st_mode & 0o077 for path in (secrets, *secrets.rglob("*")))


@pytest.mark.parametrize(
    ("more", "message"),
    [
        (["--host", "fleet.example"], "does not cover fleet.example"),
        (["--host", "mqtts://fleet.example"], "bare name"),
        (["--encrypt"], "is not encrypted"),
    ],
)
def test_what_existing_secrets_cannot_give_is_refused(secrets, more, message):
    before = files_under(secrets)
    result = make_secrets(secrets, *more)
    assert (result.returncode, files_under(secrets)) == (1, before)
    assert message in result.stderr


@pytest.fixture
def compose():
    for command in (["docker", "compose"], ["docker-compose"]):
        if shutil.which(command[0]):
            version = subprocess.run([*command, "version"], capture_output=True, check=False)
            if version.returncode == 0 and b"version 1." not in version.stdout:
                return command
    missing = pytest.fail if os.environ.get("EDGE_PULSE_REQUIRE_TOOLS") == "1" else pytest.skip
    return missing("Docker Compose 2 or newer is not installed")


def test_the_manual_reloads_the_broker_without_marking_it_as_stopped():
    pages = [CLOUD.parent / "README.md", *(CLOUD.parent / "docs").rglob("*.md")]
    lines = [line for page in pages for line in page.read_text("utf-8").splitlines()]
    signals = [line for line in lines if line.startswith("docker") and " kill " in line]
    assert signals and all(" exec broker kill -HUP 1" in line for line in signals)
    assert "init: true" in (CLOUD / "compose.yaml").read_text()  # process 1 passes it on


def test_the_compose_file_is_valid_and_names_real_files_and_options(compose, secrets):
    files = ["-f", CLOUD / "compose.yaml", "--env-file", secrets / "compose.env"]
    config = json.loads(subprocess.check_output([*compose, *files, "config", "--format", "json"]))

    assert set(config["services"]) == {"broker", "learner", "serve", "robot"}
    [port] = config["services"]["serve"]["ports"]
    assert port["host_ip"] == "127.0.0.1"
    assert f"--listen=0.0.0.0:{port['target']}" in config["services"]["serve"]["command"]
    for service in config["services"].values():
        assert not service["user"].startswith("0:")
        mounts = {
            volume["target"]: volume["source"].replace(str(CLOUD / "secrets"), str(secrets))
            for volume in service["volumes"]
        }
        assert all(Path(source).is_dir() for source in mounts.values())
        if "build" not in service:
            continue
        assert Path(service["build"]["context"], service["build"]["dockerfile"]).is_file()
        command = service["command"]
        _parser(command[0]).parse_args(command)
        for path in (Path(option.split("=")[1]) for option in command if "=/" in option):
            assert Path(mounts[f"/{path.parts[1]}"], *path.parts[2:]).exists()
