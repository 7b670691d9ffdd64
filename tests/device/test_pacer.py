import pytest

from edge_pulse_device.pacer import Pacer


class Clock:
    def __init__(self, oversleeps=()):
        self.now_s = 0.0
        self._oversleeps = iter(oversleeps)

    def __call__(self):
        return self.now_s

    def sleep(self, duration_s):
        self.now_s += duration_s + next(self._oversleeps, 0) / 1024


def run(work, oversleeps=(), period=20):
    """Tick starts, latenesses and misses. Units are 1/1024 s, which floats add exactly."""
    clock = Clock(oversleeps)
    pacer = Pacer(period / 1024, lambda: False, clock, clock.sleep)
    starts, latenesses = [], []
    for duration in work:
        clock.now_s += duration / 1024
        latenesses.append(pacer.wait() * 1024)
        starts.append(clock.now_s * 1024)
    return starts, latenesses, pacer.missed_deadlines


def test_neither_work_nor_late_waking_makes_the_schedule_drift():
    assert run([5, 19, 0, 1], oversleeps=[0, 0, 3]) == ([20, 40, 63, 80], [0, 0, 3, 0], 0)


def test_a_long_tick_counts_each_deadline_and_is_not_followed_by_a_burst():
    assert run([1, 110, 1, 1]) == ([20, 130, 150, 170], [0, 90, 0, 0], 5)


def test_a_suspended_process_does_not_burst_when_it_wakes():
    assert run([1, 1, 1], oversleeps=[65]) == ([85, 105, 125], [65, 0, 0], 3)


def test_a_slightly_slow_robot_runs_as_fast_as_it_can():
    assert run([21, 21, 21]) == ([21, 42, 63], [1, 1, 1], 3)


def test_a_period_of_zero_has_no_deadlines():
    assert run([7, 7], period=0) == ([7, 14], [0, 0], 0)


def test_a_stop_cuts_a_long_period_short():
    clock = Clock()
    Pacer(3600, lambda: clock.now_s >= 1, clock, clock.sleep).wait()
    assert clock.now_s == pytest.approx(1, abs=0.06)
