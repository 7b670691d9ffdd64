import math
import warnings

import numpy as np
import onnx
import pytest
import torch
from gymnasium.spaces import Box
from onnx import helper, numpy_helper
from torch import nn

from edge_pulse import EdgePulseError, Release
from edge_pulse.budget import ActionBudget
from edge_pulse.bundle.release import pack
from edge_pulse.codec import TensorSet, encode
from edge_pulse_cloud.rounding.onnx_files import OnnxModel
from edge_pulse_cloud.rounding.onnx_operators import OPERATORS
from edge_pulse_device.onnx_policy import OnnxPolicy
from support.exports import OBSERVATIONS, consecutive_policies, exported
from support.onnx_models import counter, model, tensor, value

node = helper.make_node


class Net(nn.Module):
    def __init__(self, act, **parts):
        super().__init__()
        self.act = act
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *inputs):
        return self.act(self, *inputs)


def lstm():
    def act(net, obs, h, c):
        x, (h, c) = net.rnn(obs.unsqueeze(0), (h, c))
        return net.head(x.squeeze(0)), h, c

    return Net(act, rnn=nn.LSTM(7, 16, 2), head=nn.Linear(16, 3)), [(1, 7), (2, 1, 16), (2, 1, 16)]


def gru():
    def act(net, obs, h):
        x, h = net.rnn(obs.unsqueeze(0), h)
        return net.head(x.squeeze(0)), h

    return Net(act, rnn=nn.GRU(7, 16), head=nn.Linear(16, 3)), [(1, 7), (1, 1, 16)]


def history():
    rnn = nn.RNN(7, 8, batch_first=True, bidirectional=True)
    return Net(lambda net, obs: net.rnn(obs)[0][:, 2], rnn=rnn), [(1, 5, 7)]


def transformer():
    def act(net, obs):
        mask = torch.full((5, 5), -math.inf).triu(1)
        return net.head(net.block(net.embed(obs) + net.places, mask)[:, -1]).clamp(-2, 2)

    block = nn.TransformerEncoderLayer(16, 2, 32, activation="gelu", batch_first=True)
    parts = {"embed": nn.Linear(7, 16), "block": block, "head": nn.Linear(16, 3)}
    return Net(act, places=nn.Parameter(torch.randn(5, 16)), **parts), [(1, 5, 7)]


def convolutional():
    layers = [
        *(nn.Upsample(size=12, mode="bilinear"), nn.Conv2d(3, 8, 3, 2, 1), nn.SiLU()),
        *(
            nn.MaxPool2d(3, 1, 1),
            nn.BatchNorm2d(8),
            nn.Conv2d(8, 8, 3, 1, 1, padding_mode="reflect"),
        ),
        *(nn.GroupNorm(2, 8), nn.ConvTranspose2d(8, 4, 4, 2, 1), nn.AvgPool2d(3, 2, 1)),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 3)),
    ]
    return nn.Sequential(*layers), [(1, 3, 8, 8)]


def sb3():
    policies = pytest.importorskip("stable_baselines3.common.policies")
    policy = policies.ActorCriticPolicy(Box(-1, 1, (7,)), Box(-1, 1, (3,)), lambda _: 0.0)
    return Net(lambda net, obs: net.policy(obs, deterministic=True), policy=policy), [(1, 7)]


