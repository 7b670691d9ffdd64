from benchmarks.probation import Turn, play
from benchmarks.rollout_policies import PENDULUM, pendulum_actor


def test_a_trial_tells_a_falling_policy_from_a_healthy_one(broker):
    good = pendulum_actor()
    turns = [Turn(good, 30, None), Turn(good.biased(3), 30, "bad"), Turn(good, 30, "good")]
    verdicts = play(PENDULUM, turns, broker.url, probation_s=30, seed=0)
    assert verdicts == [("bad", True, 3), ("good", False, 0)]
