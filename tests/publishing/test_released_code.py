"""Real robots and publishers of release 0.1.0, in one fleet with this code."""

import re
import sqlite3
from contextlib import closing

import ml_dtypes
import numpy as np
import pytest

from edge_pulse import Publisher, Subscriber
from edge_pulse.cli.main import main
from edge_pulse.version import VERSION
from edge_pulse_cloud.status.text import status_lines
from edge_pulse_cloud.status.view import FleetView
from support.models import model, same_bits, trained
from support.paths import ROOT
from support.released import Released
from support.waiting import wait_until


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    return Released(tmp_path_factory.mktemp("released"))


def test_the_reported_version_is_the_packages():
    assert (
        re.search(r'^version = "(.*)"', (ROOT / "pyproject.toml").read_text(), re.M)[1] == VERSION
    )


def test_an_old_robot_follows_releases_that_were_stored_in_format_3(
    released, fleet, enroll, broker
):
    folder, weights = enroll("arm"), model()
    with Publisher(fleet, broker.url) as publisher:
        publisher.publish(weights)
        with Subscriber(folder, broker.url) as upgraded:
            publisher.wait(publisher.publish(weights := trained(weights)))
            assert upgraded.wait(1, 60)
        publisher.publish(weights := trained(weights))
        with released.robot(folder, broker.url) as downgraded:
            assert downgraded.wait_for("holds", version=3)["snapshots"] == 0
            wait_until(lambda: FleetView(fleet).status().devices[0].software == "0.1.0")
            publisher.publish(trained(weights))
            assert downgraded.wait_for("holds", version=4)["snapshots"] == 0
            assert "cannot apply" not in downgraded.log.read_text()
        publisher.close(timeout=0)
    assert " 0.1.0 " in status_lines(FleetView(fleet).status())[-1]


def test_an_old_process_can_serve_what_this_code_publishes(released, fleet, enroll, broker):
    weights = model()
    with released.serve(fleet, broker.url) as server:
        server.wait_for("open")
        with (
            Publisher(fleet, broker.url) as publisher,
            released.robot(enroll("old"), broker.url) as old,
            Subscriber(enroll("new"), broker.url) as new,
        ):
            for version in (1, 2, 3):
                publisher.publish(weights := trained(weights))
                assert old.wait_for("holds", version=version)["snapshots"] == 1
                assert new.wait(version - 1, 60) and new.stats.snapshots == 1


def stored_formats(fleet, kind):
    query = "SELECT data FROM blobs WHERE kind = ? AND part = 0 ORDER BY version"
    with closing(sqlite3.connect(fleet / "catalogue.sqlite")) as sql:
        return [data[1] for (data,) in sql.execute(query, [kind])]


def published(fleet, url, *releases):
    with Publisher(fleet, url) as publisher:
        for weights in releases:
            publisher.publish(weights)
        publisher.close(timeout=0)


def test_an_old_robot_sits_out_float8_and_then_takes_a_patch(released, fleet, enroll, broker):
    weights, folder = model(), enroll("old")
    with Publisher(fleet, broker.url) as publisher:
        publisher.publish(weights)
        publisher.publish(weights := trained(weights))
        with released.robot(folder, broker.url) as old:
            old.wait_for("holds", version=2)
            small = {"small": np.ones(100, ml_dtypes.float8_e4m3fn)}
            delivery = publisher.wait(publisher.publish(weights | small))
            assert "upgrade it" in delivery.reasons["old"]
            publisher.publish(trained(weights))
            assert old.wait_for("holds", version=4)["snapshots"] == 1
            assert [event["version"] for event in old.events("holds")] == [2, 4]
        publisher.close(timeout=0)


def test_an_old_server_catches_up_with_the_next_release_after_format_3(
    released, fleet, enroll, broker
):
    published(fleet, broker.url, weights := model(), weights := trained(weights))
    assert stored_formats(fleet, "patch") == [3]
    with released.serve(fleet, broker.url) as server:
        server.wait_for("open")
        published(fleet, broker.url, weights := trained(weights), trained(weights))
        with released.robot(enroll("old"), broker.url) as old:
            old.wait_for("holds", 30, version=4)
    assert stored_formats(fleet, "snapshot") == [2, 2]


def test_an_old_trainer_can_publish_after_format_3(released, fleet, enroll, broker):
    with Publisher(fleet, broker.url) as publisher, Subscriber(enroll("a"), broker.url) as robot:
        publisher.publish(weights := model())
        publisher.wait(publisher.publish(weights := trained(weights)))
        assert stored_formats(fleet, "patch") == [3]
        released.publish(fleet, broker.url, weights := trained(weights))
        assert same_bits(robot.wait(2, 60).weights, weights)


def test_a_pinned_release_is_kept_in_a_format_that_an_old_server_reads(fleet, no_broker):
    on_grid = np.rint(model(20_000)["layer.weight"] * 4) / 64
    published(fleet, no_broker, {"w": on_grid})
    assert stored_formats(fleet, "snapshot") == [3]
    assert main(["pin", "1", f"--fleet={fleet}"]) == 0
    assert stored_formats(fleet, "kept") == [2]