def export(make, folder):
    with torch.random.fork_rng(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.manual_seed(0)
        net, shapes = make()
        with torch.no_grad():
            for parameter in net.parameters():  # or the exporter makes one of all the zero biases
                parameter += 0.05 * torch.randn_like(parameter)
        torch.onnx.export(
            net.eval(),
            tuple(map(torch.zeros, shapes)),
            folder / "policy.onnx",
            input_names=["obs", "h_in", "c_in"][: len(shapes)],
            output_names=["mean", "h_out", "c_out"][: len(shapes)],
            dynamo=False,
        )
    return {"policy.onnx": (folder / "policy.onnx").read_bytes()}


def graph(nodes, tensors=(), size=4):
    return {"policy.onnx": model(nodes, [value("obs", 1, size)], [value("y", 1, "n")], tensors)}


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def robot_actions(files, sequences, action_output=None):
    robot, actions = OnnxPolicy(Release(1, "", {}, files, {}), action_output), []
    for sequence in sequences:
        robot.reset()
        actions.append([robot(observation.numpy().ravel()) for observation in sequence])
    return torch.tensor(np.array(actions))


def own_actions(module, sequences):
    state, actions = None, []
    for rows in sequences.unbind(1):
        action, state = module(rows, state) if module.is_recurrent else (module(rows), None)
        actions.append(action)
    return torch.stack(actions, 1)


def patch_bytes(old, new):
    return len(encode(*(TensorSet.copy_of(pack({}, files, {})) for files in (old, new))))


@pytest.mark.parametrize("make", [lstm, gru, history, transformer, convolutional, sb3])
def test_a_robot_acts_as_the_module_does_with_the_weights_written_back(make, tmp_path):
    files = export(make, tmp_path)
    module = OnnxModel(files)
    assert module.files_with(module.state_dict()) == files
    module.load_state_dict({n: x + 0.02 * noise(*x.shape) for n, x in module.state_dict().items()})
    sequences = noise(3, 4, *module.observation_shape)

    actions = own_actions(module, sequences)

    written = module.files_with(module.state_dict())
    torch.testing.assert_close(actions, robot_actions(written, sequences), atol=1e-4, rtol=0)
    assert not torch.allclose(actions, robot_actions(files, sequences), atol=1e-3)
    actions.square().sum().backward()
    assert all(p.grad.any() for name, p in module.named_parameters() if "value" not in name)


def test_a_layer_is_named_and_laid_out_as_in_torch_whatever_the_exporter_calls_it(tmp_path):
    policy = next(consecutive_policies())
    files = exported("onnx", policy, tmp_path / "a" / "policy.onnx")
    assert b"onnx::MatMul_" in files["policy.onnx"]
    torch.testing.assert_close(
        dict(OnnxModel(files).named_parameters()), dict(policy.named_parameters())
    )


def test_layers_with_made_up_names_are_named_by_their_place():
    def names(w, b):
        nodes = [node("MatMul", ["obs", w], ["x"]), node("Add", [b, "x"], ["y"])]
        module = OnnxModel(graph(nodes, [tensor(w, noise(4, 3)), tensor(b, noise(3))]))
        return [name for name, _ in module.named_parameters()]

    assert names("dense_1/MatMul/ReadVariableOp:0", "const_7") == [
        "matmul_0.weight",
        "matmul_0.bias",
    ]
    assert names("val_12", "val_3") == ["matmul_0.weight", "matmul_0.bias"]
    assert names("forward.weight", "forward.bias") == ["matmul_0.weight", "matmul_0.bias"]


def test_only_trained_weights_are_parameters_and_settings_are_not_held_at_all():
    constants = {
        "mean": noise(4),
        "std": noise(4).exp(),
        "epsilon": 1e-2,
        "joint_order": np.eye(4)[::-1],
        "limits": noise(4).abs() + 0.5,
        "mask": [0, 0, 0, -math.inf],
    }
    nodes = [
        node("Constant", [], ["w"], value=tensor("", noise(4, 4))),
        node("Sub", ["obs", "mean"], ["a"]),
        node("Add", ["std", "epsilon"], ["divisor"]),
        node("Div", ["a", "divisor"], ["b"]),
        node("Gemm", ["b", "w"], ["c"]),
        node("MatMul", ["c", "joint_order"], ["d"]),
        node("Min", ["d", "limits"], ["e"]),
        node("Add", ["e", "mask"], ["f"]),
        node("Softmax", ["f"], ["y"]),
    ]
    files = graph(nodes, [tensor(name, values) for name, values in constants.items()])
    module = OnnxModel(files)
    assert [name for name, _ in module.named_parameters()] == ["gemm_0.weight"]
    assert [name for name, _ in module.named_buffers()] == ["mean", "std", "joint_order"]

    written = module.files_with(module.state_dict() | {"gemm_0.weight": torch.ones(4, 4)})
    old, new = noise(4, 4).numpy().tobytes(), np.ones(16, "<f4").tobytes()
    assert written == {"policy.onnx": files["policy.onnx"].replace(old, new)}


def with_external_data(files, folder):
    path, content = folder / "policy.onnx", onnx.load_model_from_string(files["policy.onnx"])
    onnx.save(content, path, save_as_external_data=True, location="poids é.data", size_threshold=0)
    return {f"export/{file.name}": file.read_bytes() for file in folder.iterdir() if file.is_file()}


def test_rounded_external_data_makes_a_small_patch_within_the_budget(tmp_path):
    budget, observations, exact, rounded = ActionBudget(0.01), noise(1024, OBSERVATIONS), [], []
    for step, policy in enumerate(consecutive_policies()):
        folder = tmp_path / str(step)
        files = with_external_data(exported("onnx", policy, folder / "a" / "policy.onnx"), folder)
        module = OnnxModel(files)
        exact.append(files)
        rounded.append(module.files_with(budget(module, observations)))

    assert rounded[1]["export/policy.onnx"] == exact[1]["export/policy.onnx"]
    assert patch_bytes(*rounded) < patch_bytes(*exact) / 10
    held_out = observations[None, -256:]
    error = (robot_actions(rounded[1], held_out) - robot_actions(exact[1], held_out)).square()
    assert 0 < error.mean().sqrt() <= 0.015


@pytest.mark.parametrize(
    "state",
    [("h_in", "h_out"), ("h0", "hn"), ("state", "next_state"), ("prevHidden", "new_hidden")],
)
def test_state_is_paired_as_on_a_robot(state):
    files, sequences = {"policy.onnx": counter(0.5, *state)}, noise(2, 3, 17)
    assert own_actions(OnnxModel(files), sequences).equal(robot_actions(files, sequences))


@pytest.mark.parametrize(
    ("names", "given"),
    [(("a", "actions"), None), (("actions", "deterministic_actions"), None), (("a", "b"), "b")],
)
def test_the_action_is_the_output_that_a_robot_takes(names, given):
    nodes = [node("RandomNormalLike", ["obs"], [names[0]]), node("Neg", ["obs"], [names[1]])]
    files = {"policy.onnx": model(nodes, [value("obs", 1, 4)], [value(n, 1, 4) for n in names])}
    sequences = noise(1, 2, 4)
    actions = own_actions(OnnxModel(files, given), sequences)
    assert actions.equal(-sequences) and actions.equal(robot_actions(files, sequences, given))


def integers(name, *values):
    return numpy_helper.from_array(np.array(values, np.int64), name)


def test_a_graph_as_tensorflow_exports_it_runs():
    nodes = [
        node("Reshape", ["obs", "image"], ["a"]),
        node("Transpose", ["a"], ["b"], perm=[0, 3, 1, 2]),
        node("Conv", ["b", "kernel"], ["c"], auto_pad="SAME_UPPER", strides=[2, 2]),
        node("AveragePool", ["c"], ["d"], auto_pad="SAME_LOWER", kernel_shape=[2, 2]),
        node("Flatten", ["d"], ["e"]),
        node("Slice", ["e", "last", "first", "one", "last"], ["y"]),
    ]
    constants = [integers("image", 0, 4, 4, -1), integers("last", -1), integers("one", 1)]
    constants += [integers("first", -(2**63)), tensor("kernel", noise(3, 2, 3, 3))]
    files, sequences = graph(nodes, constants, size=32), noise(1, 2, 32)
    torch.testing.assert_close(
        own_actions(OnnxModel(files), sequences), robot_actions(files, sequences)
    )


def test_a_wrong_translation_is_an_error(monkeypatch):
    monkeypatch.setitem(OPERATORS, "Tanh", lambda x: x.clamp(-1, 1))
    with pytest.raises(EdgePulseError, match=r"disagree on its output 'y'.*without --action-error"):
        OnnxModel(graph([node("Tanh", ["obs"], ["y"])]))


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (graph([node("Hardmax", ["obs"], ["y"])]), "no operator Hardmax; publish it without"),
        (graph([node("RandomNormalLike", ["obs"], ["y"])]), "export the deterministic policy"),
        (graph([node("Tanh", ["nothing"], ["y"])]), "ONNX Runtime"),
        ({"policy.onnx": counter(1)[:-40]}, "not a whole ONNX model"),
        ({"policy.onnx": b"version https://git-lfs"}, "not a whole ONNX model"),
        ({"policy.onnx": counter(1, "goal", "other")}, "2 inputs that no output feeds"),
    ],
    ids=["operator", "random", "invalid", "cut", "text", "inputs"],
)
def test_a_graph_that_cannot_be_rounded_is_refused_with_the_cause(files, message):
    with pytest.raises(EdgePulseError, match=f"cannot round policy.onnx: .*{message}"):
        OnnxModel(files)


def test_missing_external_data_is_named(tmp_path):
    files = with_external_data({"policy.onnx": counter(1)}, tmp_path)
    with pytest.raises(EdgePulseError, match=r"'poids é\.data' is missing or cut short"):
        OnnxModel({"policy.onnx": files["export/policy.onnx"]})


def test_observations_and_weights_of_another_policy_are_refused():
    module = OnnxModel({"policy.onnx": counter(1)})
    with pytest.raises(EdgePulseError, match=r"shape \(17,\), but these have \(5,\)"):
        module(torch.zeros(2, 5))
    with pytest.raises(EdgePulseError, match="the weights hold no 'stride'"):
        module.files_with({})
