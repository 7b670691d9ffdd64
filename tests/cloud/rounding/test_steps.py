"""The module that a budget measures must act as a device's runtime does."""

from typing import get_args

import ml_dtypes
import numpy as np
import pytest
import torch

from edge_pulse import Release
from edge_pulse.bundle import policy
from edge_pulse_cloud.rounding.steps import StepsModel
from edge_pulse_device.mlp import MlpPolicy

RNG = np.random.default_rng(0)
CELL = "weight_ih", "weight_hh", "bias_ih", "bias_hh"
TENSORS = {
    "net.0.weight": RNG.normal(size=(4, 4)).astype(ml_dtypes.bfloat16),
    "net.0.bias": RNG.normal(size=(1, 4)).astype(np.float32),
    "norm._mean": RNG.normal(size=(1, 4)),
    "spread": RNG.uniform(0.1, 2, 4).astype(np.float16),
    "low": np.array([-1, -2, 0, -0.5], np.float32),
    "high": np.array([1, 0.5, 3, -0.5], np.float32),
    **{
        f"{kind}.{name}": RNG.normal(size=(rows, 4) if "weight" in name else rows)
        for kind, rows in (("lstm", 16), ("gru", 12))
        for name in CELL
    },
}
LSTM, GRU = policy.Lstm(*(f"lstm.{n}" for n in CELL)), policy.Gru(*(f"gru.{n}" for n in CELL))
CHAINS = [
    *([kind()] for kind in get_args(policy.Activation)),
    [policy.Linear("net.0.weight", "net.0.bias"), policy.Linear("net.0.weight")],
    [policy.Normalize("norm._mean", "spread", 0.1)],
    [policy.Standardize("norm._mean", "spread", 0.1)],
    [policy.Clip(-1, "high")],
    [policy.Clip("low", 0.5)],
    [policy.Rescale("low", "high")],
    [policy.Rescale(-2, 3)],
    [policy.First(2)],
    [LSTM],
    [GRU],
    [LSTM, GRU, policy.Lstm("lstm.weight_ih", "lstm.weight_hh")],
]


def test_every_kind_of_step_is_compared():
    assert {type(step) for chain in CHAINS for step in chain} == set(get_args(policy.Step))


@pytest.mark.parametrize("steps", CHAINS, ids=lambda steps: type(steps[0]).__name__)
def test_it_acts_as_a_device_does(steps):
    description = policy.PolicyDescription(4, getattr(steps[-1], "count", 4), tuple(steps))
    device = MlpPolicy(Release(1, "", TENSORS, {policy.POLICY_FILE: description.to_json()}, {}))
    episodes = np.random.default_rng(1).normal(0, 3, (3, 10, 4)).astype(np.float32)
    expected = [device.reset() or list(map(device, episode)) for episode in episodes]
    model, state, found = StepsModel(description, TENSORS), None, []
    for batch in torch.tensor(episodes).unbind(1):
        actions, state = model(batch, state) if model.is_recurrent else (model(batch), None)
        found.append(actions.detach())
    np.testing.assert_allclose(torch.stack(found, 1), expected, rtol=1e-4, atol=1e-5)
    assert model.state_dict().keys() <= TENSORS.keys()
