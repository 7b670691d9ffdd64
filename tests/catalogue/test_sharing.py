"""Several processes and channels on one fleet folder."""

import json
import sqlite3
import threading
from contextlib import closing

import pytest

from edge_pulse import Publisher, Subscriber, codec
from edge_pulse.catalogue.catalogue import Catalogue
from edge_pulse.catalogue.channel import Channel
from edge_pulse.catalogue.database import Database
from edge_pulse.cli.main import main
from support.models import model, same_bits, trained
from support.staged_fleet import StagedFleet


def is_locked(fleet):
    with closing(sqlite3.connect(fleet / "catalogue.sqlite", timeout=0)) as sql:
        try:
            sql.execute("BEGIN IMMEDIATE")
        except sqlite3.OperationalError:
            return True
    return False


def before_each_encoding(monkeypatch, action):
    encode, nested = codec.encode, []

    def spied(*arguments, **options):
        # Another thread encodes too, at moments of its own.
        if not nested and threading.current_thread() is threading.main_thread():
            nested.append(True)
            action()
            nested.clear()
        return encode(*arguments, **options)

    monkeypatch.setattr(codec, "encode", spied)


def kept(fleet, capsys):
    capsys.readouterr()
    assert main(["history", f"--fleet={fleet}", "--json", "--limit=1000"]) == 0
    return sum(each["is_kept"] for each in json.loads(capsys.readouterr().out)["releases"])


@pytest.mark.parametrize("command", [None, "pin 1", "rollback", "rollout enable"])
def test_nothing_is_encoded_under_the_write_lock(fleet, no_broker, monkeypatch, command):
    locked = []
    with Publisher(fleet, no_broker) as publisher:
        if command is None:
            before_each_encoding(monkeypatch, lambda: locked.append(is_locked(fleet)))
        for seed in range(2):
            publisher.publish(model(100, seed))
    if command:
        before_each_encoding(monkeypatch, lambda: locked.append(is_locked(fleet)))
        assert main([*command.split(), f"--fleet={fleet}"]) == 0
    assert locked and not any(locked)


@pytest.mark.parametrize("overtakings", [1, 100])
def test_a_release_that_is_overtaken_while_it_is_encoded_still_follows_on(
    fleet, enroll, broker, monkeypatch, overtakings
):
    def overtake():
        if len(others) < overtakings and not is_locked(fleet):
            others.append(fast.publish(model(100, seed=len(others) + 2)))

    others, weights = [], model(100, seed=1)
    with Publisher(fleet, broker.url) as fast, Publisher(fleet, broker.url) as slow:
        fast.publish(model(100))
        with monkeypatch.context() as patched:
            before_each_encoding(patched, overtake)
            receipt = slow.publish(weights)
        assert 0 < len(others) < 10 and receipt.version == len(others) + 2
        with Publisher(fleet, broker.url) as with_nothing_in_memory:
            assert same_bits(with_nothing_in_memory.latest.weights, weights)
        with Subscriber(enroll("arm"), broker.url) as robot:
            assert robot.wait(receipt.version - 1, 60).digest == receipt.digest


def test_retention_belongs_to_the_channel(fleet, no_broker, capsys):
    def publish(count, channel="default", **retention):
        weights = model(20)
        with Publisher(fleet, no_broker, channel, **retention) as publisher:
            for _ in range(count):
                publisher.publish(weights := trained(weights, share=1))

    publish(130, history=200)
    publish(1, "other", history=2)
    publish(1, history_bytes=2**20)
    publish(1)
    assert kept(fleet, capsys) == 132
    publish(4, history=2)
    publish(4)
    assert kept(fleet, capsys) <= 4


def test_a_long_history_with_no_stored_retention_stays_long(fleet, no_broker, capsys):
    weights = model(20)
    with Publisher(fleet, no_broker, history=200) as publisher:
        for _ in range(130):
            publisher.publish(weights := trained(weights, share=1))
    with closing(sqlite3.connect(fleet / "catalogue.sqlite")) as sql:
        sql.execute("DROP TABLE retention")  # as release 0.1.0 leaves it
    with Publisher(fleet, no_broker) as publisher:
        for _ in range(70):
            publisher.publish(weights := trained(weights, share=1))
    assert 130 <= kept(fleet, capsys) <= 130 + 32


def test_opening_a_released_folder_writes_nothing(tmp_path):
    """Or an upgrade on a full disk would stop `serve`."""
    path = tmp_path / "catalogue.sqlite"
    Database.open(tmp_path).close()
    with closing(sqlite3.connect(path)) as sql:
        sql.executescript("DROP TABLE IF EXISTS retention; DROP TABLE IF EXISTS rollbacks")
    released = path.read_bytes()
    Database.open(tmp_path).close()
    assert path.read_bytes() == released


def test_changes_on_another_channel_do_not_starve_a_rollout(tmp_path, monkeypatch):
    staged, other = StagedFleet(folder=tmp_path), Channel(Catalogue.open(tmp_path), "other")
    staged.publish(101)
    before_each_encoding(monkeypatch, lambda: other.change(lambda: None))
    staged.tick(2)
    assert staged.rollout.candidate == 2
