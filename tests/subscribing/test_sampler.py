"""Which observations a device shares, and what that costs its uplink."""

import logging
from random import Random

import numpy as np
import pytest

from edge_pulse import EdgePulseError
from edge_pulse.keys.folders import load_device
from edge_pulse.protocol.device.uploader import RunUploader
from edge_pulse.protocol.runs import MAX_RUN_BYTES, decode_run
from edge_pulse.protocol.wire import Wire
from edge_pulse.subscribing.sampler import EARLY_RUNS, MAX_WAITING_RUNS, Sampler


def drive(sampler, steps, size=3, episode=1000, hz=50):
    """Each observation holds the number of its step, in a buffer that is reused."""
    buffer = np.zeros(size, np.float32)
    for step in steps:
        buffer[:] = step
        sampler.see(step / hz, buffer, step % episode == 0)


def taken(sampler):
    return [decode_run(package.data) for package in iter(sampler.next_package, None)][::-1]


@pytest.fixture
def sampler():
    return Sampler(Random(0), pytest.fail)


@pytest.mark.parametrize(("episode", "steps"), [(1000, 32), (40, 32), (32, 32), (7, 7)])
def test_runs_come_within_a_minute_and_never_cross_an_episodes_end(sampler, episode, steps):
    drive(sampler, range(3000), episode=episode)
    runs = taken(sampler)
    assert len(runs) == EARLY_RUNS
    for run in runs:
        first = run[0, 0]
        assert run[:, 0].tolist() == [first + step for step in range(steps)]
        assert first // episode == run[-1, 0] // episode


@pytest.mark.parametrize("size", [3, 48, 235, 4096])
def test_later_runs_take_at_most_100_bytes_a_second(sampler, size):
    drive(sampler, range(3000), size)
    assert sum(run.nbytes for run in taken(sampler)) <= EARLY_RUNS * MAX_RUN_BYTES
    drive(sampler, range(3000, 93_000), size)
    runs = taken(sampler)
    assert 7 <= len(runs) <= 30
    assert sum(run.nbytes for run in runs[1:]) <= 100 * 1800


def test_only_the_newest_runs_wait(sampler):
    drive(sampler, range(20_000), hz=1)
    runs = taken(sampler)
    assert len(runs) == MAX_WAITING_RUNS and runs[-1][0, 0] > 19_800


def test_a_run_starts_over_after_a_bad_reading_or_a_new_size(sampler):
    drive(sampler, range(10), size=2)
    drive(sampler, range(10, 20))
    sampler.see(0.4, [0, 1e300, 0], False)
    drive(sampler, range(21, 60))
    [run] = taken(sampler)
    assert run.shape == (32, 3) and run[0, 0] == 21


def test_observations_that_cannot_be_shared_are_named():
    notices = []
    sampler = Sampler(Random(0), notices.append)
    for wrong in ({"joints": [1.0]}, None, [[1.0], [1.0, 2.0]]):
        with pytest.raises(EdgePulseError, match="one NumPy array"):
            sampler.see(0.0, wrong, True)
    drive(sampler, range(100), size=5000)
    assert [(n.event, n.level) for n in notices] == [("not_sharing", logging.WARNING)]
    assert not taken(sampler)


def test_a_publisher_that_never_answers_gets_few_offers(sampler, enroll):
    device = load_device(enroll("r"))
    wire = Wire(device.fleet, "default", device.signing_key, Random(0))
    uploader = RunUploader(wire, "from", device.certificate, Random(0), sampler.next_package)
    drive(sampler, range(32))
    uploader.connected(0.0)
    sent = []
    for now in range(3600):
        uploader.publisher_appeared(now)
        sent += uploader.poll(now)
    assert 0 < sum(len(action.payload) for action in sent) <= 12 * 3600
