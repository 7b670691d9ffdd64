"""What the views say of a release after more than one rollback."""

import json

from edge_pulse import Publisher
from edge_pulse_cloud.status.view import FleetView
from support.models import model
from support.waiting import wait_until


def test_a_second_rollback_leaves_the_newest_release_withdrawn(fleet, publish, command):
    publish(1, 2, 3)
    command("rollback", "--reason", "it limps")
    command("rollback", "--reason", "so does this")
    held_back = FleetView(fleet).status().held_back
    assert held_back.state == "withdrawn" and held_back.reason.endswith("v3 to v2: it limps")


def test_an_undone_promotion_stays_so_after_a_retry(fleet, broker, publish, command):
    def rollouts():
        return json.loads(command("rollout", "status", "--json"))["rollouts"]

    def promote(number):
        wait_until(lambda: len(rollouts()) == number)
        command("rollout", "promote")

    publish(1)
    command("rollout", "enable")
    with Publisher(fleet, broker.url) as publisher:
        publisher.publish(model(10))
        promote(1)
        command("rollback", "--reason", "it limps")
        command("rollout", "retry")
        promote(2)
    assert [each["state"] for each in rollouts()] == ["promoted", "rolled_back"]
    assert rollouts()[1]["undone_by"]["reason"] == "it limps"
