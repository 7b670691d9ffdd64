"""Real robots and publishers of release 0.1.0, in one fleet with this code."""

import re

import pytest

from edge_pulse import Publisher, Subscriber
from edge_pulse.version import VERSION
from edge_pulse_cloud.status.text import status_lines
from edge_pulse_cloud.status.view import FleetView
from support.models import model, trained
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
