import math
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest

from edge_pulse import EdgePulseError
from edge_pulse_device import state_transfer
from edge_pulse_device.state import fitted
from edge_pulse_device.state_transfer import StateTransfer
from support.onnx_models import counter

INPUTS = 4


class Rnn:
    """Any `units_seed` gives the same function, with its units in another order."""

    action_size = 3

    def __init__(self, noise=0.0, units_seed=None, idle_units=0, inputs=range(INPUTS)):
        rng, units = np.random.default_rng(0), 16 + idle_units
        w, out = (
            np.pad(rng.normal(size=(16, size)), ((0, idle_units), (0, 0))) for size in (INPUTS, 3)
        )
        order = np.random.default_rng(units_seed).permutation(units) if units_seed else slice(None)
        self.w, self.out = w[order][:, inputs] * (1 + noise), out[order]
        self.observation_size, self.calls, self.on_call = len(inputs), 0, lambda: None
        self.reset()

    def reset(self):
        self.h = np.zeros(len(self.w))

    @property
    def state(self):
        return {"h": self.h.copy()}

    @state.setter
    def state(self, state):
        self.h = fitted(state, self.state)["h"]

    def __call__(self, observation):
        self.calls += 1
        self.on_call()
        self.h = 0.9 * self.h + 0.1 * np.tanh(self.w @ observation)
        return np.float32(self.h @ self.out)


class Walk:
    def __init__(self, ticks=150):
        self.policy, self.transfer, self.time = Rnn(), StateTransfer(), 0
        self.buffer = np.zeros(INPUTS, np.float32)
        self.go(ticks)

    def go(self, ticks):
        for _ in range(ticks):
            self.time += 1
            self.buffer[:] = np.sin(self.time / 8 + 1.5 * np.arange(INPUTS))
            self.transfer.record(self.policy, self.buffer, self.policy(self.buffer))

    def swap(self, new):
        new.reset()
        calls, start = new.calls, self.transfer.start(new)
        assert new.calls == calls, "the control loop has no time for that"
        assert new.h.any() == (start != "zeroed")
        self.policy = new
        return start


@pytest.fixture(autouse=True)
def no_hurry(monkeypatch):
    monkeypatch.setattr(state_transfer, "REHEARSAL_S", math.inf)


@pytest.mark.parametrize(
    ("new", "start"),
    [
        (Rnn(noise=0.01), "carried"),
        (Rnn(units_seed=1), "warmed"),
        (Rnn(idle_units=8), "warmed"),
        (Rnn(units_seed=1, inputs=[2, 3, 0, 1]), "zeroed"),
        (Rnn(inputs=[0, 1, 2]), "zeroed"),
        (Rnn(noise=math.nan), "zeroed"),
    ],
)
def test_the_start_suits_the_successor(new, start):
    walk = Walk()
    old = walk.policy
    walk.transfer.rehearse(new)
    assert walk.swap(new) == start
    if start != "zeroed":
        np.testing.assert_allclose(new(walk.buffer), old(walk.buffer), atol=0.01)


def test_warming_catches_up_with_ticks_that_pass_meanwhile():
    walk, new = Walk(), Rnn(units_seed=1)
    old, new.on_call = walk.policy, lambda: walk.go(new.calls % 3 == 0)
    walk.transfer.rehearse(new)
    assert walk.swap(new) == "warmed"
    np.testing.assert_allclose(new.h @ new.out, old.h @ old.out, atol=0.001)


def test_a_late_swap_carries_the_newest_state_and_drops_a_warmed_one():
    for new, start in (Rnn(noise=0.01), "carried"), (Rnn(units_seed=1), "zeroed"):
        walk = Walk()
        walk.transfer.rehearse(new)
        walk.go(20)
        state = walk.policy.h
        assert walk.swap(new) == start
        assert np.array_equal(new.h, state) == (start == "carried")


def test_a_plan_is_void_once_an_unrelated_policy_has_taken_over():
    walk, new = Walk(), Rnn(noise=0.01)
    walk.transfer.rehearse(new)
    assert walk.swap(Rnn(units_seed=1)) == "zeroed"
    walk.go(5)
    assert walk.swap(new) == "zeroed"


def test_a_policy_that_fails_or_is_too_slow_in_rehearsal_starts_from_zeros(monkeypatch):
    def fail():
        raise EdgePulseError("index out of range")

    walk, new = Walk(), Rnn()
    new.on_call = fail
    walk.transfer.rehearse(new)
    assert walk.swap(new) == "zeroed"
    monkeypatch.setattr(state_transfer, "REHEARSAL_S", -1)
    walk, new = Walk(), Rnn()
    walk.transfer.rehearse(new)
    assert walk.swap(new) == "zeroed"


def test_a_rehearsal_waits_for_the_control_loop_to_rest(monkeypatch):
    walk, new, clock = Walk(), Rnn(), SimpleNamespace(now_s=0.0)

    def sleep(_):
        assert new.calls == 0
        walk.transfer.resting(0.01)

    fake = SimpleNamespace(monotonic=lambda: clock.now_s, sleep=Mock(side_effect=sleep))
    monkeypatch.setattr(state_transfer, "time", fake)
    walk.transfer.resting(0.01)
    clock.now_s = 0.01
    walk.transfer.rehearse(new)
    fake.sleep.assert_called_once()
    assert walk.swap(new) == "carried"


def test_large_ticks_are_not_kept(monkeypatch):
    monkeypatch.setattr(state_transfer, "MAX_TICK_BYTES", 100)
    walk, new = Walk(), Rnn()
    walk.transfer.rehearse(new)
    assert walk.swap(new) == "zeroed"


def test_the_agent_carries_the_state_at_a_swap_and_not_into_an_episode(publisher, start_agent):
    publisher.publish({}, files={"policy.onnx": counter(1)})
    agent = start_agent("--robot", "traced:still")
    agent.next_steps(20)
    publisher.publish({}, files={"policy.onnx": counter(1.25)})
    agent.wait(lambda: len(agent.events("activated")) == 2)
    agent.next_steps(2)
    assert [event["state"] for event in agent.events("activated")] == ["zeroed", "carried"]
    assert set(np.diff([call["action"][0] for call in agent.calls("step")])) == {1, 1.25}
    agent.end_episode()
    agent.next_steps(2)
    calls = agent.calls()
    firsts = [calls[i + 1]["action"][0] for i, call in enumerate(calls) if call["call"] == "reset"]
    assert firsts == [1, 1.25]
