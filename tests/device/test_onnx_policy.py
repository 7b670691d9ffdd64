import io
import sys
import threading

import numpy as np
import onnx
import pytest
import torch
from gymnasium.spaces import Box
from onnx import TensorProto, helper
from stable_baselines3.common.policies import ActorCriticPolicy

from edge_pulse import EdgePulseError, Release
from edge_pulse.bundle.gates import Gates, check_release
from edge_pulse.bundle.policy import Linear, OnnxDescription, PolicyDescription
from edge_pulse_cloud.checkpoints import ReadOptions, read_checkpoint
from edge_pulse_device.mlp import MlpPolicy
from edge_pulse_device.policies import load_policy
from edge_pulse_device.timed_calls import HangError, TimedCalls, still_hanging
from support.onnx_models import counter, model, tensor, value
from support.paths import GOLDEN_FILES

WEIGHT = np.arange(6, dtype=np.float32).reshape(2, 3)


def release(files, weights=None):
    return Release(1, "digest", weights or {}, files, {})


def external(location, as_constant=False):
    weight = tensor("w", WEIGHT)
    weight.ClearField("raw_data")
    weight.data_location = TensorProto.EXTERNAL
    weight.external_data.add(key="location", value=location)
    nodes = [helper.make_node("MatMul", ["obs", "w"], ["out"])]
    if as_constant:
        nodes.insert(0, helper.make_node("Constant", [], ["w"], value=weight))
    return model(nodes, [value("obs", 1, 2)], [value("out", 1, 3)], [] if as_constant else [weight])


class Recurrent(torch.nn.Module):
    """Laid out as Isaac Lab exports an LSTM policy."""

    def __init__(self):
        super().__init__()
        self.rnn, self.actor = torch.nn.LSTM(5, 8, num_layers=2), torch.nn.Linear(8, 3)

    def forward(self, obs, h_in, c_in):
        x, (h, c) = self.rnn(obs.unsqueeze(0), (h_in, c_in))
        return self.actor(x.squeeze(0)), h, c


@pytest.mark.filterwarnings("ignore")
def test_an_exported_lstm_follows_torch_and_replays_its_probes_in_sequence():
    torch.manual_seed(0)
    module, observations = Recurrent().requires_grad_(False), torch.randn(6, 5)
    state, exported = (torch.zeros(2, 1, 8), torch.zeros(2, 1, 8)), io.BytesIO()
    torch.onnx.export(
        module,
        (observations[:1], *state),
        exported,
        input_names=["obs", "h_in", "c_in"],
        output_names=["actions", "h_out", "c_out"],
        dynamo=False,
    )
    actions = []
    for observation in observations:
        action, *state = module(observation[None], *state)
        actions.append(action)
    actions = torch.cat(actions)
    gates = Gates(observations=observations, actions=actions, tolerance=1e-5)
    shipped = release({"policy.onnx": exported.getvalue(), "gates.json": gates.to_json()})

    policy = load_policy(shipped)
    assert (policy.observation_size, policy.action_size) == (5, 3)
    policy(np.ones(5))
    check_release(shipped, policy=policy)
    np.testing.assert_allclose([policy(row) for row in observations.numpy()], actions, atol=1e-6)


@pytest.mark.parametrize(
    "names",
    [("state", "next_state"), ("state_in_0", "state_out_0"), ("h0", "hn"), ("inMem", "outMem")],
)
def test_state_is_paired_by_name(names):
    policy = load_policy(release({"export/Actor.ONNX": counter(2, *names)}))
    assert [policy(np.zeros(17))[0] for _ in range(3)] == [2, 4, 6]
    policy.reset()
    assert policy(np.zeros(17))[0] == 2


