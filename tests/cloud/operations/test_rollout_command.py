import json

import msgspec
import numpy as np
import pytest

from edge_pulse import Publisher, Subscriber
from edge_pulse.catalogue.rollouts import RolloutProgress, Settings
from edge_pulse.cli.main import main
from support.paths import GOLDEN_FILES
from support.staged_fleet import StagedFleet
from support.waiting import wait_until


@pytest.fixture
def command(fleet, capsys):
    def run(words, status=0):
        capsys.readouterr()
        try:
            found = main([*words.split(), "--fleet", str(fleet)])
        except SystemExit as exit:
            found = exit.code
        output = "".join(capsys.readouterr())
        assert found == status, output
        return output

    return run


@pytest.fixture
def staged(fleet):
    staged = StagedFleet(folder=fleet)
    yield staged
    staged.database.close()


def test_a_group_goes_first_and_an_operator_can_promote_and_abort(staged, command, enroll):
    enroll("robot-3")
    command("group add lab robot-3")
    assert "Nothing serves" in command("rollout enable --canary-group lab --stages 30% 0.6")
    staged.publish(101)
    assert staged.canaries() == ["robot-3"]
    assert "group 'lab', 30%, 60%, everyone" in command("rollout status")
    command("rollout promote")
    assert staged.running() == [101] * 10
    staged.publish(102)
    staged.canaries()
    command("rollout abort")
    staged.tick(3)
    status = json.loads(command("rollout status --json"))
    assert (status["stable"], status["newest"], staged.running()) == (2, 3, [101] * 10)
    assert [rollout["state"] for rollout in status["rollouts"]] == ["aborted", "promoted"]


@pytest.mark.parametrize(("rollback", "score"), [("rollback", 101), ("rollback --to 1", 100)])
def test_a_rollback_ends_the_rollout_for_good(staged, command, rollback, score):
    staged.publish(101)
    staged.finish()
    staged.publish(102)
    staged.canaries()
    command(rollback)
    for again in (101, 102):
        staged.publish(again)
        staged.tick(3)
        assert (staged.rollout.number, staged.rollout.state) == (2, "aborted")
    assert staged.running() == [score] * 10
    staged.publish(103)
    assert staged.finish().state == "promoted"


@pytest.mark.parametrize(
    ("words", "status", "remedy"),
    [
        ("enable --canary-share 10", 2, "not a share"),
        ("enable --canary-share 0.6", 1, "rising shares"),
        ("enable --canary-group nobody", 1, "no group"),
        ("enable --soak 2h --stage-timeout 30m", 1, "longer than --soak"),
        ("promote", 1, "rollout enable"),
    ],
)
def test_bad_input_names_the_remedy(command, words, status, remedy):
    assert remedy in command(f"rollout {words}", status)


def test_a_channel_staged_while_empty_soaks_on_a_real_device(fleet, broker, enroll, command):
    command("rollout enable --soak 0.1")
    with (
        Publisher(fleet, broker.url) as publisher,
        Subscriber(enroll("robot"), broker.url, report_every_s=0.5) as subscriber,
    ):
        publisher.publish({"weights": np.zeros(4)})
        publisher.publish({"weights": np.ones(4)})
        release = subscriber.wait(newer_than=1, timeout=60)
        assert subscriber.take().digest == release.digest

        def is_promoted():
            subscriber.report_episode(release, 0.0, swapped=True)  # news, so that it reports
            return json.loads(command("rollout status --json"))["stable"] == 2

        wait_until(is_promoted)


def test_format_1_is_read_and_written_unchanged():
    golden = json.loads((GOLDEN_FILES / "rollouts-v1.json").read_text())
    for name, kind in (("settings", Settings), ("progress", RolloutProgress)):
        read = msgspec.json.decode(json.dumps(golden[name]), type=kind)
        assert json.loads(msgspec.json.encode(read)) == golden[name]


def test_a_groups_only_canary_serves_again_once_it_is_unpinned(staged, command, enroll):
    enroll("robot-3")
    command("group add lab robot-3")
    command("rollout enable --canary-group lab")
    staged.publish(101)
    staged.canaries()
    command("pin 1 --device robot-3")
    staged.tick(2)
    assert staged.running() == [100] * 10
    command("unpin --device robot-3")
    assert staged.finish().state == "promoted"


@pytest.mark.parametrize("words", ["rollout status", "rollout status --json"])
def test_a_rejection_cannot_steer_the_terminal(staged, command, words):
    staged.rejections[101] = "limps\x1b[2J\x9b2J\u202e"
    staged.publish(101)
    staged.finish()
    output = command(words)
    assert "limps" in output and output.replace("\n", "").isprintable()


def test_status_writes_nothing(fleet, command):
    before = sorted(fleet.rglob("*"))
    assert "no staged rollouts" in command("rollout status")
    assert sorted(fleet.rglob("*")) == before
