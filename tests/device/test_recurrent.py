"""The lstm and gru steps of policy.json, and the state that each runtime can hand on."""

import numpy as np
import pytest
import torch
from torch import nn

from edge_pulse import EdgePulseError, Gates, Release
from edge_pulse.bundle.exploration import Exploration
from edge_pulse.bundle.gates import check_release
from edge_pulse.bundle.policy import Gru, Lstm, PolicyDescription, Tanh, parse_policy
from edge_pulse.bundle.precision import Precision
from edge_pulse_device.exploring.noise import prepare_noise
from edge_pulse_device.policies import load_policy
from support.onnx_models import counter
from support.paths import GOLDEN_FILES

GOLDEN = (GOLDEN_FILES / "policy-v3.json").read_bytes().strip()
OBSERVATIONS = np.random.default_rng(0).normal(0, 3, (40, 3)).astype(np.float32)


@pytest.fixture
def network():
    torch.manual_seed(0)
    cells = {"lstm": nn.LSTMCell(3, 5), "gru": nn.GRUCell(5, 2, bias=False)}
    return nn.ModuleDict(cells).requires_grad_(False)


def release(network, files=None, precision="exact"):
    weights = Precision(precision).prepare(network.state_dict())
    return Release(1, "digest", weights, {"policy.json": GOLDEN} | (files or {}), {})


def episode(network):
    actions, memory, h = [], None, None
    for observation in torch.tensor(OBSERVATIONS):
        memory = network.lstm(observation, memory)
        actions.append(h := network.gru(memory[0], h))
    return torch.stack(actions).numpy()


def test_the_golden_description_follows_torch_across_resets(network):
    assert parse_policy(GOLDEN).to_json() == GOLDEN
    policy = load_policy(release(network))
    for _ in range(2):
        np.testing.assert_allclose(list(map(policy, OBSERVATIONS)), episode(network), atol=1e-6)
        policy.reset()


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_rounded_weights_act_as_in_torch_and_keep_a_float32_state(network, precision):
    policy = load_policy(release(network, precision=precision))
    network.to(torch.bfloat16 if precision == "bf16" else torch.float16).float()
    np.testing.assert_allclose(list(map(policy, OBSERVATIONS)), episode(network), atol=1e-6)
    assert {vector.dtype.name for vector in policy.state.values()} == {"float32"}


def test_only_a_recurrent_description_has_the_new_format(network):
    assert b'"format":1' in PolicyDescription(3, 3, (Tanh(),)).to_json()
    assert b'"format":3' in PolicyDescription(3, 3, (Gru("a", "b"),)).to_json()
    with pytest.raises(EdgePulseError, match='give it "format": 3'):
        load_policy(release(network, {"policy.json": GOLDEN.replace(b":3}", b":1}")}))


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (Gru("lstm.weight_ih", "lstm.weight_hh"), r"\(gru\).*\(3n, n\)"),
        (Lstm("lstm.weight_ih", "gru.weight_hh"), r"20 rows.*\(4n, n\)"),
        (Gru("gru.weight_ih", "gru.weight_hh"), r"\(outputs, 3\)"),
        (Lstm("lstm.weight_ih", "lstm.weight_hh", None, "absent"), "no tensor 'absent'"),
    ],
)
def test_tensors_that_do_not_fit_are_named(network, step, message):
    with pytest.raises(EdgePulseError, match=message):
        load_policy(release(network, {"policy.json": PolicyDescription(3, 5, (step,)).to_json()}))


def test_probes_are_one_episode_and_leave_no_trace(network):
    def checked(rows):
        gates = Gates(observations=OBSERVATIONS[rows], actions=episode(network)[rows])
        shipped = release(network, {"gates.json": gates.to_json()})
        check_release(shipped, policy=(policy := load_policy(shipped)))
        return policy

    assert not any(vector.any() for vector in checked(slice(None)).state.values())
    with pytest.raises(EdgePulseError, match="an episode's first steps, in order"):
        checked(slice(5, None))


def test_noise_surrounds_the_action_that_the_state_gives(network):
    shipped = release(network, {"exploration.json": Exploration((0.1, 0.1), 8).to_json()})
    noise = prepare_noise(shipped, load_policy(shipped))
    means = list(map(noise.policy.unclipped, OBSERVATIONS))
    np.testing.assert_allclose(means, episode(network), atol=1e-6)


@pytest.mark.parametrize("runtime", ["numpy", "onnx"])
def test_a_successor_continues_from_a_copy_of_the_state(network, runtime):
    onnx = Release(1, "digest", {}, {"policy.onnx": counter(1)}, {})
    old, new = (load_policy(onnx if runtime == "onnx" else release(network)) for _ in range(2))
    observation = np.ones(old.observation_size)
    first = old(observation)
    new.state = state = old.state
    for array in state.values():
        array[...] = 99
    with pytest.raises(EdgePulseError, match="the policy's state is"):
        new.state = {name: array.repeat(2) for name, array in state.items()}
    assert new(observation).tolist() == old(observation).tolist() != first.tolist()
    new.reset()
    assert new(observation).tolist() == first.tolist()


def test_a_feed_forward_policy_has_no_state(network):
    files = {"policy.json": PolicyDescription(3, 3, (Tanh(),)).to_json()}
    assert load_policy(release(network, files)).state == {}
