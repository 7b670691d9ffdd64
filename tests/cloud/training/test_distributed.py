import json
import os
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

from edge_pulse import Publisher, Subscriber
from edge_pulse.cli.main import main
from edge_pulse.errors import EdgePulseError
from edge_pulse_cloud.broadcast import WeightBroadcast
from edge_pulse_cloud.training import checkpoints
from support.paths import ROOT

SMALL = "--hidden-sizes 8 --envs 2 --rollout-steps 32 --minibatch-size 16 --epochs 2 --device cpu"
TOY = "support.toy_tasks:Target-v0"


@contextmanager
def python_module(*arguments, stderr=None):
    path = os.pathsep.join(filter(None, [str(ROOT / "tests"), os.environ.get("PYTHONPATH")]))
    with subprocess.Popen(
        [sys.executable, "-m", *map(str, arguments)],
        env=os.environ | {"PYTHONPATH": path, "GLOO_SOCKET_IFNAME": "lo"},
        stdout=subprocess.PIPE,
        stderr=stderr,
        text=True,
    ) as process:
        try:
            yield process
        finally:
            process.terminate()  # torchrun passes it on to its ranks.


def test_two_ranks_resume_train_publish_and_stop_together(fleet, enroll, broker, capsys):
    train = ["train", TOY, "--fleet", str(fleet), "--broker", broker.url, "--json", *SMALL.split()]
    assert main([*train, "--steps", "32"]) == 0
    torchrun = ["support.loopback_torchrun", "--nproc-per-node", 2, "-m", "edge_pulse"]

    with (
        Subscriber(enroll("robot"), broker=broker.url) as subscriber,
        python_module(
            *torchrun, *train, "--steps", 10**9, "--resume", stderr=subprocess.PIPE
        ) as run,
    ):
        lines = [run.stdout.readline() for _ in range(4)]
        assert all(lines), run.stderr.read()
        launcher = psutil.Process(run.pid)
        ranks = {child.environ().get("RANK"): child for child in launcher.children()}
        assert {
            connection.laddr.ip
            for process in (launcher, *ranks.values())
            for connection in process.net_connections()
            if connection.status == psutil.CONN_LISTEN
        } == {"127.0.0.1"}
        assert subscriber.wait(newer_than=json.loads(lines[-1])["version"] - 1, timeout=120)
        ranks["1"].send_signal(signal.SIGTERM)
        *updates, done = map(json.loads, [*lines, *run.stdout])
        log = run.stderr.read()
        assert run.wait(120) == 0, log
        # The ranks compare their weights after each update, and would have said so.
        assert "drift" not in log
        assert [u["step"] for u in updates] == list(range(32, done["step"] + 1, 32))
        assert done["stopped"]

        with Publisher(fleet, broker=broker.url):
            release = subscriber.wait(newer_than=done["version"] - 1, timeout=120)
    saved = checkpoints.load(Path(done["checkpoint"])).learner["model"]
    assert release.digest == done["digest"]
    for name, array in release.weights.items():
        np.testing.assert_array_equal(array, saved[f"actor.{name}"])
    assert saved["observation_moments.count"] == done["step"]

    capsys.readouterr()
    assert main([*train, "--steps", str(done["step"] + 1), "--resume"]) == 0
    assert json.loads(capsys.readouterr().out.splitlines()[-1])["step"] == done["step"] + 32


def test_the_broadcast_and_the_learner_between_two_ranks(tmp_path):
    with python_module("support.rank_checks", tmp_path / "store") as ranks:
        output = ranks.communicate()[0]

    assert ranks.returncode == 0
    assert output.count("check_") == 2 * 7


def test_a_broadcast_needs_a_process_group():
    with pytest.raises(EdgePulseError, match="call init_process_group"):
        WeightBroadcast()(torch.nn.Linear(1, 1))


def test_options_that_need_a_lone_process_are_refused(fleet, no_broker, monkeypatch, capsys):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    train = ["train", TOY, "--fleet", str(fleet), "--broker", no_broker, "--steps", "1"]

    assert main([*train, "--device", "cuda:0"]) == 1
    assert "every rank on one GPU" in capsys.readouterr().err
    assert main([*train, "--from-fleet"]) == 1
    assert "without torchrun" in capsys.readouterr().err
