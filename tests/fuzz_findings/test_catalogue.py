"""Damage to catalogue.sqlite that SQLite does not notice, or cannot put into words."""

import sqlite3
from contextlib import closing

import pytest

from edge_pulse.catalogue.database import Database
from edge_pulse.catalogue.schema import CATALOGUE
from edge_pulse.errors import StoreError
from edge_pulse.protocol.messages import NO_BASE
from fuzz.samples import catalogue_file, channel_in, content


@pytest.fixture
def damaged_by(tmp_path):
    """A catalogue of versions 1 to 5, with a value changed as a damaged byte would change it."""
    (tmp_path / CATALOGUE.file).write_bytes(catalogue_file().replace(b"NOT NULL", b" " * 8))
    with closing(Database.open(tmp_path)) as database:

        def damage(statement):
            database.run(statement)
            return channel_in(database).releases

        yield damage


def test_a_schema_that_is_not_text(tmp_path):
    damaged = catalogue_file().replace(b"CREATE TABLE blobs", b"CREATE \xffABLE blobs")
    (tmp_path / CATALOGUE.file).write_bytes(damaged)
    with pytest.raises(StoreError, match="restore it from a backup"):
        Database.open(tmp_path)
    with closing(sqlite3.connect(":memory:")) as connection:
        connection.deserialize(damaged)
        with pytest.raises(StoreError, match="restore it from a backup"):
            channel_in(Database(connection, "the sample")).releases.newest()


@pytest.mark.parametrize(
    "statement",
    [
        "UPDATE floors SET version = NULL",
        "UPDATE releases SET version = NULL WHERE version = 2",
        "UPDATE releases SET digest = 'text'",
        "UPDATE releases SET patch_bytes = x'01'",
    ],
)
def test_a_value_of_another_type(damaged_by, statement):
    with pytest.raises(StoreError, match="restore it from a backup"):
        damaged_by(statement).add(lambda _: content(6))


def test_a_blob_of_another_type_does_not_stop_new_releases(damaged_by):
    releases = damaged_by("UPDATE blobs SET data = NULL")
    with pytest.raises(StoreError, match="publish again"):
        releases.route(NO_BASE, 5)
    assert releases.add(lambda _: content(6)).version == 6


@pytest.mark.parametrize("then", ["route", "add"])
def test_a_history_without_a_snapshot_still_serves_and_grows(damaged_by, then):
    releases = damaged_by("UPDATE releases SET snapshot_bytes = NULL")
    if then == "route":
        assert releases.route(content(4).digest, 5).digest == content(5).digest
    else:
        assert releases.add(lambda _: content(6)).version == 6
