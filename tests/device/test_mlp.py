from types import SimpleNamespace
from typing import get_args

import ml_dtypes
import numpy as np
import pytest
import torch

from edge_pulse.bundle.gates import Gates
from edge_pulse.bundle.policy import (
    Clip,
    Elu,
    First,
    Gelu,
    Gru,
    LeakyRelu,
    Linear,
    Lstm,
    Mish,
    Normalize,
    PolicyDescription,
    Relu,
    Rescale,
    Selu,
    Sigmoid,
    Silu,
    Softplus,
    Standardize,
    Step,
    Tanh,
    parse_policy,
)
from edge_pulse.errors import EdgePulseError
from edge_pulse_device.mlp import MlpPolicy
from edge_pulse_device.policies import prepare_policy
from support.paths import GOLDEN_FILES

ONES = np.ones(3, np.float32)
EYE = np.eye(3, dtype=np.float32)
ROBOT = SimpleNamespace(observation_size=3, action_size=3)


def release(steps, weights, inputs=3, actions=3):
    files = {"policy.json": PolicyDescription(inputs, actions, tuple(steps)).to_json()}
    return SimpleNamespace(version=1, digest="ab", weights=weights, files=files)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize(
    ("activation", "reference"),
    [(Tanh(), torch.tanh), (Relu(), torch.relu), (Elu(), torch.nn.functional.elu)],
)
def test_actions_match_torch_in_float32(dtype, activation, reference):
    rng = np.random.default_rng(0)
    weights = {
        "mean": rng.normal(size=(1, 5)),
        "var": rng.uniform(0.1, 2, 5),
        "w1": rng.normal(size=(5, 16)).T,
        "b1": rng.normal(size=16),
        "w2": rng.normal(size=(2, 16)) / 8,
        "low": np.array([-0.5, -np.inf]),
        "high": np.array([2.0, 0.25]),
    }
    weights = {name: tensor.astype(dtype) for name, tensor in weights.items()}
    steps = [Normalize("mean", "var", 0.01), Clip(-3, 3), Linear("w1", "b1"), activation]
    policy = MlpPolicy(release([*steps, Linear("w2"), Clip("low", "high")], weights, 5, 2))
    observations = rng.normal(size=(200, 5)) * 2

    t = {name: torch.tensor(tensor.astype(np.float32)) for name, tensor in weights.items()}
    x = ((torch.tensor(observations).float() - t["mean"]) / (t["var"] + 0.01).sqrt()).clamp(-3, 3)
    expected = (reference(x @ t["w1"].T + t["b1"]) @ t["w2"].T).clamp(t["low"], t["high"])

    actions = np.array([policy(observation) for observation in observations])
    assert actions.dtype == np.float32
    np.testing.assert_allclose(actions, expected, atol=1e-5)


@pytest.mark.parametrize("step", [Selu, LeakyRelu, Sigmoid, Softplus, Silu, Mish, Gelu])
def test_an_activation_matches_torch_far_from_zero_too(step):
    x = np.float32([-1e30, -200, *np.linspace(-25, 25, 101), 200, 1e30])
    actions = MlpPolicy(release([step()], {}, len(x), len(x)))(x)
    expected = getattr(torch.nn.functional, step.__struct_config__.tag)(torch.tensor(x))
    assert actions.dtype == np.float32
    np.testing.assert_allclose(actions, expected, rtol=1e-6, atol=1e-6)


def test_a_saturated_action_stays_within_its_limits():
    low, high = np.sort(np.random.default_rng(0).normal(size=(2, 500)).astype(np.float32), axis=0)
    steps = [Tanh(), Rescale("low", "high")]
    policy = MlpPolicy(release(steps, {"low": low, "high": high}, 500, 500))
    assert (policy(np.full(500, 99)) <= high).all()
    assert (policy(np.full(500, -99)) == low).all()


