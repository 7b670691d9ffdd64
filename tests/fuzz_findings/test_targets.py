"""Runs each fuzz target on its seeds, without atheris, so that the targets keep working."""

import pytest

from edge_pulse.protocol.actions import Notice
from fuzz.targets import TARGETS, run_one


def results_of(name, scratch):
    target = TARGETS[name](scratch)
    return [target.run(seed) for seed in target.seeds]


@pytest.mark.parametrize("name", TARGETS)
def test_seeds_are_accepted_and_cut_ones_raise_only_our_errors(name, tmp_path):
    target = TARGETS[name](tmp_path)
    assert target.seeds
    for seed in target.seeds:
        target.run(seed)
        run_one(target, seed[: len(seed) // 2])
    run_one(target, b"")


def test_signed_seeds_reach_the_device_store(tmp_path):
    assert results_of("receiver", tmp_path) == [[3, 3], [2, 2], [2, 2], [1, 1], [5, 5], []]


def test_signed_seeds_get_past_the_publishers_checks(tmp_path):
    actions = [action for result in results_of("sender", tmp_path) for action in result]
    events = {action.event for action in actions if isinstance(action, Notice)}
    assert events == {"foreign_head", "device_rejected"}
    assert any("/chunk/" in getattr(action, "topic", "") for action in actions)


def test_signed_pieces_make_each_wanted_upload_once(tmp_path):
    assert results_of("gatherer", tmp_path) == [[bytes(65)], [bytes(65)], [], [bytes(65)]]


def test_store_seeds_load(tmp_path):
    assert results_of("records", tmp_path) == [3, 3, 1, None]
    assert {newest.version for newest in results_of("catalogue", tmp_path)} == {5, 6, 21}
