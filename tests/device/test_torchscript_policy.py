import enum
import io
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn

from edge_pulse import EdgePulseError, Gates, Release
from edge_pulse_device.onnx_policy import OnnxPolicy
from edge_pulse_device.policies import load_policy
from support.onnx_models import counter

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")

OBSERVATIONS = torch.randn(20, 17, generator=torch.Generator().manual_seed(0))


class Memory(nn.Module):
    """Laid out as legged_gym exports an LSTM, with a normaliser and without a reset."""

    def __init__(self):
        super().__init__()
        self.memory, self.actor = nn.LSTM(17, 8), nn.Linear(8, 6)
        self.register_buffer("mean", torch.randn(17))
        self.register_buffer("h", torch.zeros(1, 1, 8))
        self.register_buffer("c", torch.zeros(1, 1, 8))

    def forward(self, x):
        out, (h, c) = self.memory((x - self.mean).unsqueeze(0), (self.h, self.c))
        self.h[:] = h
        self.c[:] = c
        return self.actor(out.squeeze(0))


class Counter(nn.Module):
    """Its state is a plain number."""

    def __init__(self):
        super().__init__()
        self.steps = 0

    def forward(self, x):
        self.steps += 1
        return torch.ones(6) * self.steps


class WithReset(Counter):
    @torch.jit.export
    def reset(self):
        self.steps = 10


class WithResetMemory(WithReset):
    @torch.jit.export
    def reset_memory(self):
        self.steps = 20


class WithDones(Counter):
    @torch.jit.export
    def reset(self, dones: torch.Tensor):
        self.steps = 30


class History(nn.Module):
    seen: list[torch.Tensor]
    last: torch.Tensor | None

    def __init__(self):
        super().__init__()
        self.seen, self.last = [], None

    def forward(self, x):
        self.seen.append(x)
        self.last = x
        return torch.ones(6) * len(self.seen), x.sum()


class Summing(nn.Module):
    """Tracing makes its state a constant of the graph."""

    def __init__(self):
        super().__init__()
        self.total = torch.zeros(1, 6)

    def forward(self, x):
        return self.total.add_(x[:, :6]).clone()


class SlowStart(nn.Module):
    """Its state shows only after more steps than a trial takes."""

    def __init__(self, kind):
        super().__init__()
        self.steps = kind(torch.zeros(1))

    def forward(self, x):
        return x[:, :6] * (self.steps.add_(1) - 30).clamp(0, 1)