def test_the_golden_description_still_reads_and_writes_the_same():
    text = (GOLDEN_FILES / "policy-v1.json").read_bytes().strip()
    description = parse_policy(text)
    assert {type(step) for step in description.steps} == set(get_args(Step)) - {Lstm, Gru}
    assert description.to_json() == text


@pytest.mark.parametrize(
    ("steps", "weights", "message"),
    [
        ([Tanh(), Linear("w")], {}, r"step 2 \(linear\).* no tensor 'w'"),
        ([Linear("w")], {"w": np.ones((3, 4))}, r"\(3, 4\).*\(outputs, 3\)"),
        ([Linear("w")], {"w": ONES}, r"shape \(3,\)"),
        ([Linear("w")], {"w": np.ones((0, 3))}, r"shape \(0, 3\)"),
        ([Linear("w"), Linear("w")], {"w": np.ones((4, 3))}, r"step 2.*\(outputs, 4\)"),
        ([Linear("w")], {"w": np.ones((2, 3))}, "give 2 values.*action_size is 3"),
        ([Linear("w", "b")], {"w": EYE, "b": np.ones(1)}, r"'b' has shape \(1,\)"),
        ([Linear("w")], {"w": EYE.astype(np.int8)}, "'w' is int8"),
        ([Linear("w")], {"w": EYE * np.nan}, "'w'.*not finite"),
        ([Linear("w")], {"w": np.full((3, 3), 1e300)}, "'w'.*not finite in float32"),
        ([Linear("w", "b")], {"w": EYE, "b": ONES * np.inf}, "'b'.*not finite"),
        ([Normalize("m", "v")], {"m": ONES, "v": -ONES}, "'v' plus epsilon"),
        ([Normalize("m", "v", 0.0)], {"m": ONES, "v": 0 * ONES}, "'v' plus epsilon"),
        ([Normalize("m", "v")], {"m": ONES * np.nan, "v": ONES}, "'m'.*not finite"),
        ([Standardize("m", "s")], {"m": ONES, "s": 0 * ONES}, "'s' plus epsilon"),
        ([Rescale(1, -1)], {}, "not a finite range"),
        ([Rescale(0, "high")], {"high": ONES * np.inf}, "not a finite range"),
        ([First(4)], {}, "keeps 4 values.*only 3"),
        ([Clip(1, -1)], {}, "no finite value"),
        ([Clip("low", 1)], {"low": ONES * np.nan}, "no finite value"),
        ([Clip("x", "x")], {"x": ONES * np.inf}, "no finite value"),
    ],
)
def test_a_policy_that_cannot_run_is_refused_when_built(steps, weights, message):
    with pytest.raises(EdgePulseError, match=message):
        MlpPolicy(release(steps, weights))


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, "has no policy.json"),
        ({"policy.json": b"{"}, "invalid"),
        ({"policy.json": b'{"format": 2}'}, "upgrade"),
    ],
)
def test_a_release_needs_a_readable_description(files, message):
    with pytest.raises(EdgePulseError, match=message):
        MlpPolicy(SimpleNamespace(weights={}, files=files))


def test_an_observation_of_another_shape_is_not_broadcast():
    with pytest.raises(EdgePulseError, match=r"3 values.*\(1,\)"):
        MlpPolicy(release([Linear("w")], {"w": EYE}))([1.0])


def test_an_action_never_shares_memory_with_the_observation():
    assert not np.shares_memory(MlpPolicy(release([], {}))(ONES), ONES)


def test_a_policy_with_another_action_size_is_refused_with_both_numbers():
    with pytest.raises(EdgePulseError, match="gives 5 actions and the robot takes 3"):
        prepare_policy(release([Linear("w")], {"w": np.ones((5, 3))}, actions=5), ROBOT, Gates())


def test_a_policy_that_overflows_at_rest_is_refused():
    weights = {"w": EYE * 1e30, "b": ONES * 1e30}
    with pytest.raises(EdgePulseError, match="zeros is not finite"):
        prepare_policy(release([Linear("w", "b")] * 2, weights), ROBOT, Gates())
