"""`edge-pulse doctor` finds what stops `publish`, `serve` or the agent, and changes no file."""

import json
import os
import shutil
import sqlite3
from contextlib import closing

import pytest

from edge_pulse import EdgePulseError, Publisher, Subscriber
from edge_pulse.cli.main import main
from edge_pulse.keys.enrolment import enroll_device, init_fleet
from edge_pulse.subscribing import records
from edge_pulse_sims.brokers import LocalBroker
from support.models import model


@pytest.fixture(scope="module")
def healthy(tmp_path_factory):
    site = tmp_path_factory.mktemp("folders")
    init_fleet(site / "fleet")
    enroll_device(site / "fleet", "arm", site / "arm")
    with (
        LocalBroker() as broker,
        Publisher(site / "fleet", broker.url) as publisher,
        Subscriber(site / "arm", broker.url) as robot,
    ):
        for seed in (0, 1):
            publisher.publish(model(100, seed=seed))
            robot.wait(seed, 30)
    return site


@pytest.fixture
def site(healthy, tmp_path):
    return shutil.copytree(healthy, tmp_path / "my sité")


@pytest.fixture
def doctor(site, no_broker, capsys):
    def contents():
        return {path: path.is_file() and path.read_bytes() for path in site.rglob("*")}

    def run(status="failure"):
        before, folders = contents(), [f"--fleet={site}/fleet", f"--identity={site}/arm"]
        main(["doctor", "--json", f"--broker={no_broker}", *folders])
        assert contents() == before
        findings = map(json.loads, capsys.readouterr().out.splitlines())
        chosen = (each for each in findings if each["status"] == status and each["check"] != "tcp")
        return "".join("{message} -> {remedy}\n".format(**each) for each in chosen)

    return run


def sql(statement):
    def run(path):
        with closing(sqlite3.connect(path)) as connection, connection:
            connection.execute(statement)

    return run


def overwrite(offset, size=4096):
    def run(path):
        with path.open("r+b") as file:
            file.seek(offset)
            file.write(b"\xa5" * size)

    return run


def swap_kind(path):
    if path.is_dir():
        shutil.rmtree(path)
        path.write_text("x")
    else:
        path.unlink(missing_ok=True)
        path.mkdir()


def test_sound_folders_pass(doctor):
    assert not doctor() and not doctor("warning")
    assert "can serve version 2" in doctor("ok") and "boots version 2" in doctor("ok")


@pytest.mark.parametrize(
    ("file", "damage", "words"),
    [
        ("fleet/catalogue.sqlite", overwrite(0), "restore it from a backup"),
        ("fleet/catalogue.sqlite", overwrite(4096), "restore it from a backup"),
        ("fleet/catalogue.sqlite", lambda path: os.truncate(path, 20_000), "restore it"),
        ("fleet/catalogue.sqlite", sql("DROP TABLE published"), "restore it from a backup"),
        ("fleet/catalogue.sqlite", sql("PRAGMA user_version = 0"), "restore it from a backup"),
        ("fleet/catalogue.sqlite", sql("PRAGMA user_version = 99"), "upgrade edge-pulse"),
        ("fleet/catalogue.sqlite", sql("UPDATE releases SET digest = 5"), "restore it"),
        ("fleet/catalogue.sqlite", swap_kind, "is not a file"),
        ("fleet/leases", swap_kind, "is not a folder"),
        ("fleet/leases/default", swap_kind, "is not a file"),
        ("arm/releases", swap_kind, "is not a folder"),
        ("arm/releases/*/default/lock", swap_kind, "is not a file"),
    ],
)
def test_it_finds_what_stops_a_start_or_a_publish(site, doctor, no_broker, file, damage, words):
    damage(next(site.glob(file)))
    assert words in doctor()
    with (
        pytest.raises(EdgePulseError),
        Subscriber(site / "arm", no_broker),
        Publisher(site / "fleet", no_broker) as publisher,
    ):
        publisher.publish(model(100))


@pytest.mark.parametrize(
    ("file", "damage", "words"),
    [
        ("catalogue", sql("UPDATE blobs SET data = x'00' WHERE version = 2"), "publish again"),
        ("catalogue", sql("INSERT INTO staged VALUES ('default', '{')"), "rollout"),
        ("reports", overwrite(4096), "move it away"),
        ("reports", sql("PRAGMA user_version = 99"), "upgrade edge-pulse"),
    ],
)
def test_it_finds_what_stops_serving(site, doctor, file, damage, words):
    damage(site / f"fleet/{file}.sqlite")
    assert words in doctor()


def test_it_reads_the_log_of_a_crash_and_leaves_it(site, doctor, tmp_path):
    with closing(sqlite3.connect(site / "fleet/catalogue.sqlite", isolation_level=None)) as open_:
        open_.execute("DELETE FROM releases WHERE version = 2")
        crashed = shutil.copytree(site / "fleet", tmp_path / "crashed")
    shutil.copytree(crashed, site / "fleet", dirs_exist_ok=True)
    assert "can serve version 1" in doctor("ok")


def test_it_tells_of_the_devices_store(site, doctor, no_broker, monkeypatch):
    with Subscriber(site / "arm", no_broker):
        assert "a second would not start" in doctor("warning")
    overwrite(200, 8)(max(site.glob("arm/releases/*/default/1-*")))
    assert "is damaged" in doctor("warning") and "boots version 1" in doctor("ok")
    with monkeypatch.context() as newer:
        newer.setattr(records, "RECORD_FORMAT", 2)
        next(site.glob("arm/releases/*/default")).joinpath("trust").write_bytes(
            records.header_for(b"x") + b"x"
        )
    assert "upgrade edge-pulse" in doctor()
