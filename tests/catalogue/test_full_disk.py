"""The fleet folder on a file system that is really full."""

import json
import re
import sqlite3
import subprocess
import sys
from contextlib import closing
from urllib.request import urlopen

import numpy as np
import pytest

from edge_pulse import Publisher, Subscriber
from edge_pulse.catalogue.catalogue import Catalogue
from edge_pulse.catalogue.channel import Channel
from edge_pulse.catalogue.room import has_room
from edge_pulse.cli.main import main
from edge_pulse.errors import StoreError
from edge_pulse.keys.enrolment import init_fleet
from support.commands import Command
from support.fleet_status import reported
from support.models import model
from support.small_disk import small_disk
from support.waiting import wait_until

KILLED_PUBLISHER = """
import os, sys, numpy, edge_pulse
edge_pulse.Publisher(*sys.argv[1:]).publish({"w": numpy.ones(4)})
os._exit(0)
"""


@pytest.fixture
def disk(tmp_path):
    with small_disk(tmp_path / "disk") as mounted:
        yield mounted


@pytest.fixture
def fleet(disk, no_broker):
    init_fleet(folder := disk.path / "fleet")
    with Publisher(folder, no_broker) as publisher:
        publisher.publish(model(100))
    return folder


def retention_of(fleet):
    with Catalogue.read_only(fleet) as catalogue:
        return Channel(catalogue, "default").releases.retention().releases


def test_serve_starts_names_the_disk_and_writes_again_once_there_is_room(
    disk, fleet, enroll, broker, tmp_path, capsys
):
    def run(*arguments):
        return main([*map(str, arguments), f"--fleet={fleet}"]), "".join(capsys.readouterr())

    arm, url = enroll("arm"), f"--broker={broker.url}"
    np.savez(tmp_path / "next.npz", w=np.ones(4))
    assert not [*fleet.glob("*-wal"), *fleet.glob("*-shm")]
    disk.fill()
    arguments = ["serve", f"--fleet={fleet}", url, "--history=7", "--listen=127.0.0.1:0"]
    with Command(arguments, tmp_path) as serve, Subscriber(arm, broker.url) as robot:
        wait_until(lambda: "is full" in serve.stderr)
        assert robot.wait(timeout=30).version == 1
        publish = "publish", tmp_path / "next.npz", url, "--wait=0"
        for command, status in ((["status"], 0), (["history"], 0), (publish, 1)):
            found, said = run(*command)
            assert found == status and "is full" in said and "backup" not in said, said
        dashboard = wait_until(lambda: re.search(r"dashboard at (\S+)", serve.stderr))[1]
        with urlopen(f"{dashboard}status.json") as answer:
            assert json.load(answer)["is_disk_full"]

        disk.free()
        wait_until(lambda: reported(fleet)["arm"]["held"] and retention_of(fleet) == 7)
        assert run(*publish)[0] == 0 and robot.wait(1, 30).version == 2
        assert "is full" not in run("status")[1] and "backup" not in serve.stderr


@pytest.mark.parametrize("trouble", ["no inodes", "a log without its index"])
def test_all_that_was_stored_is_served(disk, fleet, enroll, broker, no_broker, trouble):
    arm, version = enroll("arm"), 1
    if trouble != "no inodes":
        subprocess.run([sys.executable, "-c", KILLED_PUBLISHER, fleet, no_broker], check=True)
        for index in fleet.glob("*-shm"):
            index.unlink()
        version = 2
    disk.fill(files=trouble == "no inodes")
    with Publisher(fleet, broker.url) as publisher, Subscriber(arm, broker.url) as robot:
        assert robot.wait(timeout=30).version == version
        with pytest.raises(StoreError, match="is full"):
            publisher.publish(model(100, seed=1))
        disk.free()
        assert publisher.publish(model(100, seed=1)).version == version + 1
        robot.wait(version, 30)
    with closing(sqlite3.connect(fleet / "catalogue.sqlite")) as sql:
        assert sql.execute("PRAGMA integrity_check").fetchall() == [("ok",)]


def test_a_release_that_does_not_fit_gives_its_room_back(fleet, no_broker):
    with Publisher(fleet, no_broker) as publisher:
        with pytest.raises(StoreError, match="is full"):
            publisher.publish({"w": np.random.default_rng(0).random(10**6)})
        assert has_room(fleet)
        assert publisher.publish(model(100, seed=1)).version == 2


def test_doctor_names_the_disk(disk, fleet, broker, capsys):
    disk.fill()
    assert main(["doctor", f"--fleet={fleet}", f"--broker={broker.url}"]) == 1
    said = capsys.readouterr().out
    assert "is full" in said and "1 failed" in said and "backup" not in said
    disk.free()
    subprocess.run(["mount", "-o", "remount,ro", disk.path], check=True)
    assert main(["doctor", f"--fleet={fleet}", f"--broker={broker.url}"]) == 1
    said = capsys.readouterr().out
    assert "Read-only file system" in said and "can serve version 1" in said


@pytest.mark.skipif(sys.version_info < (3, 11), reason="it needs SQLite's error codes")
def test_a_fleet_is_read_under_a_quota_that_free_room_does_not_show(tmp_path, no_broker):
    script = """
import resource, sys
from edge_pulse.cli.main import main
resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
sys.exit(main(["history", "--fleet", sys.argv[1]]))
"""
    init_fleet(folder := tmp_path / "fleet")
    with Publisher(folder, no_broker) as publisher:
        publisher.publish(model(100))
    done = subprocess.run([sys.executable, "-c", script, folder], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
