import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import sys

import numpy as np
import psutil
import pytest

from edge_pulse import Broker, Publisher, Subscriber
from edge_pulse.cli.main import main
from edge_pulse_sims.brokers import LocalBroker
from edge_pulse_sims.demo.plan import MIN_STEPS, OUTAGE_ROBOT, ROBOT_LINKS
from edge_pulse_sims.demo.record import Update
from edge_pulse_sims.demo.run import DemoRun, stored_digest
from edge_pulse_sims.demo.session import new_run_folder
from edge_pulse_sims.demo.upstream import Upstream
from support.waiting import wait_until


@contextlib.contextmanager
def demo(folder, *options, **environment):
    with subprocess.Popen(
        [sys.executable, "-m", "edge_pulse", "demo", *options],
        cwd=folder,
        env=os.environ | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        # A shell starts background jobs with Ctrl-C ignored, and children would inherit that.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def children_once_started(process):
    for line in process.stdout:
        if "starting:" in line:
            return psutil.Process(process.pid).children(recursive=True)
    pytest.fail("the demo ended before it started its processes")


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def events(path, name):
    return [e for e in map(json.loads, path.read_text().splitlines()) if e["event"] == name]


def test_a_short_run_on_the_embedded_broker_ends_with_identical_robots(tmp_path):
    folder = tmp_path / "mes démos"
    folder.mkdir()
    with demo(folder, f"--steps={MIN_STEPS}", "--speed=30", PATH=str(folder)) as process:
        output, _ = process.communicate()

    assert process.returncode == 0, output
    assert "through amqtt" in output
    assert [path.name for path in folder.iterdir()] == ["demo-output"]
    run = folder / "demo-output" / "run-1"
    updates = events(run / "logs" / "learner.jsonl", "update")
    for name in ROBOT_LINKS:
        episodes = events(run / "logs" / f"{name}.jsonl", "episode")
        assert [episodes[0]["version"], episodes[-1]["version"]] == [1, updates[-1]["version"]]
        assert stored_digest(run / name) == updates[-1]["digest"]
    received = events(run / "logs" / f"{OUTAGE_ROBOT}.jsonl", "received")
    assert any(event["kind"] == "snapshot" and event["version"] > 1 for event in received)
    assert re.search(r"PULSE paper's format, action error 0\.01 +[\d,]+", output)
    assert updates[-1]["digest"][:12] in (run / "report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("number", "exit_code"), [(signal.SIGINT, 130), (signal.SIGTERM, 143), (signal.SIGKILL, -9)]
)
def test_a_signal_leaves_no_process_behind(tmp_path, number, exit_code):
    with demo(tmp_path) as process:
        children = children_once_started(process)
        assert len(children) >= 5
        process.send_signal(number)
        assert "Traceback" not in process.stdout.read()
        assert process.wait() == exit_code
    wait_until(lambda: not any(map(is_alive, children)))


def test_a_crashed_agent_ends_the_run_by_name_and_leaves_no_process_behind(tmp_path):
    with demo(tmp_path) as process:
        children = children_once_started(process)
        next(child for child in children if "robot-3" in " ".join(child.cmdline())).kill()
        assert "robot-3 was ended by signal 9; see " in process.stdout.read()
        assert process.wait() == 1
    wait_until(lambda: not any(map(is_alive, children)))


def test_a_stale_or_damaged_device_fails_the_comparison(
    broker, fleet, enroll, tmp_path, monkeypatch, capsys
):
    devices = {name: enroll(name) for name in ROBOT_LINKS}
    with Publisher(fleet, broker=broker.url) as publisher:
        for names in (["robot-2"], ["robot-1", "robot-3"]):
            receipt = publisher.publish({"w": np.full(4, len(names), np.float32)})
            for name in names:
                with Subscriber(devices[name], broker=broker.url) as subscriber:
                    subscriber.wait(newer_than=receipt.version - 1, timeout=30)
        for stored in devices["robot-3"].rglob(f"*{receipt.digest}*"):  # The spare copy too.
            stored.write_bytes(stored.read_bytes()[:-1])

        def compare_these_devices(run):
            run.record.updates.append(Update(0, receipt.version, receipt.digest, 0, None, 1))
            for robot in run.record.robots:
                robot.stored_digest = stored_digest(devices[robot.name])

        monkeypatch.setattr(DemoRun, "run", compare_these_devices)
        assert main(["demo", f"--broker={broker.url}", f"--out={tmp_path}"]) == 1

    assert "version 2, is not on robot-2, robot-3." in capsys.readouterr().out
    assert (tmp_path / "run-1" / "report.html").read_text(encoding="utf-8").count("DIFFERS") == 2


def test_each_run_gets_a_new_folder_and_leaves_the_others_alone(tmp_path):
    (new_run_folder(tmp_path) / "report.html").write_text("first")
    (tmp_path / "run-7").touch()
    (tmp_path / "run-best").mkdir()
    assert new_run_folder(tmp_path) == tmp_path / "run-8"
    assert (tmp_path / "run-1" / "report.html").read_text() == "first"


@pytest.mark.parametrize(
    ("option", "explanation"),
    [
        ("--broker=127.0.0.1:{port}", "bad broker URL"),
        ("--broker=mqtt://me:secret@127.0.0.1:{port}", "cannot use the broker at"),
        ("--broker=mqtts://127.0.0.1:{port}", "cannot use TLS"),
        ("--username=me", "add --broker"),
        ("--out={folder}/file", "choose another with --out"),
    ],
)
def test_bad_options_are_explained_before_anything_is_made(tmp_path, capsys, option, explanation):
    (tmp_path / "file").touch()
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        option = option.format(port=not_listening.getsockname()[1], folder=tmp_path)
        assert main(["demo", f"--out={tmp_path}", option]) == 1

    error = capsys.readouterr().err
    assert explanation in error
    assert "secret" not in error
    assert [path.name for path in tmp_path.iterdir()] == ["file"]


def test_a_refused_login_is_explained(mosquitto_binary, tmp_path, capsys):
    with LocalBroker("mosquitto", "allow_anonymous false") as broker:
        assert main(["demo", f"--broker={broker.url}", f"--out={tmp_path}"]) == 1
    assert "check the username and password" in capsys.readouterr().err


def test_a_link_takes_the_place_of_only_the_host_and_port():
    upstream = Upstream(Broker("ws://me:p%40ss@[::1]:9001/mqtt?a=1"), "a broker")
    assert upstream.url_through(5) == "ws://me:p%40ss@127.0.0.1:5/mqtt?a=1"


def test_video_without_a_renderer_fails_before_the_run(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("MUJOCO_GL", "none-such")
    assert main(["demo", "--video", f"--out={tmp_path}"]) == 1
    assert "libosmesa6" in capsys.readouterr().err
    assert not any(tmp_path.iterdir())


def test_a_missing_extra_gives_the_install_line(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "torch", None)
    assert main(["demo"]) == 1
    assert 'pip install ".[cloud,sims]"' in capsys.readouterr().err
