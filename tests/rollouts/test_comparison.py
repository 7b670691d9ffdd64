import pytest

from benchmarks.rollout import measured_episodes, play
from edge_pulse.rollouts.comparison import Baseline, Sample, log_odds_needed

NEEDED = log_odds_needed(0.999)


def steady(mean, episodes=200, deviation=0.0):
    return Sample(episodes, mean, (episodes - 1) * deviation**2)


def odds(baseline, candidate):
    return Baseline(baseline).compare(candidate).log_odds(0.1, is_higher_better=True)


@pytest.mark.parametrize(
    ("usual", "deviation", "worse"),
    [(1000, 0, 700), (-10, 2, -13), (0.001, 1, -0.3), (0, 0, -1), (1e15, 0, -1e15)],
)
def test_returns_of_any_sign_and_spread(usual, deviation, worse):
    baseline = {name: steady(usual, 2000, deviation) for name in "abc"}
    assert odds(baseline, {"a": steady(usual, 2000, deviation)}) > NEEDED
    assert odds(baseline, {"a": steady(worse, 2000, deviation)}) < -NEEDED


def test_a_few_identical_episodes_prove_nothing():
    assert abs(odds({"a": steady(1000)}, {"a": steady(1000, episodes=5)})) < NEEDED


def test_a_canary_is_compared_with_itself():
    baseline = {"weak": steady(50), "strong": steady(150), "usual": steady(100)}
    assert odds(baseline, {"weak": steady(50)}) > NEEDED
    assert odds(baseline, {"strong": steady(105)}) < -NEEDED
    assert abs(odds(baseline, {"new": steady(70)})) < NEEDED


def test_one_busy_device_does_not_outvote_the_rest():
    baseline = {name: steady(100) for name in "abcde"}
    others = {name: steady(60, 30) for name in "bcde"}
    assert odds(baseline, {"a": steady(100, 10**9), **others}) < -NEEDED


def test_merging_equals_counting_at_once():
    merged = Sample(2, 2.0, 2.0).merged(Sample(1, 8.0))  # 1 and 3, then 8
    assert merged == pytest.approx(Sample(3, 4.0, 26.0))


def test_with_real_noise_good_releases_pass_and_bad_ones_do_not():
    measured = list(measured_episodes().values())

    def ends(drop, count):
        seeds = range(20_000, 20_000 + count)
        return [play(measured[s % len(measured)], drop, s, report_every_s=60) for s in seeds]

    assert sum(end.state != "promoted" for end in ends(0.0, 100)) <= 2
    assert {(end.state, end.stage) for end in ends(0.3, 20)} == {("rolled_back", 1)}