@pytest.mark.parametrize("as_constant", [False, True])
def test_external_data_comes_from_the_release_alone(as_constant, tmp_path, monkeypatch):
    folder = tmp_path / "work"
    folder.mkdir()
    monkeypatch.chdir(folder)
    (folder / "w.data").write_bytes(bytes(WEIGHT.nbytes))
    files = {"é/policy.onnx": external("w.data", as_constant), "é/w.data": WEIGHT.tobytes()}
    assert load_policy(release(files))([1, 1]).tolist() == [3, 5, 7]

    for location in ("w.data", "../work/w.data", str(folder / "w.data")):
        files = {"é/policy.onnx": external(location, as_constant), "work/w.data": bytes(24)}
        with pytest.raises(EdgePulseError, match="is not a file of the release"):
            load_policy(release(files))


def passing(inputs, outputs, *shape):
    nodes = [helper.make_node("Sum", inputs, [name]) for name in outputs]
    return model(nodes, *([value(name, *shape) for name in names] for names in (inputs, outputs)))


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"notes.txt": b""}, r"no policy\.json and no \.onnx file"),
        ({"a.onnx": counter(1), "b.onnx": counter(1)}, r"2 ONNX files \(a.onnx, b.onnx\)"),
        ({"a.onnx": counter(1)[:200]}, "not a whole ONNX model"),
        ({"a.onnx": b""}, "ONNX Runtime .* says"),
        ({"a.onnx": external("w.data"), "w.data": b"short"}, "ONNX Runtime .* says"),
        ({"a.onnx": passing(["obs", "time"], ["a"], 1, 2)}, r"no output feeds \(obs, time\)"),
        ({"a.onnx": passing(["input_0", "input_1"], ["output_0"], 2)}, "no output feeds"),
        ({"a.onnx": passing(["obs"], ["x", "y"], 1, 2)}, r"outputs \(x, y\) is the action"),
        ({"a.onnx": passing(["obs"], ["a"], 1, "n")}, "fixed last axis"),
    ],
)
def test_what_cannot_run_is_explained(files, message):
    with pytest.raises(EdgePulseError, match=message):
        load_policy(release(files))


