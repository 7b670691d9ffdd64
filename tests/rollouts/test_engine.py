import pytest

from edge_pulse.errors import EdgePulseError
from edge_pulse.rollouts import controls
from support.staged_fleet import TICK_S, StagedFleet


def test_a_good_release_widens_by_stages_across_restarts():
    fleet, reach = StagedFleet(), []
    fleet.publish(101)
    while 10 not in reach:
        fleet.restart()
        fleet.tick()
        reach.append(fleet.running().count(101))
        assert len(reach) < 100
    assert list(dict.fromkeys(reach)) == [0, 2, 5, 10]
    decisions = ["rollout_started", "rollout_widened", "rollout_widened", "rollout_promoted"]
    assert fleet.audit()[1:] == [("rollout", decision, 2) for decision in decisions]
    assert [notice.event for notice in fleet.notices] == decisions


@pytest.mark.parametrize(
    ("score", "falls", "reason"), [(70, False, "70 against 100"), (101, True, "100% against 0%")]
)
def test_a_worse_release_reaches_only_canaries_and_is_not_tried_again(score, falls, reason):
    fleet = StagedFleet()
    fleet.publish(score, falls)
    end = fleet.finish()
    assert (end.state, fleet.running()) == ("rolled_back", [100] * 10)
    assert reason in end.reason
    assert fleet.ran[score] == set(end.canaries) and len(end.canaries) == 2
    fleet.publish(score, falls)
    changes = fleet.connection.total_changes
    fleet.tick(5)
    assert fleet.connection.total_changes == changes
    fleet.control(controls.retry)
    assert fleet.until(lambda rollout: rollout.number == 2).candidate == 3


def test_one_rejection_rolls_back():
    fleet = StagedFleet()
    fleet.publish(101)
    fleet.rejections[101] = "its actions are not finite"
    assert fleet.finish().reason.endswith("rejected it: its actions are not finite")
    assert fleet.running() == [100] * 10


def test_a_stream_of_releases_does_not_starve_a_rollout():
    fleet = StagedFleet()
    fleet.publish(101)
    fleet.tick()
    for score in range(102, 202):  # more than the history keeps
        fleet.publish(score)
    assert (fleet.finish().state, fleet.running()) == ("promoted", [101] * 10)
    assert (fleet.finish().baseline, fleet.running()) == (2, [201] * 10)


def test_silent_canaries_are_replaced():
    fleet = StagedFleet()
    fleet.publish(101)
    fleet.silent = set(fleet.canaries())
    replaced = fleet.until(lambda rollout: not fleet.silent & set(rollout.canaries))
    assert (replaced.stage, len(replaced.canaries)) == (1, 2)
    assert {fleet.score_of(name) for name in fleet.silent} == {100}
    assert fleet.finish().state == "promoted"


def test_a_release_that_silences_robots_is_not_led_through_the_fleet():
    fleet = StagedFleet(stage_timeout_s=900)
    fleet.publish(101)
    end = fleet.until(lambda rollout: fleet.silent.update(rollout.canaries) or not rollout.is_open)
    assert end.state == "rolled_back" and "timed out" in end.reason
    assert len(fleet.silent) == 4


@pytest.mark.parametrize("how", ["pinned", "revoked"])
def test_pinned_and_revoked_canaries_are_replaced_at_once(how):
    fleet = StagedFleet()
    fleet.publish(101)
    gone = fleet.canaries()[0]
    if how == "revoked":
        fleet.names.remove(gone)
    else:
        fleet.pin("device", gone, 2)
    fleet.tick()
    assert gone not in fleet.rollout.canaries and len(fleet.rollout.canaries) == 2


def test_without_returns_it_times_out_unless_it_soaks():
    fleet = StagedFleet(stage_timeout_s=300)
    fleet.episodes_per_tick = 0
    fleet.publish(101)
    assert "--soak" in fleet.finish().reason and not fleet.ran[101]

    fleet = StagedFleet(soak_s=100)
    fleet.episodes_per_tick = 0
    fleet.publish(101)
    end = fleet.finish()
    assert end.state == "promoted" and 200 <= end.ended_at - end.started_at <= 200 + 6 * TICK_S


def test_downtime_of_the_service_is_nobodys_silence():
    fleet = StagedFleet()
    fleet.publish(101)
    canaries = fleet.canaries()
    fleet.now += 86_400
    fleet.restart()
    fleet.engine.turn(fleet.now)
    assert fleet.rollout.canaries == canaries
    assert fleet.finish().state == "promoted"


@pytest.mark.parametrize("robots", [1, 2])
def test_tiny_fleets_have_one_canary(robots):
    fleet = StagedFleet(robots)
    fleet.publish(70)
    assert (fleet.finish().state, len(fleet.ran[70])) == ("rolled_back", 1)
    fleet.publish(101)
    assert fleet.finish().state == "promoted"


def test_a_channel_pin_pauses_the_rollout_and_its_timeout():
    fleet = StagedFleet(stage_timeout_s=300)
    fleet.publish(101)
    fleet.canaries()
    fleet.pin("channel", "", 1)
    fleet.tick(40)
    assert (fleet.rollout.state, fleet.running()) == ("paused", [100] * 10)
    with pytest.raises(EdgePulseError, match="unpin"):
        fleet.control(controls.promote)
    fleet.channel.change(lambda: fleet.channel.clear("channel"))
    assert (fleet.finish().state, fleet.running()) == ("promoted", [101] * 10)


def test_disabling_does_not_let_a_failed_release_out():
    fleet = StagedFleet()
    fleet.publish(70)
    fleet.canaries()
    fleet.control(controls.disable)
    assert (fleet.rollout.state, fleet.running()) == ("aborted", [100] * 10)
    fleet.publish(101)
    assert fleet.running() == [101] * 10


def test_it_says_how_many_episodes_a_canary_lacks():
    fleet = StagedFleet()
    fleet.publish(101)
    fleet.canaries()
    fleet.episodes_per_tick = 4
    fleet.tick()
    assert fleet.rollout.figures.candidate_episodes == 8
    assert fleet.rollout.reason.endswith("each reach episode 5 on it (0 of the 2 needed)")


def test_an_outage_does_not_spread_a_doubtful_release():
    fleet = StagedFleet()
    fleet.publish(89)
    fleet.until(lambda rollout: "to be sure" in rollout.reason)
    fleet.now += 86_400
    fleet.restart()
    fleet.tick(2)
    assert fleet.running().count(89) == 4


def test_no_stage_is_skipped_because_the_canaries_report_first_after_an_outage():
    fleet = StagedFleet()
    fleet.publish(101)
    fleet.silent = set(fleet.names) - set(fleet.canaries())
    fleet.now += 3600
    fleet.restart()
    fleet.episodes_per_tick = 100
    fleet.tick()
    assert fleet.running().count(101) == 2
    fleet.silent.clear()
    fleet.tick()
    assert fleet.running().count(101) == 5


def test_a_machine_that_slept_listens_before_it_times_out():
    fleet = StagedFleet()
    fleet.publish(101)
    fleet.canaries()
    fleet.now += 86_400
    fleet.engine.turn(fleet.now)
    assert fleet.rollout.is_open and fleet.finish().state == "promoted"


def test_a_robot_that_cannot_read_the_candidate_is_no_canary():
    fleet = StagedFleet()
    fleet.old = set(fleet.names[:6])
    entry = fleet.publish(101)
    fleet.channel.versions.note_least_format(entry.digest[:8], 3)
    assert fleet.finish().state == "promoted"
    assert fleet.old.isdisjoint(fleet.rollout.canaries)