class Viewing(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("history", torch.zeros(3, 2))
        self.register_buffer("flat", self.history.view(1, 6))

    def forward(self, x):
        self.history.copy_(torch.cat([self.history[1:], x[:, :2]]))
        return self.flat.clone()


class Gait(enum.Enum):
    STAND = 0
    WALK = 1


class Starting(nn.Module):
    def __init__(self):
        super().__init__()
        self.gait = Gait.STAND

    def forward(self, x):
        is_standing = self.gait == Gait.STAND
        self.gait = Gait.WALK
        return x[:, :6] * (0 if is_standing else 1)


class Unbatched(nn.Module):
    def forward(self, x):
        return torch.mv(torch.eye(17), x)[:6]


class TwoInputs(nn.Module):
    def forward(self, x, h):
        return x + h


class Wordy(nn.Module):
    def forward(self, x):
        return {"actions": x}


def saved(module):
    program = module if isinstance(module, torch.jit.ScriptModule) else torch.jit.script(module)
    torch.jit.save(program, file := io.BytesIO())
    return file.getvalue()


def loaded(files, size=17):
    files = files if isinstance(files, dict) else {"motion.pt": saved(files)}
    release = Release(1, "digest", {}, files, {})
    return load_policy(release, allow_torchscript=True, observation_size=size)


def mlp():
    return nn.Sequential(nn.Linear(17, 8), nn.Dropout(), nn.ELU(), nn.Linear(8, 6))


@pytest.mark.parametrize(
    "make",
    [
        Memory,
        Viewing,
        lambda: SlowStart(lambda zero: nn.Parameter(zero, requires_grad=False)),
        lambda: torch.jit.trace(SlowStart(torch.clone), OBSERVATIONS[:1], check_trace=False),
        mlp,
        lambda: mlp().double(),
        lambda: torch.jit.trace(mlp().eval(), OBSERVATIONS[:1]),
        lambda: torch.jit.trace(Summing(), OBSERVATIONS[:1], check_trace=False),
        lambda: torch.jit.freeze(torch.jit.script(mlp().eval())),
    ],
)
def test_every_episode_acts_as_the_freshly_loaded_file(make):
    torch.manual_seed(0)
    program = saved(make())
    policy, fresh = loaded({"a/b.JIT": program}), torch.jit.load(io.BytesIO(program))
    fresh.eval().float()
    with torch.no_grad():
        expected = torch.cat([fresh(row[None]) for row in OBSERVATIONS])
    assert (policy.observation_size, policy.action_size) == (17, 6)
    for _ in range(2):
        np.testing.assert_allclose(list(map(policy, OBSERVATIONS.numpy())), expected, atol=1e-5)
        policy.reset()


@pytest.mark.parametrize(
    ("kind", "first"),
    [(Counter, 1), (History, 1), (WithReset, 11), (WithResetMemory, 21), (WithDones, 1)],
)
def test_a_reset_restores_the_file_and_calls_its_method(kind, first):
    policy = loaded(nn.Sequential(kind()) if kind is Counter else kind())
    for _ in range(2):
        assert [policy(np.zeros(17))[0] for _ in range(2)] == [first, first + 1]
        policy.reset()


def test_a_program_may_keep_state_in_a_type_of_its_own():
    script = """
import sys, numpy, edge_pulse_device.torchscript_policy as runtime
policy = runtime.TorchScriptPolicy("a.pt", sys.stdin.buffer.read(), 17)
for _ in range(2):
    print(*(policy(numpy.ones(17))[0] for _ in range(2)))
    policy.reset()
"""  # in a process that has never seen the type
    said = subprocess.check_output([sys.executable, "-c", script], input=saved(Starting()))
    assert said.split() == [b"0.0", b"1.0"] * 2


def test_a_program_may_take_a_plain_vector():
    assert loaded(Unbatched())(np.arange(17)).tolist() == list(range(6))


@pytest.mark.parametrize(("kind", "names"), [(Memory, {"h", "c"}), (Counter, {"steps"})])
def test_the_state_is_what_a_step_changes_and_a_successor_continues_from_it(kind, names):
    module, observation = kind(), np.ones(17)
    old, new = loaded(module), loaded(module)
    first = old(observation)
    new.state = old.state
    assert new.state.keys() == names
    assert new(observation).tolist() == old(observation).tolist() != first.tolist()
    assert loaded(mlp()).state == loaded(History()).state == {}


def test_what_cannot_run_is_explained():
    program = saved(mlp())
    torch.save(mlp().state_dict(), checkpoint := io.BytesIO())
    for files, size, message in [
        (Memory(), 5, "robot's 5 inputs, motion.pt failed: .*17"),
        (TwoInputs(), 17, "missing value for argument 'h'"),
        (Wordy(), 17, "returns a dict"),
        (mlp(), None, "give observation_size"),
        ({"a.pt": program, "b.pt": program}, 17, r"2 TorchScript files \(a.pt, b.pt\)"),
        ({"a.pt": program.replace(b"data.pkl", b"lost.pkl")}, 17, "cannot load a.pt in torch"),
        ({"a.pt": checkpoint.getvalue()}, 17, "nothing says how to run it"),
    ]:
        with pytest.raises(EdgePulseError, match=message):
            loaded(files, size)
    assert loaded({"a.pt": saved(Wordy()), "b/Policy.pt": program}).action_size == 6


def test_onnx_is_preferred_where_it_can_run_and_a_missing_torch_is_named(monkeypatch):
    files = {"policy.pt": saved(mlp()), "policy.onnx": counter(1)}
    assert isinstance(loaded(files), OnnxPolicy)
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert not isinstance(loaded(files), OnnxPolicy)
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(EdgePulseError, match="torch is not installed"):
        loaded(files)


def test_unless_asked_it_is_refused_without_importing_torch():
    script = """
import sys, edge_pulse, edge_pulse_device.command, edge_pulse_device.policies as policies
try:
    policies.load_policy(edge_pulse.Release(1, "", {}, {"a.pt": sys.stdin.buffer.read()}, {}))
except edge_pulse.EdgePulseError as error:
    print(error, "torch" in sys.modules)
"""
    said = subprocess.check_output([sys.executable, "-c", script], input=saved(mlp())).decode()
    assert "--allow-torchscript" in said and said.endswith(" False\n")


def test_an_agent_runs_it_only_with_the_flag(start_agent, publisher):
    probes = Gates(observations=np.zeros((2, 17)), actions=[[21] * 6, [22] * 6])
    files = {"motion.pt": saved(WithResetMemory()), "gates.json": probes.to_json()}
    agent = start_agent("--robot", "traced:still")
    version = publisher.publish({}, files=files).version
    assert "--allow-torchscript" in agent.wait_for("rejected", version=version)["reason"]
    assert agent.stop() == 0

    agent = start_agent("--robot", "traced:still", "--allow-torchscript")
    agent.wait_for("activated", version=version)
    agent.next_steps()
    steps = agent.end_episode()["steps"]
    agent.next_steps()
    assert agent.stop() == 0
    actions = [step["action"][0] for step in agent.calls("step")]
    for run in (actions[:steps], actions[steps:]):
        assert run == list(range(21, 21 + len(run)))


COUNT_NEW_THREADS = """
import io, os, threading, torch
from edge_pulse_device.torchscript_policy import TorchScriptPolicy

class Recurrent(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.memory = torch.nn.LSTM(47, 64)

    def forward(self, x):
        return self.memory(x.unsqueeze(0))[0]

def drive():
    before = set(os.listdir("/proc/self/task"))
    policy([0.0] * 47)
    print(len(set(os.listdir("/proc/self/task")) - before))

torch.jit.save(torch.jit.trace(Recurrent(), torch.zeros(1, 47)), file := io.BytesIO())
policy = TorchScriptPolicy("policy.pt", file.getvalue(), 47)
threading.Thread(target=drive).start()
"""


def test_driving_on_another_thread_starts_no_spinning_workers():
    environment = os.environ | {"OMP_NUM_THREADS": "4"}
    command = [sys.executable, "-c", COUNT_NEW_THREADS]
    assert subprocess.run(command, env=environment, capture_output=True).stdout == b"0\n"