def test_without_the_extra_only_onnx_releases_are_refused(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    files = {"policy.onnx": counter(1)}
    with pytest.raises(EdgePulseError, match=r'pip install "\.\[onnx\]"'):
        load_policy(release(files))
    files["policy.json"] = PolicyDescription(3, 2, (Linear("w"),)).to_json()
    assert load_policy(release(files, {"w": WEIGHT})).action_size == 2


def test_an_action_that_is_fed_back_is_still_the_action():
    nodes = [
        helper.make_node("Add", ["obs", "prev_action"], ["action"]),
        helper.make_node("Neg", ["obs"], ["log_std"]),
    ]
    inputs = [value("obs", 1, 2), value("prev_action", 1, 2)]
    exported = model(nodes, inputs, [value("action", 1, 2), value("log_std", 1, 2)])
    policy = load_policy(release({"policy.onnx": exported}))
    assert [policy([1, 2]).tolist() for _ in range(2)] == [[1, 2], [2, 4]]


def test_the_deterministic_action_of_ml_agents_drives():
    nodes = [
        helper.make_node("Neg", ["obs_0"], ["deterministic_continuous_actions"]),
        helper.make_node("RandomNormalLike", ["obs_0"], ["continuous_actions"], seed=0.0),
        helper.make_node("Identity", ["version"], ["version_number"]),
    ]
    outputs = [value(node.output[0], "batch", 2) for node in nodes[:2]]
    outputs.append(value("version_number", 1))
    exported = model(nodes, [value("obs_0", "batch", 2)], outputs, [tensor("version", [3])])
    assert load_policy(release({"a.onnx": exported}))([1, 2]).tolist() == [-1, -2]


class Onnxable(torch.nn.Module):
    """As in Stable-Baselines3's guide: it gives actions, values and log-probabilities."""

    def __init__(self, actions):
        super().__init__()
        torch.manual_seed(0)
        spaces = Box(-1, 1, (4,)), Box(-1, 1, (actions,))
        self.policy = ActorCriticPolicy(*spaces, lambda _: 0.0).requires_grad_(False)

    def forward(self, observation):
        return self.policy(observation, deterministic=True)

    def exported(self):
        out, axes = io.BytesIO(), {"input": {0: "batch"}}
        example = (torch.zeros(1, 4),)
        torch.onnx.export(
            self, example, out, input_names=["input"], dynamic_axes=axes, dynamo=False
        )
        return out.getvalue()


@pytest.mark.filterwarnings("ignore")
def test_the_one_output_that_is_not_a_single_number_is_the_action():
    module = Onnxable(3)
    action = load_policy(release({"a.onnx": module.exported()}))(np.ones(4))
    np.testing.assert_allclose(action, module(torch.ones(1, 4))[0][0], atol=1e-6)


@pytest.mark.filterwarnings("ignore")
def test_the_publisher_names_the_action_where_shapes_do_not_tell(tmp_path):
    module, path = Onnxable(1), tmp_path / "a.onnx"
    path.write_bytes(module.exported())
    with pytest.raises(EdgePulseError, match="--action-output"):
        load_policy(release({"a.onnx": path.read_bytes()}))
    for output, expected in zip(
        onnx.load(path).graph.output, module(torch.ones(1, 4)), strict=True
    ):
        files = read_checkpoint(path, ReadOptions(files=True, action_output=output.name)).files
        action = load_policy(release(files))(np.ones(4))
        np.testing.assert_allclose(action, expected.ravel(), atol=1e-6)


def test_a_named_output_beats_the_usual_names_and_stops_an_agent_that_reads_only_steps():
    golden = (GOLDEN_FILES / "policy-v2.json").read_bytes().strip()
    assert OnnxDescription("mean").to_json() == golden
    nodes = [helper.make_node("Neg", ["o"], ["mean"]), helper.make_node("Abs", ["o"], ["actions"])]
    exported = model(nodes, [value("o", 2)], [value("actions", 2), value("mean", 2)])
    shipped = release({"a.onnx": exported, "policy.json": golden})
    assert load_policy(shipped)([1, 2]).tolist() == [-1, -2]
    with pytest.raises(EdgePulseError, match="has format 2"):
        MlpPolicy(shipped)  # which older agents choose for any policy.json
    with pytest.raises(EdgePulseError, match="no output 'mean'"):
        load_policy(release({"a.onnx": counter(1), "policy.json": golden}))


def looping(offset):
    """Takes a billion turns of a loop for each unit of the observation plus `offset`."""
    turn, going, still = (
        helper.make_tensor_value_info(name, kind, [])
        for name, kind in [("i", TensorProto.INT64), *((n, TensorProto.BOOL) for n in "cd")]
    )
    step = [helper.make_node("Identity", ["c"], ["d"]), helper.make_node("Sin", ["x"], ["y"])]
    body = helper.make_graph(step, "body", [turn, going, value("x", 1)], [still, value("y", 1)])
    nodes = [
        helper.make_node("Add", ["obs", "offset"], ["units"]),
        helper.make_node("Mul", ["units", "billion"], ["product"]),
        helper.make_node("Cast", ["product"], ["turns"], to=TensorProto.INT64),
        helper.make_node("Loop", ["turns", "", "obs"], ["actions"], body=body),
    ]
    constants = [tensor("offset", offset), tensor("billion", 1e9)]
    return release({"a.onnx": model(nodes, [value("obs", 1)], [value("actions", 1)], constants)})


def test_a_call_that_is_given_up_on_ends_and_the_policy_can_be_tried_again():
    policy, calls = load_policy(looping(0)), TimedCalls()
    before = set(threading.enumerate())
    for hang in (lambda: policy([1]), lambda: load_policy(looping(1))):
        with pytest.raises(HangError):
            calls.call(hang, 0.2)
        for thread in set(threading.enumerate()) - before:
            thread.join(10)
        assert not still_hanging()
    assert policy([0]).tolist() == [0]
