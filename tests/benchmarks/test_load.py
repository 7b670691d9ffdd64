import copy

import pytest

from benchmarks import rig
from benchmarks.load import __main__ as load
from benchmarks.load.fleet import Shape, measure
from edge_pulse_sims.bench.folder import save_releases


@pytest.fixture(scope="module")
def recording(tmp_path_factory, mosquitto_binary):
    path, first = tmp_path_factory.mktemp("load") / "releases.npz", rig.random_weights(15_000, 0)
    save_releases(path, [rig.nudged(first, 0.01, seed) for seed in range(5)])
    return path


@pytest.fixture(scope="module")
def outcome(recording):
    shape = Shape(20, appliers=3, releases=3, bare_messages=2, processes=1, period_s=0.5)
    return measure(shape, recording, rotates=True)


def test_every_device_boots_follows_reports_and_takes_new_keys(outcome):
    assert [record.arrivals[-1][0].order for record in outcome.records] == [(2, 4)] * 20
    assert load.delays_s(outcome, applies=True).shape == (3, 3)
    assert (load.delays_s(outcome) > 0).all()
    assert all(len(record.bare_arrivals) == 2 for record in outcome.records)
    boot = outcome.phases["boot"].meters
    assert min(boot.received[kind] for kind in ("Status", "Fetch", "Report")) >= 20
    assert boot.sent_bytes["Chunk"] > outcome.snapshot_bytes
    assert outcome.phases["rotation"].meters.sent["Grant"] >= 20


def test_overload_is_a_result_and_the_fleet_recovers(recording):
    shape = Shape(4, 1, releases=4, bare_messages=1, processes=1, period_s=0.3, stall_s=5.5)
    stalled = measure(shape, recording, rotates=False)
    assert [record.arrivals[-1][0].version for record in stalled.records] == [5] * 4
    assert load.verdict(stalled).startswith("Overloaded: ")
    assert not load.missed_bounds(stalled, stalled)


def test_a_missed_bound_is_named(outcome, monkeypatch):
    monkeypatch.setattr(load, "signs_of_overload", lambda _: [])  # whatever this machine's speed
    assert not any("release bytes" in problem for problem in load.missed_bounds(outcome, outcome))
    costly = copy.deepcopy(outcome)
    costly.phases["stream"].meters.sent_bytes["Offer"] += 10**6
    costly.phases["boot"].meters.sent_bytes["Answer"] += 10**6
    problems = "; ".join(load.missed_bounds(outcome, costly))
    assert "release bytes differ" in problems
    assert "first boots cost" in problems
